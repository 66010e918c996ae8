"""The paper's generation (its section 3.2): start from placeholders, and uncover them in steps."""

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding import rules
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.searches.base import Search
from bison_jax.method.sequence import Query
from bison_jax.runtime.shapes import Bool, Float, Int

STEPS_A_SLOT = 4  # After so many a strategy can cover nothing again, so that every output ends.


class Uncover(Search[Draft]):
    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Draft:
        slot_ids, length = template or (self.options.slot_ids, self.options.length)
        return Draft(
            slot_ids=slot_ids,
            order=jnp.full(len(slot_ids), -1, jnp.int32),
            log_probs=jnp.zeros(len(slot_ids), jnp.float32),
            length=jnp.int32(length),
            steps=jnp.int32(0),
        )

    def query(self, draft: Draft) -> Query:
        strategy, slots = self.options.strategy, jnp.arange(len(draft.slot_ids))
        # The slots right of a [SEP] are dropped. Those after a template stay, as in training.
        visible = slots <= self._end(draft.slot_ids)
        read = self._covered(draft, slots).argmax() // self.block_size * self.block_size
        read += jnp.arange(self.block_size)  # the first block that has a placeholder
        if strategy.only_slot:
            read = read[strategy.only_slot(self._covered(draft, read))][None]
        if not strategy.look_ahead:
            visible &= (slots <= read) | (draft.slot_ids != self.options.special.mask)
        return Query(draft.slot_ids, visible, read)

    def step(self, draft: Draft, logits: Float[Array, "K C"], tokens: Array, key: Array) -> Draft:
        options, read = self.options, self.query(draft).read
        writable = rules.writable(logits, tokens, options)
        allowed = rules.allowed(writable, tokens, read, draft, options)
        # A block's steps count from the last one that wrote in a block before it.
        is_earlier = jnp.arange(len(draft.order)) < read[0]
        step = draft.steps - 1 - jnp.where(is_earlier, draft.order, -1).max()
        is_chosen = self._choose(allowed, self._covered(draft, read), step)
        slots = jnp.where(is_chosen, read, len(draft.slot_ids))
        draft = self.write(draft, slots, *self.pick(draft, logits, tokens, slots=slots, key=key))
        return self._covered_again(draft, read, step)

    def pick(
        self, draft: Draft, logits: Float[Array, "K C"], tokens: Array, *, slots: Array, key: Array
    ) -> tuple[Int[Array, "K"], Float[Array, "K"]]:
        """The tokens for these slots, and their log-probabilities."""
        options, is_live = self.options, jnp.arange(len(draft.slot_ids)) < draft.length
        logits = rules.writable(logits, tokens, options)
        allowed = rules.allowed(logits, tokens, slots, draft, options)
        live = jnp.where(is_live, draft.slot_ids, options.special.mask)
        picked = rules.pick(allowed, tokens, slots=slots, draft=live, key=key, options=options)
        return picked, jax.vmap(rules.log_prob, (0, None, 0))(logits, tokens, picked)

    def write(self, draft: Draft, slots: Array, tokens: Array, log_probs: Array) -> Draft:
        """The draft after a step that uncovers these slots. One past T is passed over."""
        slot_ids = draft.slot_ids.at[slots].set(tokens, mode="drop")
        return Draft(
            slot_ids=slot_ids,
            order=draft.order.at[slots].set(draft.steps, mode="drop"),
            log_probs=draft.log_probs.at[slots].set(log_probs, mode="drop"),
            length=jnp.minimum(draft.length, self._end(slot_ids)),
            steps=draft.steps + 1,
        )

    def done(self, draft: Draft) -> Array:
        return ~self._covered(draft, jnp.arange(len(draft.slot_ids))).any()

    def output(self, draft: Draft) -> Draft:
        return draft

    def _choose(self, logits: Float[Array, "K C"], covered: Array, step: Array) -> Bool[Array, "K"]:
        chosen = self.options.strategy.chosen(jax.nn.log_softmax(logits), covered, step) & covered
        # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
        leftmost = covered & (jnp.arange(len(covered)) == covered.argmax())
        return jnp.where(chosen.any(), chosen, leftmost)

    def _covered_again(self, draft: Draft, block: Int[Array, "K"], step: Array) -> Draft:
        """With the tokens that the strategy takes back. Without a [SEP], later slots return."""
        options, mask = self.options, self.options.special.mask
        if (cover := options.strategy.cover) is None:
            return draft
        is_written = (draft.slot_ids[block] != mask) & ~draft.fixed(mask)[block]
        is_written &= block <= jnp.minimum(draft.length, options.length - 1)
        is_taken = cover(draft.log_probs[block], is_written, step) & is_written
        is_taken &= step < STEPS_A_SLOT * len(block)
        slots = jnp.where(is_taken, block, len(draft.slot_ids))
        slot_ids = draft.slot_ids.at[slots].set(mask, mode="drop")
        limit = draft.length if options.has_templates else options.length
        return draft._replace(slot_ids=slot_ids, length=jnp.minimum(limit, self._end(slot_ids)))

    def _covered(self, draft: Draft, slots: Int[Array, "K"]) -> Bool[Array, "K"]:
        """Which hold a placeholder, and have not been dropped. A last block may run past T."""
        return (draft.slot_ids[slots] == self.options.special.mask) & (slots < draft.length)

    def _end(self, slot_ids: Int[Array, "T"]) -> Array:
        """The first slot that holds [SEP], or T."""
        return jnp.append(slot_ids == self.options.special.sep, True).argmax()
