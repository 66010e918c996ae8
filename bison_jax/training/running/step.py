"""Defines one training step, as a pure function of one device's share of the batch."""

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
from bison_jax.training.running.trainable import join_params

# The size of a pass on one device is its tokens x width x layers, which its memory is proportional
# to. For bert-base, these allow 2,048 tokens on a CPU and 4,096 on an accelerator of 16 GB.
_MAX_CPU_PASS_SIZE = 2048 * 768 * 12
_MAX_ACCELERATOR_PASS_SIZE = 4096 * 768 * 12
# A CPU is faster with few tokens at once, which stay in its cache. That pays only where the
# vocabulary is cut, since each pass adds up a gradient for every embedding row.
_MAX_TOKENS_IN_CPU_CACHE = 1536


class TrainState(NamedTuple):
    """Holds all that a step changes."""

    params: Params  # only the weights that train
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: Array  # the mean over the batch's tokens
    gradient_norm: Array
    learning_rate: Array


def train_step(
    state: TrainState,
    batch: Batch[Array],  # Its arrays are [passes, rows, ...].
    step: Array,
    rate: Array,
    fixed: Params,  # the parameters that are not in the state, since they do not train
    *,
    loss: Callable[[Params, Batch[Array], Keys], Loss],
    optimizer: optax.GradientTransformation,
    seed: int,
) -> tuple[TrainState, StepMetrics]:
    # 1. Derive the random keys from the step's number, so that a resumed run draws the same.
    step_key = jax.random.fold_in(jax.random.key(seed), step)
    placeholder_key, dropout_key = jax.random.split(step_key)

    # 2. Sum the loss, the tokens and the gradients over all passes of all devices.
    def pass_loss(params: Params, rows: Batch[Array]) -> tuple[Array, Array]:
        # Placeholders are drawn by row. Dropout is drawn by pass, which its first row identifies.
        keys = Keys(placeholder_key, jax.random.fold_in(dropout_key, rows.places[0]))
        loss_sum, token_count = loss(join_params(params, fixed), rows, keys)
        return loss_sum, token_count.astype(jnp.float32)

    run_pass = functools.partial(jax.value_and_grad(pass_loss, has_aux=True), state.params)
    sums = _sum_over_passes(run_pass, batch)
    if jax.lax.axis_size(devices.AXIS) > 1:  # A sum over one device would still copy every array.
        sums = jax.lax.psum(sums, devices.AXIS)
    (loss_sum, token_count), gradient_sums = sums
    token_count = jnp.maximum(token_count, 1)

    # 3. Update the weights by the mean gradient of a token.
    def update(state: TrainState, gradient_sums: Params) -> tuple[TrainState, Array]:
        gradients = jax.tree.map(lambda gradient: gradient / token_count, gradient_sums)
        updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
        params = optax.tree.add_scale(state.params, -rate, updates)
        return TrainState(params, optimizer_state), optax.tree.norm(gradients)

    state, gradient_norm = _call_in_place(update, state, gradient_sums)
    return state, StepMetrics(loss_sum / token_count, gradient_norm, rate)


def choose_passes(
    rows: int,
    length: int,
    encoder: TransformerConfig,
    platform: str,
    is_vocabulary_cut: bool = False,  # true if only the tokens that the data uses train
) -> int:
    """Returns how many passes a device needs for `rows` sequences of `length` tokens."""
    if platform == "cpu":
        max_pass_size = _MAX_CPU_PASS_SIZE
    else:
        max_pass_size = _MAX_ACCELERATOR_PASS_SIZE * devices.memory_scale()
    max_tokens = max_pass_size // (encoder.width * encoder.layers)
    if is_vocabulary_cut and platform == "cpu":
        max_tokens = min(max_tokens, _MAX_TOKENS_IN_CPU_CACHE)
    max_rows = max(1, max_tokens // length)
    min_passes = math.ceil(rows / max_rows)

    # All passes have the same number of rows, so a few more passes may need less filling.
    def filler_rows(passes: int) -> int:
        return math.ceil(rows / passes) * passes - rows

    return min(range(min_passes, 2 * min_passes), key=filler_rows)


def _call_in_place(function: Callable[..., Tree], *trees: object) -> Tree:
    """Computes `function(*trees)` with the device axis of size 1 that the state is stored with.

    XLA for CPUs overwrites an array only with one of the same shape, and else copies it first.
    """
    with_device_axis = jax.tree.map(lambda x: x[None], trees)
    results = jax.vmap(function)(*with_device_axis)
    return jax.tree.map(lambda x: x[0], results)


def _sum_over_passes(function: Callable[[Batch], Tree], batch: Batch) -> Tree:
    """Applies the function to the batch's passes in turn, and adds up the results."""
    first_pass = jax.tree.map(lambda x: x[0], batch)
    if len(batch.places) == 1:
        return function(first_pass)
    # It is jitted so that finding the shapes and running the loop share one trace.
    function = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first_pass))

    def add_pass(sums: Tree, rows: Batch) -> tuple[Tree, None]:
        return jax.tree.map(jnp.add, sums, function(rows)), None

    sums, _ = jax.lax.scan(add_pass, zeros, batch)
    return sums
