"""Builds the optimiser, and gives the learning rate of each step.

The paper uses Adam with decoupled weight decay, warm-up and linear decay. Muon can take Adam's
place for the layers' matrices.
"""

import functools
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bison_jax.config import TrainConfig
from bison_jax.models import products
from bison_jax.models.layers import TransformerConfig
from bison_jax.training.running.trainable import is_of_the_encoder

_MAX_INVERSE_SQRT_WARM_UP_STEPS = 8000

_MOMENTUM = 0.9
_MAX_GRADIENT_NORM = 1.0

_MUON_UPDATE_RMS = 0.2  # the root mean square of an update, which is about Adam's
# An iteration takes a CPU about a twentieth of a step, so there are fewer than the usual five.
_NEWTON_SCHULZ_ITERATIONS = 3


def rate_at(step: int, total_steps: int, train: TrainConfig, encoder: TransformerConfig) -> float:
    """Returns the learning rate of a step.

    The rate is an input of the compiled step, so that one program serves any rate and length.
    """
    rate = train.learning_rate
    assert rate is not None  # A recipe has one.
    # The fraction is exact. In floating point, 0.29 of 100 steps would be 28.
    warm_up = int(total_steps * Fraction(str(train.warmup)))

    if train.schedule == "inverse_sqrt":
        # In the Transformer's schedule (Vaswani et al., 2017), the rate is a factor, not the peak.
        warm_up = min(max(warm_up, 1), _MAX_INVERSE_SQRT_WARM_UP_STEPS)
        rising = (step + 1) * warm_up**-1.5
        falling = (step + 1) ** -0.5
        return rate * encoder.width**-0.5 * min(falling, rising)

    if step < warm_up:
        return rate * step / warm_up
    return rate * max(total_steps - step, 0) / max(total_steps - warm_up, 1)


def make_optimizer(
    weight_decay: float = 0.01,
    kind: str | None = "adam",
    is_held: np.ndarray | None = None,  # for each token's row, whether it stays as it is
    dtype: str = "float32",  # of Muon's products
    head_factor: float = 1.0,  # for the updates of all but the encoder's own weights
) -> optax.GradientTransformation:
    """Returns an optimiser whose updates are still to be multiplied by minus the rate."""
    direction = optax.scale_by_adam(b1=_MOMENTUM, b2=0.999, eps=1e-6)
    if kind == "muon":
        direction = _with_muon(direction, dtype)
    zero_held_rows = optax.identity() if is_held is None else _zero_held_rows(is_held)
    return optax.chain(
        zero_held_rows,  # Their gradients must not reach the norm or the moments.
        optax.clip_by_global_norm(_MAX_GRADIENT_NORM),
        direction,
        optax.add_decayed_weights(weight_decay, _decay_mask),
        zero_held_rows,  # Nor may they decay.
        _scale_heads(head_factor),
    )


def _decay_mask(params: optax.Params) -> optax.Params:
    """Marks the weights that decay: all but the vectors, which are the biases and LayerNorm."""
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def _scale_heads(factor: float) -> optax.GradientTransformation:
    def scale(updates: Any, _: Any) -> Any:
        return {
            part: update if is_of_the_encoder(part) else optax.tree.scale(factor, update)
            for part, update in updates.items()
        }

    return optax.identity() if factor == 1 else optax.stateless(scale)


def _zero_held_rows(is_held: np.ndarray) -> optax.GradientTransformation:
    """Zeroes the updates of the held tokens, in the embeddings and in the head's bias."""

    def zero_rows(path: tuple[Any, ...], update: Array) -> Array:
        names = [entry.key for entry in path]
        module = names[-2] if len(names) > 1 else names[0]
        if module == "words":
            # Where the table is frozen, only its last rows train and have an update.
            return jnp.where(is_held[-len(update) :, None], 0, update)
        if module == "head" and names[-1] == "bias":
            return jnp.where(is_held, 0, update)
        return update

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(zero_rows, updates))


def _with_muon(adam: optax.GradientTransformation, dtype: str) -> optax.GradientTransformation:
    """Moves the layers' matrices by Adam's momentum, made orthogonal (Jordan et al., 2024).

    All other weights keep Adam's update, and the state is Adam's own.
    """

    def update_weight(
        path: tuple[Any, ...], adam_update: Array, gradient: Array, momentum: Array
    ) -> Array:
        is_layer_matrix = path[0].key.startswith("layer_") and path[-1].key == "weight"
        if not is_layer_matrix:
            return adam_update
        nesterov = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
        update_norm = _MUON_UPDATE_RMS * nesterov.size**0.5
        return update_norm * _normalised(_orthogonalised(dtype, nesterov))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        adam_updates, state = adam.update(gradients, state, params)
        updates = jax.tree.map_with_path(update_weight, adam_updates, gradients, state.mu)
        return updates, state

    return optax.GradientTransformation(adam.init, update)


@functools.partial(jax.jit, static_argnums=0)
def _orthogonalised(dtype: str, matrix: Array) -> Array:
    """Takes the matrix's singular values toward 1, by Newton and Schulz's iteration."""
    rows, columns = matrix.shape
    if rows > columns:  # The transpose has the smaller Gram matrix.
        return _orthogonalised(dtype, matrix.T).T

    def iterate(_: Array, x: Array) -> Array:
        # This maps a singular value s to 3.4445 s - 4.775 s^3 + 2.0315 s^5, as in Muon.
        gram = products.linear(dtype, x, x)
        squared_gram = products.linear(dtype, gram, gram)
        return 3.4445 * x + products.linear(dtype, 2.0315 * squared_gram - 4.775 * gram, x.T)

    return jax.lax.fori_loop(0, _NEWTON_SCHULZ_ITERATIONS, iterate, _normalised(matrix))


def _normalised(matrix: Array) -> Array:
    return matrix / (jnp.linalg.norm(matrix) + 1e-12)
