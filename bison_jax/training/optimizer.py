"""The paper's optimiser: Adam with decoupled weight decay, warm-up and linear decay."""

import jax
import optax


def learning_rate_schedule(peak: float, total_steps: int) -> optax.Schedule:
    warm_up = total_steps // 10
    rise = optax.linear_schedule(0.0, peak, warm_up)
    fall = optax.linear_schedule(peak, 0.0, total_steps - warm_up)
    return optax.join_schedules([rise, fall], [warm_up])


def make_optimizer(peak: float, total_steps: int) -> optax.GradientTransformation:
    return optax.chain(
        optax.clip_by_global_norm(1.0),
        optax.adamw(
            learning_rate_schedule(peak, total_steps),
            b1=0.9,
            b2=0.999,
            eps=1e-6,
            weight_decay=0.01,
            # Biases and LayerNorm, which get no decay, are exactly the vectors.
            mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
        ),
    )
