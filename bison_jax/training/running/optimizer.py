"""The paper's optimiser: Adam with decoupled weight decay, warm-up and linear decay."""

from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from bison_jax.config import TrainConfig
from bison_jax.models.layers import TransformerConfig

_MOMENTUM = 0.9
_MUON_SIZE = 0.2  # the root mean square of an update, which is about Adam's
_MUON_TURNS = 3  # Each takes a CPU about a twentieth of a step, so fewer than the usual five.
_WIDEST_FOR_MUON = 128
_MOST_WARM_UP = 8000  # steps of the inverse-square-root schedule
_LORA_RATE = 4  # times the usual one, since a product of two small matrices moves more slowly


def usual_rate(width: int, layers: int, lora_rank: int = 0) -> float:
    """The paper's 1e-4 for bert-base, and more for a narrower or shallower encoder."""
    rate = 1e-4 * 768 / width * (12 / layers) ** 0.5
    return float(f"{rate * (_LORA_RATE if lora_rank else 1):.2g}")


def rate_at(step: int, total_steps: int, train: TrainConfig, encoder: TransformerConfig) -> float:
    """It is an input of the compiled step, which so serves runs of any rate and length."""
    rate = train.learning_rate
    rate = usual_rate(encoder.width, encoder.layers) if rate is None else rate
    warm_up = int(total_steps * Fraction(str(train.warmup)))  # 0.29 of 100 is not 28.
    if train.schedule == "inverse_sqrt":
        # The Transformer's own (Vaswani et al., 2017), in which the rate is a factor, not the peak.
        warm_up = min(max(warm_up, 1), _MOST_WARM_UP)
        return rate * encoder.width**-0.5 * min((step + 1) ** -0.5, (step + 1) * warm_up**-1.5)
    if step < warm_up:
        return rate * step / warm_up
    return rate * max(total_steps - step, 0) / max(total_steps - warm_up, 1)


def usual_kind(encoder: TransformerConfig, lora_rank: int = 0) -> str:
    """Muon's work grows with the cube of the width, and a step's with the square."""
    return "muon" if encoder.width <= _WIDEST_FOR_MUON and not lora_rank else "adam"


def make_optimizer(
    weight_decay: float = 0.01,
    kind: str | None = "adam",
    is_held: np.ndarray | None = None,  # for each row of the tokens' tables
) -> optax.GradientTransformation:
    """Its updates are still to be multiplied by minus the rate."""

    def decayed(params: optax.Params) -> optax.Params:
        # Biases and LayerNorm, which get no decay, are exactly the vectors.
        return jax.tree.map(lambda x: x.ndim > 1, params)

    adam = optax.scale_by_adam(b1=_MOMENTUM, b2=0.999, eps=1e-6)
    holding = optax.identity() if is_held is None else _holding(is_held)
    return optax.chain(
        holding,
        optax.clip_by_global_norm(1.0),
        _with_muon(adam) if kind == "muon" else adam,
        optax.add_decayed_weights(weight_decay, decayed),
        holding,
    )


def _holding(is_held: np.ndarray) -> optax.GradientTransformation:
    def held(path: tuple[Any, ...], x: Array) -> Array:
        part, name = (key.key for key in (*path, *path)[-2:])
        if part == "words":  # Of a frozen table, these are only the last rows.
            return jnp.where(is_held[-len(x) :, None], 0, x)
        return jnp.where(is_held, 0, x) if (part, name) == ("head", "bias") else x

    return optax.stateless(lambda updates, _: jax.tree.map_with_path(held, updates))


def _with_muon(adam: optax.GradientTransformation) -> optax.GradientTransformation:
    """The layers' matrices move by Adam's momentum, made orthogonal (Jordan et al., 2024)."""

    def of_one(path: tuple[Any, ...], by_adam: Array, gradient: Array, momentum: Array) -> Array:
        if not (path[0].key.startswith("layer_") and path[-1].key == "weight"):
            return by_adam
        ahead = _MOMENTUM * momentum + (1 - _MOMENTUM) * gradient
        return _MUON_SIZE * ahead.size**0.5 * _normalised(_orthogonal(ahead))

    def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        updates, state = adam.update(gradients, state, params)
        return jax.tree.map_with_path(of_one, updates, gradients, state.mu), state

    return optax.GradientTransformation(adam.init, update)


@jax.jit
def _orthogonal(matrix: Array) -> Array:
    """Newton and Schulz's iteration, which takes the singular values toward 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T

    def nearer(_: Array, x: Array) -> Array:
        square = x @ x.T
        return 3.4445 * x + (2.0315 * square @ square - 4.775 * square) @ x

    return jax.lax.fori_loop(0, _MUON_TURNS, nearer, _normalised(matrix))


def _normalised(matrix: Array) -> Array:
    return matrix / (jnp.linalg.norm(matrix) + 1e-12)
