"""One training step, as a pure function of one device's share of the batch."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from bison_jax.data.batches import Batch
from bison_jax.method.passes import Keys, Loss
from bison_jax.models.layers import Params, TransformerConfig
from bison_jax.runtime import devices
from bison_jax.runtime.arrays import Tree
from bison_jax.training.running.trainable import joined

# Tokens x width x layers of one pass on one device, which its memory is proportional to.
# For bert-base: 2,048 tokens on a CPU and 4,096 on an accelerator of 16 GB.
_CPU_PASS_SIZE = 2048 * 768 * 12
_ACCELERATOR_PASS_SIZE = 4096 * 768 * 12
# A CPU is faster with few tokens at once, which stay in its cache. That pays only where the
# vocabulary is cut, since each pass adds up a gradient for every embedding row.
_CACHED_TOKENS = 768


class TrainState(NamedTuple):
    params: Params
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: Array
    gradient_norm: Array
    learning_rate: Array


def train_step(
    state: TrainState,
    batch: Batch[Array],  # of [passes, rows, ...]
    step: Array,
    rate: Array,
    fixed: Params,  # the parameters that are not in the state, since they do not train
    *,
    loss: Callable[[Params, Batch[Array], Keys], Loss],
    optimizer: optax.GradientTransformation,
    seed: int,
) -> tuple[TrainState, StepMetrics]:
    placeholder_key, dropout_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))

    def pass_loss(params: Params, rows: Batch[Array]) -> tuple[Array, Array]:
        # Placeholders are drawn by row; dropout by pass, which its first row identifies.
        keys = Keys(placeholder_key, jax.random.fold_in(dropout_key, rows.places[0]))
        total, tokens = loss(joined(params, fixed), rows, keys)
        return total, tokens.astype(jnp.float32)

    one_pass = functools.partial(jax.value_and_grad(pass_loss, has_aux=True), state.params)
    sums = _sum_over_passes(one_pass, batch)
    if jax.lax.axis_size(devices.AXIS) > 1:  # A sum over one device would still copy them all.
        sums = jax.lax.psum(sums, devices.AXIS)
    (total, tokens), gradients = sums
    tokens = jnp.maximum(tokens, 1)

    def update(state: TrainState, gradients: Params) -> tuple[TrainState, Array]:
        gradients = jax.tree.map(lambda gradient: gradient / tokens, gradients)
        updates, moments = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, -rate, updates)
        return TrainState(params, moments), optax.tree.norm(gradients)

    state, norm = _in_place(update, state, gradients)
    return state, StepMetrics(total / tokens, norm, rate)


def choose_passes(
    rows: int, length: int, encoder: TransformerConfig, platform: str, is_cut: bool = False
) -> int:
    """How many passes a device needs for `rows` sequences of `length`, with few filler rows."""
    budget = (
        _CPU_PASS_SIZE if platform == "cpu" else _ACCELERATOR_PASS_SIZE * devices.memory_scale()
    )
    tokens = budget // (encoder.width * encoder.layers)
    if is_cut and platform == "cpu":
        tokens = min(tokens, _CACHED_TOKENS)
    fewest = math.ceil(rows / max(1, tokens // length))
    return min(range(fewest, 2 * fewest), key=lambda passes: -rows % passes)


def _in_place(function: Callable[..., Tree], *trees: object) -> Tree:
    """`function(*trees)`, with the device axis of 1 that the state is stored with.

    XLA for CPUs overwrites an array only with one of the same shape, and else copies it first.
    """
    results = jax.vmap(function)(*jax.tree.map(lambda x: x[None], trees))
    return jax.tree.map(lambda x: x[0], results)


def _sum_over_passes(function: Callable[[Batch], Tree], batch: Batch) -> Tree:
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.places) == 1:
        return function(first)
    # Jitted, so that finding the shapes and running the loop share one trace.
    function = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))

    def add(sums: Tree, rows: Batch) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, sums, function(rows)), None

    return jax.lax.scan(add, zeros, batch)[0]
