"""Whether all devices of all hosts train as one, and go on from a checkpoint as if unbroken."""

import time
from collections.abc import Iterator

import jax
import numpy as np
import optax
from etils import epath
from jax import Array

from bison_jax.checking import subject
from bison_jax.checking.finding import Finding
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, hosts
from bison_jax.training.running import arithmetic
from bison_jax.training.running.preparing import prepare
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import checkpoints
from bison_jax.training.workdir.history import History

_SOURCE_LIMIT, _SLOTS = 96, 32


def findings(backbone: epath.Path, params: Params) -> Iterator[Finding]:
    rows, steps = (4, 3) if devices.platform() == "cpu" else (32, 10)
    config, folder = subject.config(backbone), backbone / "state"
    config.data.max_source_length, config.data.max_target_length = _SOURCE_LIMIT, _SLOTS
    config.train.batch_size, config.train.steps = rows * devices.all_device_count(), 3 * steps
    data = {"train": subject.examples(config.train.batch_size, _SOURCE_LIMIT - 2, _SLOTS)}
    run = prepare(config, data)
    network = run.model.network
    trainer = Trainer(run.config, network, run.batches, network.completed(params, seed=0))

    def losses() -> np.ndarray:
        return np.array(
            [x.loss for x in devices.first_copy([trainer.advance() for _ in range(steps)])]
        )

    first = losses()
    hosts.on_first(checkpoints.save)(
        folder, steps, devices.first_copy(trainer.state), History(losses=first.tolist()), []
    )
    start = time.perf_counter()
    unbroken = losses()
    speed = steps / (time.perf_counter() - start)
    yield Finding("learning", float(unbroken[-1] / first[0]), 0.999, "last loss over first")
    spread = devices.first_copy(devices.map_all_devices(_spread)(trainer.state.params))
    yield Finding("copies of the weights", float(spread), 1e-6, "relative difference")
    trainer.resume(hosts.on_first(checkpoints.restore)(folder, steps, trainer.optimizer)[0], steps)
    # An accelerator may add in another order each time.
    difference = float(np.abs(losses() - unbroken).max())
    yield Finding("resuming", difference, 1e-6 if devices.platform() == "cpu" else 5e-3, "loss")

    work, dtype = arithmetic.work_at(network, run.batches, 0), network.config.dtype
    peak = devices.peak_operations(dtype)
    yield Finding("training", speed * work.tokens, note=f"tokens/s in {dtype}, on all devices")
    note = f"% of the {peak / 1e12:.3g} TFLOP/s of a large matrix product"
    yield Finding("share of the peak", 100 * speed * work.operations / peak, note=note)


def _spread(params: Params) -> Array:
    """How far the devices' weights have drifted from those of one of them."""
    highest = jax.lax.pmax(params, devices.AXIS)
    distance = optax.tree.norm(optax.tree.sub(highest, params)) / optax.tree.norm(params)
    return jax.lax.pmax(distance, devices.AXIS)
