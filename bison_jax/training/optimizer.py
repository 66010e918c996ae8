"""The paper's optimiser: Adam with decoupled weight decay, warm-up and linear decay."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import optax

from bison_jax.config import TrainConfig
from bison_jax.models.layers import TransformerConfig

_MOST_WARM_UP = 8000  # steps of the inverse-square-root schedule
_LORA_RATE = 4  # times the usual one, since a product of two small matrices moves more slowly


def usual_rate(encoder: TransformerConfig, lora_rank: int = 0) -> float:
    """The paper's 1e-4 for bert-base, and more for a narrower or shallower encoder."""
    rate = 1e-4 * 768 / encoder.width * (12 / encoder.layers) ** 0.5
    return float(f"{rate * (_LORA_RATE if lora_rank else 1):.2g}")


def make_schedule(
    train: TrainConfig, total_steps: int, encoder: TransformerConfig
) -> optax.Schedule:
    rate = usual_rate(encoder) if train.learning_rate is None else train.learning_rate
    warm_up = int(total_steps * Fraction(str(train.warmup)))  # 0.29 of 100 is not 28.
    if train.schedule == "linear":
        rise = optax.linear_schedule(0.0, rate, warm_up)
        fall = optax.linear_schedule(rate, 0.0, total_steps - warm_up)
        return optax.join_schedules([rise, fall], [warm_up])
    # The Transformer's own (Vaswani et al., 2017), in which the rate is a factor and not the peak.
    warm_up = min(max(warm_up, 1), _MOST_WARM_UP)
    return lambda step: (
        rate * encoder.width**-0.5 * jnp.minimum((step + 1) ** -0.5, (step + 1) * warm_up**-1.5)
    )


def make_optimizer(
    schedule: optax.Schedule, weight_decay: float = 0.01
) -> optax.GradientTransformation:
    def decayed(params: optax.Params) -> optax.Params:
        # Biases and LayerNorm, which get no decay, are exactly the vectors.
        return jax.tree.map(lambda x: x.ndim > 1, params)

    adam = optax.adamw(
        schedule, b1=0.9, b2=0.999, eps=1e-6, weight_decay=weight_decay, mask=decayed
    )
    return optax.chain(optax.clip_by_global_norm(1.0), adam)
