"""All of generation as one `while_loop`.

The loop works through a chunk of N examples with R rows: a row whose example is finished takes
the next one that waits. An example's T slots are uncovered a block of k at a time; in the paper's
layout the one block is all T. K is the number of slots read in a step.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from bison_jax.decoding import tokens
from bison_jax.decoding.strategies import Strategy
from bison_jax.decoding.tokens import Knobs, Rules


class Drafts(NamedTuple):
    """Outputs in the making."""

    slot_ids: jax.Array  # [N, T], a token or the placeholder
    order: jax.Array  # [N, T], the step that uncovered each slot; -1 for a template's
    log_probs: jax.Array  # [N, T], the model's for each token, in that step
    length: jax.Array  # [N], where the first [SEP] stands, or the template ends, or T
    steps: jax.Array  # [N], steps taken
    start: jax.Array  # [N], the first slot of the current block


class View(NamedTuple):
    """What the encoder is shown of the rows in one step."""

    examples: jax.Array  # [R]
    is_new: jax.Array  # [R], the row has just taken its example
    start: jax.Array  # [R], the first slot of the current block
    previous: jax.Array  # [R], the token before that slot; at first the source's [SEP]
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
    seeds: jax.Array,  # [N, 2], the words of each example's random key
    knobs: Knobs,
    *,
    strategy: Strategy,
    rules: Rules,
    rows: int,
    block_size: int,
    is_causal: bool = False,  # the cache takes a token in as the next one is asked for
) -> Drafts:
    special, chunk_size, slot_count = rules.special, len(seeds), len(knobs.slot_ids)

    def step(carry: _Carry) -> _Carry:
        # An idle row repeats the last example; its result is thrown away.
        is_busy, working = carry.examples < count, jnp.minimum(carry.examples, count - 1)
        drafts = jax.tree.map(lambda x: x[working], carry.drafts)

        block = drafts.start[:, None] + jnp.arange(block_size)  # A last block may run past T.
        ids = jnp.take_along_axis(drafts.slot_ids, block, axis=1, fill_value=special.pad)
        covered = (ids == special.mask) & (block < drafts.length[:, None])
        # The slots right of a [SEP] are dropped. Those after a template stay, as in training.
        live = (block <= _first(special.sep, drafts.slot_ids)[:, None]) & (block < slot_count)
        visible, read = _visible_and_read(strategy, covered, live, ids != special.mask)
        is_new = is_busy & (drafts.steps == 0) & (drafts.start == 0)
        last = drafts.slot_ids[jnp.arange(rows), drafts.start - 1]
        previous = jnp.where(drafts.start > 0, last, special.sep)
        view = View(working, is_new, drafts.start, previous, ids, visible, read)
        logits, cache = logits_function(view, carry.cache)
        uncover = functools.partial(_uncover, strategy, rules, knobs)
        drafts = jax.vmap(uncover)(drafts, logits, covered, read, seeds[working])
        if is_causal:
            drafts = drafts._replace(start=view.start + 1)

        destination = jnp.where(is_busy, carry.examples, chunk_size)
        stored = jax.tree.map(
            lambda old, new: old.at[destination].set(new, mode="drop"), carry.drafts, drafts
        )
        # Examples are handed out in order, so the first that waits follows the highest at work.
        finished = _first(special.mask, drafts.slot_ids) >= drafts.length
        waiting = carry.examples.max() + jnp.cumsum(finished)
        return _Carry(stored, jnp.where(finished, waiting, carry.examples), cache)

    blank = Drafts(
        slot_ids=jnp.tile(knobs.slot_ids, (chunk_size, 1)),
        order=jnp.full((chunk_size, slot_count), -1, jnp.int32),
        log_probs=jnp.zeros((chunk_size, slot_count), jnp.float32),
        length=jnp.full(chunk_size, knobs.length, jnp.int32),
        steps=jnp.zeros(chunk_size, jnp.int32),
        start=jnp.zeros(chunk_size, jnp.int32),
    )
    start = _Carry(blank, jnp.arange(rows), cache)
    return jax.lax.while_loop(lambda carry: (carry.examples < count).any(), step, start).drafts


def _visible_and_read(
    strategy: Strategy, covered: jax.Array, live: jax.Array, is_token: jax.Array
) -> tuple[jax.Array, jax.Array]:
    slots = jnp.broadcast_to(jnp.arange(covered.shape[1]), covered.shape)
    if strategy.only_slot is None:
        return live, slots
    read = jax.vmap(strategy.only_slot)(covered)[:, None]
    if strategy.look_ahead:
        return live, read
    # The pass over a finished block must see all of it.
    return live & ((slots <= read) | is_token), read


def _uncover(
    strategy: Strategy,
    rules: Rules,
    knobs: Knobs,
    draft: Drafts,  # of one example
    logits: jax.Array,  # [K, V]
    covered: jax.Array,  # [k]
    read: jax.Array,  # [K]
    seed: jax.Array,
) -> Drafts:
    """One step of one example.

    Where nothing is covered the block was finished already. That pass showed the cache the block's
    final tokens; it counts as no step, and the next block begins.
    """
    special, slot_count = rules.special, len(draft.slot_ids)
    logits = tokens.writable(logits, rules)
    allowed = tokens.allowed(logits, draft.start + read, rules, knobs)
    chosen = covered[read] if strategy.only_slot else _choose(strategy, allowed, covered)
    slots = jnp.where(chosen, draft.start + read, slot_count)
    so_far = jnp.where(jnp.arange(slot_count) < draft.length, draft.slot_ids, special.mask)
    key = jax.random.wrap_key_data(seed, impl="threefry2x32")
    picked = tokens.pick(allowed, slots, so_far, key, rules, knobs)
    log_probs = logits[jnp.arange(len(read)), picked] - jax.nn.logsumexp(logits, axis=1)
    slot_ids = draft.slot_ids.at[slots].set(picked, mode="drop")
    return Drafts(
        slot_ids=slot_ids,
        order=draft.order.at[slots].set(draft.steps, mode="drop"),
        log_probs=draft.log_probs.at[slots].set(log_probs, mode="drop"),
        length=jnp.minimum(draft.length, _first(special.sep, slot_ids)),
        steps=draft.steps + chosen.any(),
        start=jnp.where(chosen.any(), draft.start, draft.start + len(covered)),
    )


def _choose(strategy: Strategy, logits: jax.Array, covered: jax.Array) -> jax.Array:
    chosen = strategy.choose(jax.nn.log_softmax(logits), covered) & covered
    # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
    leftmost = covered & (jnp.arange(len(covered)) == covered.argmax())
    return jnp.where(chosen.any(), chosen, leftmost)


def _first(token: int, slot_ids: jax.Array) -> jax.Array:
    """The first slot that holds `token`, or T."""
    slot_count = slot_ids.shape[-1]
    return jnp.where(slot_ids == token, jnp.arange(slot_count), slot_count).min(axis=-1)
