"""The state on the devices, and the compiled step that advances it."""

import functools
import math

import jax
import numpy as np
from etils import epath

from bison_jax import parallel
from bison_jax.config import Config, block_size_of
from bison_jax.data.batches import Batches
from bison_jax.method.loss import summed_loss
from bison_jax.models import bert, weights
from bison_jax.text.tokenizer import SpecialTokens
from bison_jax.training.optimizer import make_optimizer
from bison_jax.training.step import State, StepMetrics, choose_passes, train_step


def initial_params(config: Config, encoder: bert.BertConfig, folder: epath.Path) -> bert.Params:
    if config.model.pretrained or config.train.init_from is not None:
        return weights.load_params(encoder, folder)
    initialise = jax.jit(functools.partial(bert.init_params, encoder))
    return dict(jax.device_get(initialise(jax.random.key(config.train.seed))))


class Trainer:
    state: State  # replicated; set by `start` or `resume`

    def __init__(
        self, config: Config, encoder: bert.BertConfig, special: SpecialTokens, batches: Batches
    ) -> None:
        self._config, self._encoder, self.batches = config, encoder, batches
        self.step = 0  # steps taken
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch
        self.optimizer = make_optimizer(config.train.learning_rate, self.total_steps)
        loss = functools.partial(
            summed_loss,
            encoder=encoder,
            special=special,
            placeholders=config.placeholders,
            block_size=block_size_of(config.model),
        )
        per_device = functools.partial(
            train_step, loss=loss, optimizer=self.optimizer, seed=config.train.seed
        )
        self._compiled_step = parallel.map_devices(per_device, donate=(0,))

    def start(self, params: bert.Params) -> None:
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
        passes = min(rows, train.accumulation or choose_passes(rows, length, self._encoder))
        batch = self.batches.batch_at(self.step, devices, passes)
        step = np.full(devices, self.step, np.int32)
        self.state, metrics = self._compiled_step(self.state, batch, step)
        self.step += 1
        return metrics
