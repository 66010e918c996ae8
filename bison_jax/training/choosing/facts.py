"""The rules choose by three kinds of facts: those of the data, of the machine and of a parent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from bison_jax.config import AUTO, Config
from bison_jax.data.examples import Example
from bison_jax.inference.saved_model import SavedModel
from bison_jax.runtime import devices, hosts
from bison_jax.settings import Settings
from bison_jax.training.choosing.profile import Profile, measure


class Timing(NamedTuple):
    """This is what a machine showed when it ran the first steps of a recipe."""

    step_seconds: float  # on average
    compile_seconds: float  # for one shape
    spent_seconds: float  # since the command began
    steps_per_epoch: int
    shapes_left: int = 0  # that are still to be compiled, while it trains


@dataclass(frozen=True)
class Machine:
    platform: str = "cpu"
    device_count: int = 1  # of all hosts
    memory_scale: int = 1  # a device's memory, in units of a 16 GB accelerator's
    cores: int = 2  # of a host
    peak_operations: float = 0.0  # a second, of all devices. Only a run with minutes needs it.
    bfloat16_speedup: float = 0.0  # of such products, if they would else be in float32. Likewise.
    timing: Timing | None = None


class Facts(NamedTuple):
    profile: Profile
    machine: Machine
    parent: Settings | None

    def with_timing(self, timing: Timing) -> "Facts":
        return self._replace(machine=replace(self.machine, timing=timing))


def gather_facts(
    config: Config, rows: Sequence[Example], held_out: Mapping[str, int], parent: SavedModel | None
) -> Facts:
    """Measures the rows and this machine. All hosts get the same facts, and so the same recipe."""
    profile = measure(rows, held_out, parent)
    return Facts(profile, this_machine(config), parent.settings if parent else None)


def this_machine(config: Config) -> Machine:
    cores = hosts.on_first(devices.usable_cores)()
    machine = Machine(devices.platform(), devices.all_device_count(), devices.memory_scale(), cores)
    if not config.train.minutes:
        return machine
    peak = hosts.on_first(devices.peak_operations)(devices.compute_dtype(config.model.dtype))
    speedup = 0.0
    if machine.platform == "cpu" and config.model.dtype == AUTO:
        speedup = hosts.on_first(devices.bfloat16_speedup)()
    return replace(machine, peak_operations=peak, bfloat16_speedup=speedup)
