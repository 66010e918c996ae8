"""All of generation as one `while_loop`.

The loop works through a chunk of N examples with R rows: a row whose example is finished takes
the next one that waits. T is the number of slots, K that of the slots read in a step.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from bison_jax.decoding.strategies import Strategy
from bison_jax.text.tokenizer import SpecialTokens

# (examples [R], slot ids [R, T], visible [R, T], read [R, K]) to logits [R, K, V]
LogitsFunction = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]

_BANNED_LOGIT = -1e9  # finite, so that p · log p is 0 and not NaN


class Drafts(NamedTuple):
    """Outputs in the making."""

    slot_ids: jax.Array  # [N, T], a token or the placeholder
    order: jax.Array  # [N, T], the step that uncovered each slot
    length: jax.Array  # [N], where the first [SEP] stands, or T
    steps: jax.Array  # [N], steps taken


class _Carry(NamedTuple):
    drafts: Drafts
    examples: jax.Array  # [R], each row's example; one from `count` on means that the row is idle


def decode(
    logits_function: LogitsFunction,
    count: jax.Array,  # only the chunk's first `count` examples are real
    *,
    strategy: Strategy,
    special: SpecialTokens,
    chunk_size: int,
    rows: int,
    slot_count: int,
) -> Drafts:
    def step(carry: _Carry) -> _Carry:
        # An idle row repeats the last example; its result is thrown away.
        working = jnp.minimum(carry.examples, count - 1)
        drafts = jax.tree.map(lambda x: x[working], carry.drafts)
        drafts = _uncover(drafts, working, logits_function, strategy, special)
        destination = jnp.where(carry.examples < count, carry.examples, chunk_size)
        stored = jax.tree.map(
            lambda old, new: old.at[destination].set(new, mode="drop"), carry.drafts, drafts
        )
        # Examples are handed out in order, so the first that waits follows the highest at work.
        finished = ~_covered(drafts, special).any(axis=1)
        waiting = carry.examples.max() + jnp.cumsum(finished)
        return _Carry(stored, jnp.where(finished, waiting, carry.examples))

    blank = Drafts(
        slot_ids=jnp.full((chunk_size, slot_count), special.mask, jnp.int32),
        order=jnp.zeros((chunk_size, slot_count), jnp.int32),
        length=jnp.full(chunk_size, slot_count, jnp.int32),
        steps=jnp.zeros(chunk_size, jnp.int32),
    )
    start = _Carry(blank, jnp.arange(rows))
    return jax.lax.while_loop(lambda carry: (carry.examples < count).any(), step, start).drafts


def _uncover(
    drafts: Drafts,
    examples: jax.Array,
    logits_function: LogitsFunction,
    strategy: Strategy,
    special: SpecialTokens,
) -> Drafts:
    """One step for R drafts."""
    slots = jnp.broadcast_to(jnp.arange(drafts.slot_ids.shape[1]), drafts.slot_ids.shape)
    covered = _covered(drafts, special)
    read = slots if strategy.only_slot is None else jax.vmap(strategy.only_slot)(covered)[:, None]
    # The slots to the right of a [SEP] are dropped.
    visible = slots <= (drafts.length[:, None] if strategy.look_ahead else read)

    logits = logits_function(examples, drafts.slot_ids, visible, read)
    banned = jnp.array([special.mask, special.pad, special.cls])
    logits = logits.at[:, :, banned].set(_BANNED_LOGIT)
    # With NaN logits, argmax could name the placeholder and the loop would never end.
    tokens = logits.argmax(axis=-1).astype(jnp.int32)
    tokens = jnp.where(jnp.isin(tokens, banned), special.sep, tokens)

    if strategy.only_slot is None:
        chosen = jax.vmap(strategy.choose)(jax.nn.log_softmax(logits), covered) & covered
        # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
        chosen |= ~chosen.any(axis=1, keepdims=True) & (slots == covered.argmax(axis=1)[:, None])
    else:
        chosen = slots == read

    slot_ids = jnp.where(chosen, tokens, drafts.slot_ids)
    return Drafts(
        slot_ids=slot_ids,
        order=jnp.where(chosen, drafts.steps[:, None], drafts.order),
        length=jnp.where(slot_ids == special.sep, slots, slots.shape[1]).min(axis=1),
        steps=drafts.steps + 1,
    )


def _covered(drafts: Drafts, special: SpecialTokens) -> jax.Array:
    """The live placeholders, [R, T]."""
    live = jnp.arange(drafts.slot_ids.shape[1]) < drafts.length[:, None]
    return live & (drafts.slot_ids == special.mask)
