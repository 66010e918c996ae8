"""The state on the devices, and the compiled step that advances it."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np
import optax
from etils import epath

from bison_jax import hosts, networks, parallel
from bison_jax.blueprint import Backbone
from bison_jax.config import Config, block_size_of
from bison_jax.data.batches import Batch, Batches
from bison_jax.models.layers import Params
from bison_jax.networks import Network
from bison_jax.training import arithmetic, memory
from bison_jax.training.optimizer import make_optimizer, make_schedule
from bison_jax.training.step import State, StepMetrics, choose_passes, train_step


class Work(NamedTuple):
    """What steps did on all hosts, without padding."""

    examples: int = 0
    tokens: int = 0
    operations: float = 0.0


def initial_params(config: Config, network: Network, folder: epath.Path) -> Params:
    if config.train.init_from is not None:
        return networks.load_params(network, folder)
    pretrained = folder if config.model.pretrained else None
    return networks.fresh_params(network, pretrained, config.train.seed)


def per_device_step(
    config: Config,
    backbone: Backbone,
    optimizer: optax.GradientTransformation,
    schedule: optax.Schedule,
) -> Callable[..., tuple[State, StepMetrics]]:
    network = networks.changed(backbone.network, rematerialize=config.train.rematerialize)
    loss = functools.partial(network.loss, special=backbone.tokenizer.special, config=config)
    return functools.partial(
        train_step, loss=loss, optimizer=optimizer, schedule=schedule, seed=config.train.seed
    )


def slot_copies(config: Config) -> int:
    """The block layout trains on a clean copy of the slots too."""
    return 2 if block_size_of(config.model) else 1


class Trainer:
    state: State  # replicated; set by `start` or `resume`

    def __init__(self, config: Config, backbone: Backbone, batches: Batches) -> None:
        self._config, self.network, self.batches = config, backbone.network, batches
        self.step = 0  # steps taken
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch
        self.schedule = make_schedule(config.train, self.total_steps, self.network.config.width)
        self.optimizer = make_optimizer(self.schedule)
        step = per_device_step(config, backbone, self.optimizer, self.schedule)
        self._compiled_step = parallel.map_all_devices(step, donate=(0,))
        self._prices = arithmetic.prices(self.network)
        self._rows = math.ceil(config.train.batch_size / parallel.all_device_count())
        self._builder = ThreadPoolExecutor(1, "batches")
        self._prefetched: dict[int, Future[Batch]] = {}

    def start(self, params: Params) -> None:
        shapes = jax.eval_shape(self.optimizer.init, params)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        self.resume(State(params, zeros), 0)

    def resume(self, state: State, step: int) -> None:
        self.state, self.step = parallel.replicate(state, parallel.map_all_devices), step

    def end_with(self, step: int, params: Params) -> None:
        """Takes other weights to generate with. No step can follow."""
        del self.state
        self.resume(State(params, ()), step)

    def length_at(self, step: int) -> int:
        """The tokens in a row of that step's batch."""
        return self.batches.width_at(step) + slot_copies(self._config) * self.batches.slots_at(step)

    def work_at(self, step: int) -> Work:
        examples, sources, targets = self.batches.sizes_at(step)
        slots = examples * slot_copies(self._config) * self.batches.slots_at(step)
        slots = slots if self._config.model.kind == "bison" else targets
        return Work(examples, sources + slots, self._prices.of(sources, slots, targets))

    def memory_advice(self) -> str:
        """For the step that needs most."""
        steps = range(max(self.step - parallel.steps_ahead() - 1, 0), self.step + 1)
        passes = max(map(self._passes_at, steps))
        return memory.training_advice(self._rows, passes, self._config.train.rematerialize)

    def advance(self, request: int = 0) -> StepMetrics:
        """Starts the next step, and returns its replicated metrics without waiting for them."""
        step, devices = self.step, parallel.device_count()
        ready = self._prefetched.get(step)
        batch = ready.result() if ready else self._own_batch(step)
        self._prefetched = {step + 1: self._builder.submit(self._own_batch, step + 1)}
        numbers = (np.full(devices, number, np.int32) for number in (step, request))
        self.state, metrics = self._compiled_step(self.state, batch, *numbers)
        self.step += 1
        return metrics

    def _passes_at(self, step: int) -> int:
        chosen = choose_passes(
            self._rows, self.length_at(step), self.network.config, parallel.platform()
        )
        return min(self._rows, self._config.train.accumulation or chosen)

    def _own_batch(self, step: int) -> Batch:
        """This host's slice of the one global batch."""
        batch = self.batches.batch_at(step, parallel.all_device_count(), self._passes_at(step))
        first = hosts.index() * parallel.device_count()
        return Batch(*(x[first : first + parallel.device_count()] for x in batch))
