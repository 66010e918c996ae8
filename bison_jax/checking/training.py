"""These checks see that all devices train as one, and go on from a checkpoint as if unbroken."""

import time
from collections.abc import Iterator

import jax
import numpy as np
import optax
from etils import epath
from jax import Array

from bison_jax.checking import subject
from bison_jax.checking.finding import Finding
from bison_jax.config import with_values
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, hosts
from bison_jax.training.running import arithmetic
from bison_jax.training.running.history import History
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints

_SOURCE_LIMIT = 96
_SLOTS = 32


def findings(backbone: epath.Path, params: Params) -> Iterator[Finding]:
    """Trains for some steps, saves, and trains the next ones twice: unbroken, and resumed."""
    is_cpu = devices.platform() == "cpu"
    steps = 3 if is_cpu else 10
    trainer = _make_trainer(backbone, params, rows_per_device=4 if is_cpu else 32, steps=3 * steps)
    folder = backbone / "state"

    first = losses_of_next(trainer, steps)
    state = devices.first_copy(trainer.state)
    hosts.on_first(checkpoints.save)(folder, steps, state, History(losses=first.tolist()), [])
    start = time.perf_counter()
    unbroken = losses_of_next(trainer, steps)
    steps_per_second = steps / (time.perf_counter() - start)
    yield Finding("learning", float(unbroken[-1] / first[0]), 0.999, "last loss over first")

    spread = devices.first_copy(devices.map_all_devices(_spread)(trainer.state.params))
    yield Finding("copies of the weights", float(spread), 1e-6, "relative difference")

    state, _ = hosts.on_first(checkpoints.restore)(folder, steps, trainer.optimizer)
    trainer.resume(state, steps)
    difference = float(np.abs(losses_of_next(trainer, steps) - unbroken).max())
    tolerance = 1e-6 if is_cpu else 5e-3  # An accelerator may add in another order each time.
    yield Finding("resuming", difference, tolerance, "loss")

    work = arithmetic.work_at(trainer.network, trainer.batches, 0)
    dtype = trainer.network.config.dtype
    note = f"tokens/s in {dtype}, on all devices"
    yield Finding("training", steps_per_second * work.tokens, note=note)
    peak = devices.peak_operations(dtype)
    note = f"% of the {peak / 1e12:.3g} TFLOP/s of a large matrix product"
    yield Finding("share of the peak", 100 * steps_per_second * work.operations / peak, note=note)


def _make_trainer(
    backbone: epath.Path, params: Params, rows_per_device: int, steps: int
) -> Trainer:
    batch_size = rows_per_device * devices.all_device_count()
    values = {
        "data.max_source_length": _SOURCE_LIMIT,
        "data.max_target_length": _SLOTS,
        "train.batch_size": batch_size,
        "train.steps": steps,
    }
    config = with_values(subject.config(backbone), values)
    rows = subject.examples(batch_size, _SOURCE_LIMIT - 2, _SLOTS)
    run = choose_and_prepare(config, {"train": rows})
    network = run.model.network
    return Trainer(run.config, network, run.batches, network.complete_params(params, seed=0))


def losses_of_next(trainer: Trainer, steps: int) -> np.ndarray:
    metrics = devices.first_copy([trainer.advance() for _ in range(steps)])
    return np.array([step_metrics.loss for step_metrics in metrics])


def _spread(params: Params) -> Array:
    """Returns how far any device's weights have drifted from those of the others."""
    highest = jax.lax.pmax(params, devices.AXIS)
    distance = optax.tree.norm(optax.tree.sub(highest, params)) / optax.tree.norm(params)
    return jax.lax.pmax(distance, devices.AXIS)
