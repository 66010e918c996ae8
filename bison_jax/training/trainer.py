"""The state on the devices, and the compiled step that advances it."""

import functools
import math

import jax
import numpy as np
from etils import epath

from bison_jax import networks, parallel
from bison_jax.blueprint import Backbone
from bison_jax.config import Config
from bison_jax.data.batches import Batches
from bison_jax.models.layers import Params
from bison_jax.networks import Network
from bison_jax.training.optimizer import make_optimizer, make_schedule
from bison_jax.training.step import State, StepMetrics, choose_passes, train_step


def initial_params(config: Config, network: Network, folder: epath.Path) -> Params:
    if config.train.init_from is not None:
        return networks.load_params(network, folder)
    pretrained = folder if config.model.pretrained else None
    return networks.fresh_params(network, pretrained, config.train.seed)


class Trainer:
    state: State  # replicated; set by `start` or `resume`

    def __init__(self, config: Config, backbone: Backbone, batches: Batches) -> None:
        self._config, self._network, self.batches = config, backbone.network, batches
        self.step = 0  # steps taken
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch
        self.schedule = make_schedule(config.train, self.total_steps, self._network.config.width)
        self.optimizer = make_optimizer(self.schedule)
        special = backbone.tokenizer.special
        loss = functools.partial(self._network.loss, special=special, config=config)
        per_device = functools.partial(
            train_step, loss=loss, optimizer=self.optimizer, seed=config.train.seed
        )
        self._compiled_step = parallel.map_devices(per_device, donate=(0,))

    def start(self, params: Params) -> None:
        shapes = jax.eval_shape(self.optimizer.init, params)
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes)
        self.resume(State(params, zeros), 0)

    def resume(self, state: State, step: int) -> None:
        self.state, self.step = parallel.replicate(state), step

    def length_at(self, step: int) -> int:
        """The tokens in a row of that step's batch."""
        copies = 2 if self._config.model.layout == "block" else 1  # of the target
        return self.batches.width_at(step) + copies * self.batches.slots_at(step)

    def advance(self) -> StepMetrics:
        """Starts the next step, and returns its replicated metrics without waiting for them."""
        devices, train = parallel.device_count(), self._config.train
        rows = math.ceil(train.batch_size / devices)
        length = self.length_at(self.step)
        passes = min(rows, train.accumulation or choose_passes(rows, length, self._network.config))
        batch = self.batches.batch_at(self.step, devices, passes)
        step = np.full(devices, self.step, np.int32)
        self.state, metrics = self._compiled_step(self.state, batch, step)
        self.step += 1
        return metrics
