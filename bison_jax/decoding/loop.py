"""All of generation as one `while_loop`.

The loop works through a chunk of N examples with R rows: a row whose example is finished takes
the next one that waits. An example's T slots are uncovered a block of k at a time; in the paper's
layout the one block is all T. K is the number of slots read in a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bison_jax.decoding.strategies import Strategy
from bison_jax.text.tokenizer import SpecialTokens

_BANNED_LOGIT = -1e9  # finite, so that p · log p is 0 and not NaN


class Drafts(NamedTuple):
    """Outputs in the making."""

    slot_ids: jax.Array  # [N, T], a token or the placeholder
    order: jax.Array  # [N, T], the step that uncovered each slot
    length: jax.Array  # [N], where the first [SEP] stands, or T
    steps: jax.Array  # [N], steps taken
    start: jax.Array  # [N], the first slot of the current block


class View(NamedTuple):
    """What the encoder is shown of the rows in one step."""

    examples: jax.Array  # [R]
    is_new: jax.Array  # [R], the row has just taken its example
    start: jax.Array  # [R], the first slot of the current block
    ids: jax.Array  # [R, k], the block's slots
    visible: jax.Array  # [R, k], those that can be attended to
    read: jax.Array  # [R, K], those whose logits are wanted, counted from the block's start


# (view, cache) to (logits [R, K, V], cache). The loop only carries the cache along.
LogitsFunction = Callable[[View, Any], tuple[jax.Array, Any]]


class _Carry(NamedTuple):
    drafts: Drafts
    examples: jax.Array  # [R], each row's example; one from `count` on means that the row is idle
    cache: Any


def decode(
    logits_function: LogitsFunction,
    cache: Any,
    count: jax.Array,  # only the chunk's first `count` examples are real
    *,
    strategy: Strategy,
    special: SpecialTokens,
    chunk_size: int,
    rows: int,
    slot_count: int,
    block_size: int,
) -> Drafts:
    def step(carry: _Carry) -> _Carry:
        # An idle row repeats the last example; its result is thrown away.
        is_busy, working = carry.examples < count, jnp.minimum(carry.examples, count - 1)
        drafts = jax.tree.map(lambda x: x[working], carry.drafts)

        block = drafts.start[:, None] + jnp.arange(block_size)  # A last block may run past T.
        ids = jnp.take_along_axis(drafts.slot_ids, block, axis=1, fill_value=special.pad)
        covered = (ids == special.mask) & (block < drafts.length[:, None])
        # The slots to the right of a [SEP] are dropped.
        live = (block <= drafts.length[:, None]) & (block < slot_count)
        visible, read = _visible_and_read(strategy, covered, live)
        view = View(working, is_busy & (drafts.steps == 0), drafts.start, ids, visible, read)
        logits, cache = logits_function(view, carry.cache)
        drafts = _uncover(drafts, *_choose(strategy, special, logits, covered, read), special)

        destination = jnp.where(is_busy, carry.examples, chunk_size)
        stored = jax.tree.map(
            lambda old, new: old.at[destination].set(new, mode="drop"), carry.drafts, drafts
        )
        # Examples are handed out in order, so the first that waits follows the highest at work.
        in_output = jnp.arange(slot_count) < drafts.length[:, None]
        finished = ~(in_output & (drafts.slot_ids == special.mask)).any(axis=1)
        waiting = carry.examples.max() + jnp.cumsum(finished)
        return _Carry(stored, jnp.where(finished, waiting, carry.examples), cache)

    blank = Drafts(
        slot_ids=jnp.full((chunk_size, slot_count), special.mask, jnp.int32),
        order=jnp.zeros((chunk_size, slot_count), jnp.int32),
        length=jnp.full(chunk_size, slot_count, jnp.int32),
        steps=jnp.zeros(chunk_size, jnp.int32),
        start=jnp.zeros(chunk_size, jnp.int32),
    )
    start = _Carry(blank, jnp.arange(rows), cache)
    return jax.lax.while_loop(lambda carry: (carry.examples < count).any(), step, start).drafts


def _visible_and_read(
    strategy: Strategy, covered: jax.Array, live: jax.Array
) -> tuple[jax.Array, jax.Array]:
    slots = jnp.broadcast_to(jnp.arange(covered.shape[1]), covered.shape)
    if strategy.only_slot is None:
        return live, slots
    read = jax.vmap(strategy.only_slot)(covered)[:, None]
    if strategy.look_ahead:
        return live, read
    # The pass over a finished block must see all of it.
    return live & ((slots <= read) | ~covered), read


def _choose(
    strategy: Strategy,
    special: SpecialTokens,
    logits: jax.Array,
    covered: jax.Array,
    read: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """The block's slots to uncover [R, k], and the best token of each slot read [R, K]."""
    banned = jnp.array([special.mask, special.pad, special.cls])
    logits = logits.at[:, :, banned].set(_BANNED_LOGIT)
    # With NaN logits, argmax could name the placeholder and the loop would never end.
    tokens = logits.argmax(axis=-1).astype(jnp.int32)
    tokens = jnp.where(jnp.isin(tokens, banned), special.sep, tokens)

    slots = jnp.arange(covered.shape[1])
    if strategy.only_slot is not None:
        return covered & (slots == read), tokens
    chosen = jax.vmap(strategy.choose)(jax.nn.log_softmax(logits), covered) & covered
    # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
    leftmost = covered & (slots == covered.argmax(axis=1)[:, None])
    return jnp.where(chosen.any(axis=1, keepdims=True), chosen, leftmost), tokens


def _uncover(
    drafts: Drafts, chosen: jax.Array, tokens: jax.Array, special: SpecialTokens
) -> Drafts:
    """Writes one step into R drafts.

    Where nothing is chosen the block was finished already. That pass showed the cache the block's
    final tokens; it counts as no step, and the next block begins.
    """
    (rows, slot_count), block_size = drafts.slot_ids.shape, chosen.shape[1]
    slots = jnp.where(chosen, drafts.start[:, None] + jnp.arange(block_size), slot_count)
    places = (jnp.arange(rows)[:, None], slots)
    slot_ids = drafts.slot_ids.at[places].set(tokens, mode="drop")
    uncovered_any = chosen.any(axis=1)
    return Drafts(
        slot_ids=slot_ids,
        order=drafts.order.at[places].set(drafts.steps[:, None], mode="drop"),
        length=jnp.where(slot_ids == special.sep, jnp.arange(slot_count), slot_count).min(axis=1),
        steps=drafts.steps + uncovered_any,
        start=jnp.where(uncovered_any, drafts.start, drafts.start + block_size),
    )
