"""The state on the devices, and the compiled step that advances it."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
import optax

from bison_jax.config import Config
from bison_jax.data.batches import Batch, Batches
from bison_jax.method.network import Network
from bison_jax.models.layers import Params
from bison_jax.runtime import allocator, devices, hosts
from bison_jax.training.running import memory
from bison_jax.training.running.optimizer import make_optimizer, rate_at
from bison_jax.training.running.step import StepMetrics, TrainState, choose_passes, train_step
from bison_jax.training.running.trainable import Shares, Trainable


def make_step(
    config: Config, network: Network, is_held: np.ndarray | None = None
) -> tuple[Callable[..., tuple[TrainState, StepMetrics]], optax.GradientTransformation]:
    """One device's step, and its optimiser."""
    network = network.with_config(rematerialize=config.train.rematerialize)
    optimizer = make_optimizer(config.train.weight_decay, config.train.optimizer, is_held)
    step = functools.partial(
        train_step,
        loss=functools.partial(network.loss, placeholders=config.placeholders),
        optimizer=optimizer,
        seed=config.train.seed,
    )
    return step, optimizer


class Trainer:
    def __init__(
        self,
        config: Config,
        network: Network,
        batches: Batches,
        params: Params,  # to begin with
        trainable: Trainable | None = None,
    ) -> None:
        self._config, self.network, self.batches = config, network, batches
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch
        self._trainable = trainable or Trainable.of(config, network)
        step, self.optimizer = make_step(config, network, self._trainable.is_held)
        self._compiled_step = devices.map_all_devices(step, donate=(0,))
        self._rows = math.ceil(batches.size / devices.all_device_count())
        self._with_tracks = jax.jit(jax.vmap(jax.vmap(network.with_tracks)))
        self._ceiling = allocator.Ceiling()
        self._builder = ThreadPoolExecutor(1, "batches")
        self._prefetched: dict[int, Future[Batch]] = {}

        trained, fixed, self._whole_tables = self._trainable.split(params, config.train.seed)
        moments = jax.eval_shape(self.optimizer.init, trained)
        moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), moments)
        self.state, self._fixed = devices.replicate((TrainState(trained, moments), fixed))
        self.step = 0  # steps taken

    def resume(self, state: TrainState, step: int) -> None:
        del self.state  # The devices may lack room for two.
        self.state, self.step = devices.replicate(state), step

    def whole_params(self, trained: Params | None = None) -> Params:
        """On the host, from the weights that train: a checkpoint's, or else those of now."""
        trained = trained or devices.first_copy(self.state.params)
        fixed = devices.first_copy(self._fixed)
        return self._trainable.merge(Shares(trained, fixed, self._whole_tables))

    def advance(self) -> StepMetrics:
        """Starts the next step, and returns its replicated metrics without waiting for them."""
        step, ready = self.step, self._prefetched.get(self.step)
        batch = ready.result() if ready else self._own_batch(step)
        self._prefetched = {step + 1: self._builder.submit(self._own_batch, step + 1)}
        self.state, metrics = self._compiled_step(*self._inputs(step, batch))
        self._ceiling.enforce()
        self.step += 1
        return metrics

    def length_at(self, step: int) -> int:
        """The tokens in a row of that step's batch."""
        slots = self.batches.slots_at(step)
        return self.batches.width_at(step) + int(self.network.slot_tokens(slots, slots))

    def shape_at(self, step: int) -> tuple[int, int]:
        """Steps of one shape share a program."""
        return self.length_at(step), self.batches.slots_at(step)

    def memory_advice(self) -> str:
        """For the step that needs most."""
        steps = range(max(self.step - devices.steps_ahead() - 1, 0), self.step + 1)
        passes = max(map(self._passes_at, steps))
        return memory.training_advice(self._rows, passes, self._config.train.rematerialize)

    def compile_shapes(self) -> int:
        """Those of the next epoch's steps, side by side, so that none waits. Gives their count."""
        end = min(self.step + self.batches.steps_per_epoch, self.total_steps)
        steps = {self.shape_at(x): x for x in range(self.step, end)}
        inputs = (self._inputs(step, self._own_batch(step)) for step in steps.values())
        devices.compile_side_by_side(self._compiled_step.lower(*each) for each in inputs)
        allocator.give_back_free_memory()
        return len(steps)

    def _inputs(self, step: int, batch: Batch) -> tuple[object, ...]:
        rate = rate_at(step, self.total_steps, self._config.train, self.network.config)
        numbers = (np.full(devices.device_count(), x) for x in (np.int32(step), np.float32(rate)))
        return self.state, batch, *numbers, self._fixed

    def _passes_at(self, step: int) -> int:
        length, is_cut = self.length_at(step), self._trainable.tokens is not None
        chosen = choose_passes(self._rows, length, self.network.config, devices.platform(), is_cut)
        return min(self._rows, self._config.train.accumulation or chosen)

    def _own_batch(self, step: int) -> Batch:
        """This host's slice of the one global batch."""
        passes = self._passes_at(step)
        batch = self.batches.batch_at(step, devices=devices.all_device_count(), passes=passes)
        first = hosts.index() * devices.device_count()
        batch = jax.tree.map(lambda x: x[first : first + devices.device_count()], batch)
        # On an accelerator the tracks would be a few small kernels for each slot, in each step.
        is_for_the_host = devices.platform() != "cpu" and self.network.verifies_drafts
        if not (is_for_the_host and (cpu := devices.host_cpu())):
            return batch
        return jax.device_get(self._with_tracks(jax.device_put(batch, cpu)))
