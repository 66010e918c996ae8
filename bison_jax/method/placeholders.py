"""Which target tokens training hides behind placeholders (section 3.1 of the paper).

A strategy takes a key, `is_token` [T] (true on one target's tokens, not on its closing [SEP])
and the settings, and returns the slots to hide.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool

from bison_jax.config import PlaceholdersConfig
from bison_jax.errors import UserError, first_line
from bison_jax.method.layouts.full import FullLayout
from bison_jax.runtime.imports import import_function


def gaussian(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Array:
    """Hides round(|y| · P) tokens, chosen uniformly, with P ~ N(mean, std²) clipped to [0, 1]."""
    share_key, order_key = jax.random.split(key)
    share = jnp.clip(settings.mean + settings.std * jax.random.normal(share_key), 0, 1)
    priority = jnp.where(is_token, jax.random.uniform(order_key, is_token.shape), jnp.inf)
    rank = priority.argsort().argsort()
    return rank < jnp.round(is_token.sum() * share)


def bernoulli(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Array:
    """Hides each token with probability `mean`."""
    return jax.random.bernoulli(key, float(settings.mean), is_token.shape)


def hide_all(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Array:
    return is_token


STRATEGIES = {"gaussian": gaussian, "bernoulli": bernoulli, "all": hide_all, "auto": gaussian}


def teaches_every_token(settings: PlaceholdersConfig, block_size: int) -> bool:
    """In blocks of one, `auto` hides all: each token then trains just as it is generated."""
    return settings.strategy == "auto" and block_size == 1


def draw_hidden(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Array:
    """The slots [T] that hold a placeholder.

    The closing [SEP] and every slot after it always do, so nothing tells the target's length.
    """
    return _strategy(settings.strategy)(key, is_token, settings) | ~is_token


def check(settings: PlaceholdersConfig) -> None:
    """Traces the strategy once, so that a faulty one is reported before any long work."""
    strategy, is_token = _strategy(settings.strategy), jax.ShapeDtypeStruct((7,), jnp.bool_)
    name = f"placeholders.strategy {settings.strategy}"
    contract = "It must map a key, is_token [T] and the settings to T booleans, with jax.numpy."
    try:
        hidden = jax.eval_shape(lambda x: strategy(jax.random.key(0), x, settings), is_token)
    except Exception as error:
        raise UserError(f"{name} failed: {first_line(error)}. {contract}") from error
    if getattr(hidden, "shape", None) != is_token.shape or hidden.dtype != is_token.dtype:
        raise UserError(f"{name} returned {hidden} for T = 7. {contract}")


def _strategy(name: str) -> Callable[[Array, Array, PlaceholdersConfig], Array]:
    return STRATEGIES.get(name) or import_function(name, "placeholders.strategy")


class Draw(NamedTuple):
    hidden: Bool[Array, "T"]
    carries_loss: Bool[Array, "T"]


def draw(
    key: Array,
    *,
    is_token: Bool[Array, "T"],
    length: Array,  # of the target, with its [SEP]
    settings: PlaceholdersConfig,
    layout: FullLayout,
) -> Draw:
    """One example's placeholders and loss: by the strategy, or for a share of them a suffix."""
    hidden, taught = draw_hidden(key, is_token, settings), jnp.arange(len(is_token)) < length
    if teaches_every_token(settings, layout.slots_per_block(len(is_token))):
        return Draw(jnp.ones_like(hidden), taught)
    if settings.suffix:
        choice_key, cut_key = jax.random.split(jax.random.fold_in(key, 2))
        is_suffix = jax.random.bernoulli(choice_key, float(settings.suffix))
        suffix = _suffix(cut_key, len(is_token), length, layout) | ~is_token
        hidden = jnp.where(is_suffix, suffix, hidden)
        # Where placeholders are scattered, a run of them mostly means that the target is over.
        # Learning [SEP] from that makes generation, which always sees such a run, stop early.
        taught &= is_suffix | is_token
    return Draw(hidden, taught & hidden if settings.loss_on == "hidden" else taught)


def _suffix(key: Array, slot_count: int, length: Array, layout: FullLayout) -> Bool[Array, "T"]:
    """Each block from a random slot on, as left-to-right generation meets it."""
    block, place = jnp.divmod(jnp.arange(slot_count), layout.slots_per_block(slot_count))
    cuts = jax.random.uniform(key, (slot_count,))[block] * layout.suffix_starts(slot_count, length)
    return place >= jnp.floor(cuts)
