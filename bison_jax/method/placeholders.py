"""Which target tokens training hides behind placeholders (section 3.1 of the paper).

A strategy takes a key, `is_token` [T] (true on one target's tokens, not on its closing [SEP])
and the settings, and returns the slots to hide.
"""

import jax
import jax.numpy as jnp

from bison_jax.config import PlaceholdersConfig


def gaussian(key: jax.Array, is_token: jax.Array, settings: PlaceholdersConfig) -> jax.Array:
    """Hides round(|y| · P) tokens, chosen uniformly, with P ~ N(mean, std²) clipped to [0, 1]."""
    share_key, order_key = jax.random.split(key)
    share = jnp.clip(settings.mean + settings.std * jax.random.normal(share_key), 0, 1)
    priority = jnp.where(is_token, jax.random.uniform(order_key, is_token.shape), jnp.inf)
    rank = priority.argsort().argsort()
    return rank < jnp.round(is_token.sum() * share)


def bernoulli(key: jax.Array, is_token: jax.Array, settings: PlaceholdersConfig) -> jax.Array:
    """Hides each token with probability `mean`."""
    return jax.random.bernoulli(key, float(settings.mean), is_token.shape)


def hide_all(key: jax.Array, is_token: jax.Array, settings: PlaceholdersConfig) -> jax.Array:
    return is_token


STRATEGIES = {"gaussian": gaussian, "bernoulli": bernoulli, "all": hide_all}


def draw_hidden(key: jax.Array, is_token: jax.Array, settings: PlaceholdersConfig) -> jax.Array:
    """The slots [T] that hold a placeholder.

    The closing [SEP] and every slot after it always do, so nothing tells the target's length.
    """
    return STRATEGIES[settings.strategy](key, is_token, settings) | ~is_token
