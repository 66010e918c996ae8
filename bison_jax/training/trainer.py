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
from bison_jax.inference.spec import ModelSpec
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, hosts
from bison_jax.training import arithmetic, memory, partial
from bison_jax.training.optimizer import make_optimizer, make_schedule
from bison_jax.training.step import State, StepMetrics, choose_passes, train_step
from bison_jax.training.used_rows import UsedRows


def make_step(
    config: Config, spec: ModelSpec, total_steps: int, used: UsedRows | None = None
) -> tuple[Callable[..., tuple[State, StepMetrics]], optax.GradientTransformation]:
    """One device's step, and its optimiser."""
    network = spec.network.with_config(rematerialize=config.train.rematerialize)
    schedule = make_schedule(config.train, total_steps, network.config)
    optimizer = make_optimizer(schedule, network.frozen, config.train.weight_decay)
    special, placeholders = spec.tokenizer.special, config.placeholders
    if used:
        network, special = used.network(network), used.special(special)
    step = functools.partial(
        train_step,
        loss=functools.partial(network.loss, special=special, placeholders=placeholders),
        optimizer=optimizer,
        schedule=schedule,
        seed=config.train.seed,
        frozen=network.frozen,
    )
    return step, optimizer


def trains_all_weights(config: Config) -> bool:
    """Whether a checkpoint has them all, so that a resumed run needs none of the backbone's."""
    return not partial.is_asked_for(config) and config.model.vocabulary == "all"


class Trainer:
    state: State  # replicated; set by `start` or `resume`

    def __init__(
        self, config: Config, spec: ModelSpec, batches: Batches, used: UsedRows | None = None
    ) -> None:
        self._config, self.network, self.batches, self._used = config, spec.network, batches, used
        self._trained = partial.Trained.of(config, spec.network.config.layers)
        self._fixed: Params = {}  # replicated
        self._final: Params | None = None  # likewise
        self.step = 0  # steps taken
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch
        step, self.optimizer = make_step(config, spec, self.total_steps, used)
        self._compiled_step = devices.map_all_devices(step, donate=(0,))
        self._rows = math.ceil(config.train.batch_size / devices.all_device_count())
        self._builder = ThreadPoolExecutor(1, "batches")
        self._prefetched: dict[int, Future[Batch]] = {}

    def start(self, params: Params) -> None:
        """A resumed run needs this first if it trains only some weights, for the others."""
        if self._used:
            self._first, params = masked_lm.head_params(params), self._used.cut(params)
        params, fixed = self._trained.split(params, self._config.train.seed)
        self._fixed = devices.replicate(fixed, devices.map_all_devices) if fixed else {}
        shapes = jax.eval_shape(self.optimizer.init, params)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        self.resume(State(params, zeros), 0)

    def resume(self, state: State, step: int) -> None:
        self.state, self.step = devices.replicate(state, devices.map_all_devices), step

    @property
    def params(self) -> Params:
        """Of the whole network, replicated."""
        if self._final:
            return self._final
        params = partial.joined(self.state.params, self._fixed)
        if self._trained.rank:
            merged = partial.merged(devices.first_copy(params))
            params = devices.replicate(merged, devices.map_all_devices)
        if not self._used:
            return params
        rows = self._used.whole(devices.first_copy(masked_lm.head_params(params)), self._first)
        return params | devices.replicate(rows, devices.map_all_devices)

    def end_with(self, step: int, params: Params, is_whole: bool) -> None:
        """Takes other weights to generate with: a saved model's, or else a checkpoint's."""
        del self.state
        self.resume(State(params, ()), step)
        self._final = self.state.params if is_whole else None

    def length_at(self, step: int) -> int:
        """The tokens in a row of that step's batch."""
        return self.batches.width_at(step) + self.network.slot_copies * self.batches.slots_at(step)

    def work_at(self, step: int) -> arithmetic.Work:
        """What that step does on all hosts, without padding."""
        examples, sources, targets = self.batches.sizes_at(step)
        slots = self.batches.slots_at(step)
        return arithmetic.work(
            self.network, examples=examples, sources=sources, targets=targets, slots=slots
        )

    def memory_advice(self) -> str:
        """For the step that needs most."""
        steps = range(max(self.step - devices.steps_ahead() - 1, 0), self.step + 1)
        passes = max(map(self._passes_at, steps))
        return memory.training_advice(self._rows, passes, self._config.train.rematerialize)

    def compile_shapes(self) -> None:
        """Those of the next epoch's steps, side by side, so that no later step waits for one."""
        end = min(self.step + self.batches.steps_per_epoch, self.total_steps)
        steps = {(self.length_at(x), self.batches.slots_at(x)): x for x in range(self.step, end)}
        inputs = (self._inputs(step, self._own_batch(step)) for step in steps.values())
        devices.compile_side_by_side((self._compiled_step, each) for each in inputs)

    def advance(self) -> StepMetrics:
        """Starts the next step, and returns its replicated metrics without waiting for them."""
        step, ready = self.step, self._prefetched.get(self.step)
        batch = ready.result() if ready else self._own_batch(step)
        self._prefetched = {step + 1: self._builder.submit(self._own_batch, step + 1)}
        self.state, metrics = self._compiled_step(*self._inputs(step, batch))
        self.step += 1
        return metrics

    def _inputs(self, step: int, batch: Batch) -> tuple[State, Batch, np.ndarray, Params]:
        return self.state, batch, np.full(devices.device_count(), step, np.int32), self._fixed

    def _passes_at(self, step: int) -> int:
        length, encoder = self.length_at(step), self.network.config
        chosen = choose_passes(self._rows, length, encoder, devices.platform(), bool(self._used))
        return min(self._rows, self._config.train.accumulation or chosen)

    def _own_batch(self, step: int) -> Batch:
        """This host's slice of the one global batch."""
        passes = self._passes_at(step)
        batch = self.batches.batch_at(step, devices=devices.all_device_count(), passes=passes)
        batch = self._used.batch(batch) if self._used else batch
        first = hosts.index() * devices.device_count()
        return jax.tree.map(lambda x: x[first : first + devices.device_count()], batch)
