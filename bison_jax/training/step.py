"""One training step, as a pure function of one device's share of the batch."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from bison_jax import parallel
from bison_jax.data.batches import Batch
from bison_jax.models.layers import Params, TransformerConfig

# Tokens x width x layers of one pass on one device, which its memory is proportional to.
# For bert-base: 2,048 tokens on a CPU and 4,096 on an accelerator.
_CPU_PASS_SIZE = 2048 * 768 * 12
_ACCELERATOR_PASS_SIZE = 4096 * 768 * 12

# (params, batch, placeholder key, dropout key) to (summed loss, number of tokens)
Loss = Callable[[Params, Batch, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


class State(NamedTuple):
    params: Params
    optimizer: optax.OptState


class StepMetrics(NamedTuple):
    loss: jax.Array
    gradient_norm: jax.Array
    learning_rate: jax.Array
    request: jax.Array  # the highest that any host made


def train_step(
    state: State,
    batch: Batch,  # arrays of [passes, rows, ...]
    step: jax.Array,
    request: jax.Array,  # a number below 32 that this host wants the others to know
    *,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    schedule: optax.Schedule,
    seed: int,
) -> tuple[State, StepMetrics]:
    placeholder_key, dropout_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), step))

    def one_pass(rows: Batch) -> Any:
        # Placeholders are drawn by row; dropout by pass, which its first row identifies.
        pass_key = jax.random.fold_in(dropout_key, rows.rows[0])
        return jax.value_and_grad(loss, has_aux=True)(state.params, rows, placeholder_key, pass_key)

    sums = _sum_over_passes(one_pass, batch)
    # As counts, the requests can share the one reduction.
    asked = jax.nn.one_hot(request, 32)
    (total, tokens), gradients = sums
    sums = (total, tokens.astype(jnp.float32), gradients, asked)
    total, tokens, gradients, asked = jax.lax.psum(sums, parallel.AXIS)
    tokens = jnp.maximum(tokens, 1)
    gradients = jax.tree.map(lambda gradient: gradient / tokens, gradients)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer, state.params)
    params: Any = optax.apply_updates(state.params, updates)
    highest = jnp.where(asked > 0, jnp.arange(32), 0).max()
    rate = jnp.float32(schedule(step))
    metrics = StepMetrics(total / tokens, optax.tree.norm(gradients), rate, highest)
    return State(params, optimizer_state), metrics


def choose_passes(rows: int, length: int, encoder: TransformerConfig, platform: str) -> int:
    """How many passes a device needs for `rows` sequences of `length`, with few filler rows."""
    budget = _CPU_PASS_SIZE if platform == "cpu" else _ACCELERATOR_PASS_SIZE
    rows_that_fit = max(1, budget // (length * encoder.width * encoder.layers))
    fewest = math.ceil(rows / rows_that_fit)
    return min(range(fewest, 2 * fewest), key=lambda passes: -rows % passes)


def _sum_over_passes(function: Callable[[Batch], Any], batch: Batch) -> Any:
    first = jax.tree.map(lambda x: x[0], batch)
    if len(batch.rows) == 1:
        return function(first)
    # Jitted, so that finding the shapes and running the loop share one trace.
    function = jax.jit(function)
    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, first))

    def add(sums: Any, rows: Batch) -> tuple[Any, None]:
        return jax.tree.map(jnp.add, sums, function(rows)), None

    return jax.lax.scan(add, zeros, batch)[0]
