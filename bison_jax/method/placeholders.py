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
    visible: Bool[Array, "T"] | None = None  # None stands for all


def draw(
    key: Array,
    *,
    is_token: Bool[Array, "T"],
    length: Array,  # of the target, with its [SEP]
    settings: PlaceholdersConfig,
    layout: FullLayout,
) -> Draw:
    """Draws one example's placeholders: by the strategy, or for a share of examples as a suffix."""
    if layout.hides_the_end_like_tokens:
        return _draw_with_the_end(key, is_token, length, settings, layout)
    slot_count = len(is_token)
    hidden = draw_hidden(key, is_token, settings)
    carries_loss = jnp.arange(slot_count) < length
    if teaches_every_token(settings, layout.slots_per_block(slot_count)):
        return Draw(jnp.ones_like(hidden), carries_loss)

    if settings.suffix:
        hides_suffix, suffix = _draw_suffix(key, slot_count, length, settings, layout)
        hidden = jnp.where(hides_suffix, suffix | ~is_token, hidden)
        # Where placeholders are scattered, a run of them mostly means that the target is over.
        # Learning [SEP] from that makes generation, which always sees such a run, stop early.
        carries_loss &= hides_suffix | is_token

    if settings.loss_on == "hidden":
        carries_loss &= hidden
    return Draw(hidden, carries_loss)


def _draw_with_the_end(
    key: Array, is_token: Array, length: Array, settings: PlaceholdersConfig, layout: FullLayout
) -> Draw:
    """Hides slots without regard to the target's length, so a run of placeholders tells nothing.

    The slots past the target hold [SEP]. The first that is shown drops the later ones, as it does
    in generation.
    """
    slot_count = len(is_token)
    scattered = _find_strategy(settings.strategy)(key, jnp.ones_like(is_token), settings)
    hides_suffix, suffix = _draw_suffix(key, slot_count, length, settings, layout)
    hidden = jnp.where(hides_suffix, suffix, scattered)
    is_end = ~hidden & ~is_token
    visible = is_end.cumsum() - is_end == 0
    carries_loss = visible & (length > 0)  # A row of no length only fills the batch.
    if settings.loss_on == "hidden":
        follows_a_token = jnp.append(True, ~hidden[:-1])
        precedes_a_token = jnp.append(~hidden[1:] & is_token[1:], False)
        assert settings.far_share is not None
        lots = jax.random.uniform(jax.random.fold_in(key, 3), hidden.shape)
        is_drawn = lots < settings.far_share
        carries_loss &= hidden & (follows_a_token | precedes_a_token | is_drawn)
    return Draw(hidden, carries_loss, visible)


def draw_hidden(key: Array, is_token: Array, settings: PlaceholdersConfig) -> Bool[Array, "T"]:
    """Returns the slots that hold a placeholder, by the strategy of the settings.

    The closing [SEP] and every slot after it always do, so nothing tells the target's length.
    """
    strategy = _find_strategy(settings.strategy)
    return strategy(key, is_token, settings) | ~is_token


def _draw_suffix(
    key: Array, slot_count: int, length: Array, settings: PlaceholdersConfig, layout: FullLayout
) -> tuple[Array, Bool[Array, "T"]]:
    """Returns whether an example hides a suffix, and the slots of that suffix.

    It hides each block from a random slot on, which is how left-to-right generation meets it.
    """
    choice_key, start_key = jax.random.split(jax.random.fold_in(key, 2))
    hides_suffix = jax.random.bernoulli(choice_key, float(settings.suffix))
    block_size = layout.slots_per_block(slot_count)
    blocks, offsets_in_block = jnp.divmod(jnp.arange(slot_count), block_size)
    fractions = jax.random.uniform(start_key, (slot_count,))[blocks]  # A block's slots share one.
    starts = jnp.floor(fractions * layout.suffix_start_count(slot_count, length))
    return hides_suffix, offsets_in_block >= starts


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
