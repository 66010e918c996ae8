"""Training hides some of the target's tokens behind placeholders (section 3.1 of the paper).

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

_TRIAL_SLOT_COUNT = 7  # for tracing a user's strategy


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


class Draw(NamedTuple):
    """A draw says which of one example's slots hold a placeholder, and which are scored."""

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
    """Draws one example's placeholders: by the strategy, or for a share of examples as a suffix."""
    slot_count = len(is_token)
    hidden = draw_hidden(key, is_token, settings)
    carries_loss = jnp.arange(slot_count) < length
    if teaches_every_token(settings, layout.slots_per_block(slot_count)):
        return Draw(jnp.ones_like(hidden), carries_loss)

    if settings.suffix:
        choice_key, start_key = jax.random.split(jax.random.fold_in(key, 2))
        hides_suffix = jax.random.bernoulli(choice_key, float(settings.suffix))
        suffix = _draw_suffix(start_key, slot_count, length, layout) | ~is_token
        hidden = jnp.where(hides_suffix, suffix, hidden)
        # Where placeholders are scattered, a run of them mostly means that the target is over.
        # Learning [SEP] from that makes generation, which always sees such a run, stop early.
        carries_loss &= hides_suffix | is_token

    if settings.loss_on == "hidden":
        carries_loss &= hidden
    return Draw(hidden, carries_loss)


def draw_hidden(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Bool[Array, "T"]:
    """Returns the slots that hold a placeholder, by the strategy of the settings.

    The closing [SEP] and every slot after it always do, so nothing tells the target's length.
    """
    strategy = _find_strategy(settings.strategy)
    return strategy(key, is_token, settings) | ~is_token


def _draw_suffix(
    key: Array, slot_count: int, length: Array, layout: FullLayout
) -> Bool[Array, "T"]:
    """Hides each block from a random slot on, which is how left-to-right generation meets it."""
    block_size = layout.slots_per_block(slot_count)
    blocks, offsets_in_block = jnp.divmod(jnp.arange(slot_count), block_size)
    fractions = jax.random.uniform(key, (slot_count,))[blocks]  # A block's slots share one.
    starts = jnp.floor(fractions * layout.suffix_start_count(slot_count, length))
    return offsets_in_block >= starts


def check(settings: PlaceholdersConfig) -> None:
    """Traces the strategy once, so that a faulty one is reported before any long work."""
    strategy = _find_strategy(settings.strategy)
    is_token = jax.ShapeDtypeStruct((_TRIAL_SLOT_COUNT,), jnp.bool_)
    name = f"placeholders.strategy {settings.strategy}"
    contract = "It must map a key, is_token [T] and the settings to T booleans, with jax.numpy."
    try:
        hidden = jax.eval_shape(lambda x: strategy(jax.random.key(0), x, settings), is_token)
    except Exception as error:
        raise UserError(f"{name} failed: {first_line(error)}. {contract}") from error
    if getattr(hidden, "shape", None) != is_token.shape or hidden.dtype != is_token.dtype:
        raise UserError(f"{name} returned {hidden} for T = {_TRIAL_SLOT_COUNT}. {contract}")


def _find_strategy(name: str) -> Callable[[Array, Array, PlaceholdersConfig], Array]:
    if name in STRATEGIES:
        return STRATEGIES[name]
    return import_function(name, "placeholders.strategy")
