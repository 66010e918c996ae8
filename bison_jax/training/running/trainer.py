"""Keeps the state of training on the devices, and advances it with the compiled step."""

import copy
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
from bison_jax.runtime.background import BackgroundCompiler
from bison_jax.training.running import arithmetic, memory
from bison_jax.training.running.optimizer import make_optimizer, rate_at
from bison_jax.training.running.step import StepMetrics, TrainState, choose_passes, train_step
from bison_jax.training.running.trainable import SplitParams, Trainable


def make_step(
    config: Config, network: Network, is_held: np.ndarray | None = None
) -> tuple[Callable[..., tuple[TrainState, StepMetrics]], optax.GradientTransformation]:
    """Returns one device's train step, and the optimiser that it uses."""
    train = config.train
    network = network.with_config(rematerialize=train.rematerialize, dense_dtype=train.dtype)
    dtype = train.dtype or network.config.dtype
    head_factor = 1.0 if train.head_rate_factor is None else train.head_rate_factor
    optimizer = make_optimizer(train.weight_decay, train.optimizer, is_held, dtype, head_factor)
    step = functools.partial(
        train_step,
        loss=functools.partial(network.loss, placeholders=config.placeholders),
        optimizer=optimizer,
        seed=config.train.seed,
    )
    return step, optimizer


class Trainer:
    """Takes the steps of a run. Every device has a copy of the state and a share of each batch."""

    def __init__(
        self,
        config: Config,
        network: Network,
        batches: Batches,
        params: Params,  # the weights to begin with
        trainable: Trainable | None = None,
    ) -> None:
        self._config = config
        self.network = network
        self.batches = batches
        self.step = 0  # how many steps have been taken
        self.total_steps = config.train.steps or config.train.epochs * batches.steps_per_epoch

        self._trainable = trainable or Trainable.from_config(config, network)
        device_step, self.optimizer = make_step(config, network, self._trainable.is_held)
        self._compiled_step = devices.map_all_devices(device_step, donate=(0,))
        self.compiler = BackgroundCompiler()
        self._memory_ceiling = allocator.FreeMemoryCeiling()

        self._rows_per_device = math.ceil(batches.size / devices.all_device_count())
        # The two mapped axes are the devices and the passes.
        self._add_tracks = jax.jit(jax.vmap(jax.vmap(network.with_tracks)))
        self._batch_builder = ThreadPoolExecutor(1, "batches")
        self._prefetched: dict[int, Future[Batch]] = {}  # the next step's batch, under its step

        trained, fixed, self._whole_tables = self._trainable.split(params, config.train.seed)
        self.state, self._fixed = devices.replicate((self._first_state(trained), fixed))
        self._first_params = trained if config.train.folds else {}

    def _first_state(self, trained: Params) -> TrainState:
        shapes = jax.eval_shape(self.optimizer.init, trained)
        return TrainState(trained, jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes))

    def anew_on(self, examples: np.ndarray) -> "Trainer":
        """Returns a trainer for as many epochs of these examples. It shares the programs."""
        trainer = copy.copy(self)
        trainer.batches = self.batches.only(examples)
        epochs = self.total_steps / self.batches.steps_per_epoch
        trainer.total_steps = math.ceil(epochs * trainer.batches.steps_per_epoch)
        trainer._prefetched = {}
        trainer.resume(self._first_state(self._first_params), step=0)
        return trainer

    def resume(self, state: TrainState, step: int) -> None:
        """Goes on from a state on the host, which was reached after this many steps."""
        del self.state  # The devices may lack room for two.
        self.state = devices.replicate(state)
        self.step = step

    def whole_params(self, trained: Params | None = None) -> Params:
        """Returns all the network's parameters, on the host.

        The weights that train are the current ones, unless `trained` gives a checkpoint's.
        """
        trained = trained or devices.first_copy(self.state.params)
        fixed = devices.first_copy(self._fixed)
        return self._trainable.merge(SplitParams(trained, fixed, self._whole_tables))

    def advance(self) -> StepMetrics:
        """Starts the next step, and returns its replicated metrics without waiting for them."""
        step = self.step
        if step in self._prefetched:
            batch = self._prefetched[step].result()
        else:
            batch = self._host_batch(step)
        self._prefetched = {step + 1: self._batch_builder.submit(self._host_batch, step + 1)}

        # One that was compiled ahead is called as it is, or JAX 0.7 would trace it again.
        program = self.compiler.program(self.shape_at(step)) or self._compiled_step
        self.state, metrics = program(*self._inputs(step, batch))
        self._memory_ceiling.enforce()
        self.step += 1
        return metrics

    def length_at(self, step: int) -> int:
        """Returns how many tokens a row of that step's batch has."""
        slots = self.batches.slots_at(step)
        return self.batches.width_at(step) + int(self.network.tokens_after_source(slots, slots))

    def shape_at(self, step: int) -> tuple[int, int]:
        """Returns the length and the slots of that step. Steps of one shape share a program."""
        return self.length_at(step), self.batches.slots_at(step)

    def padded_work_at(self, step: int) -> float:
        """Returns the operations of a step with its padding, to which its time is proportional."""
        rows = self.batches.size
        slots = self.batches.slots_at(step)
        sources = rows * self.batches.width_at(step)
        work = arithmetic.work(
            self.network, examples=rows, sources=sources, targets=rows * slots, slots=slots
        )
        return work.operations

    def memory_advice(self) -> str:
        """Returns what to try after a step has run out of memory."""
        # Any step under way may have failed, so the advice is for the one that needs most.
        first_step = max(self.step - devices.steps_ahead() - 1, 0)
        passes = max(self._passes_at(step) for step in range(first_step, self.step + 1))
        rematerialize = self._config.train.rematerialize
        return memory.training_advice(self._rows_per_device, passes, rematerialize)

    def coming_shapes(self) -> list[int]:
        """Returns the first step of each shape within the next epoch."""
        end = min(self.step + self.batches.steps_per_epoch, self.total_steps)
        first_steps: dict[tuple[int, int], int] = {}
        for step in range(self.step, end):
            first_steps.setdefault(self.shape_at(step), step)
        return list(first_steps.values())

    def compile_ahead(self, step: int) -> None:
        """Has the program of that step compiled in the background."""
        # Only the shapes are kept, since the steps that run meanwhile use up the state's arrays.
        inputs = self._inputs(step, self._host_batch(step))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        self.compiler.request(self.shape_at(step), lambda: self._compiled_step.lower(*shapes))

    def _inputs(self, step: int, batch: Batch) -> tuple[object, ...]:
        """Returns the arguments of `train_step`, each with a first axis for the devices."""
        rate = rate_at(step, self.total_steps, self._config.train, self.network.config)
        steps = np.full(devices.device_count(), step, np.int32)
        rates = np.full(devices.device_count(), rate, np.float32)
        return self.state, batch, steps, rates, self._fixed

    def _passes_at(self, step: int) -> int:
        passes = self._config.train.accumulation
        if not passes:
            passes = choose_passes(
                self._rows_per_device,
                self.length_at(step),
                self.network.config,
                devices.platform(),
                is_vocabulary_cut=self._trainable.tokens is not None,
            )
        return min(self._rows_per_device, passes)

    def _host_batch(self, step: int) -> Batch:
        """Returns this host's slice of the one batch that all hosts share."""
        passes = self._passes_at(step)
        batch = self.batches.batch_at(step, devices=devices.all_device_count(), passes=passes)
        start = hosts.index() * devices.device_count()
        end = start + devices.device_count()
        batch = jax.tree.map(lambda x: x[start:end], batch)

        # On an accelerator the tracks would be a few small kernels for each slot, in each step.
        # So the host's CPU computes them beforehand, if JAX can use it.
        if devices.platform() != "cpu" and self.network.uncovers_token_by_token:
            cpu = devices.host_cpu()
            if cpu:
                batch = jax.device_get(self._add_tracks(jax.device_put(batch, cpu)))
        return batch
