"""Draft and verify (Sun et al., 2021), for a model that writes token by token. Not in the paper.

A step guesses the next d tokens, and asks the model for the token after each prefix of them. The
model's choices hold up to the first that differs from its guess, so they are those of `Uncover`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding import guessing
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.guessing import Context, Spare
from bison_jax.decoding.options import Options
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.sequence import Query
from bison_jax.runtime.shapes import Float, Int


class Guessed(NamedTuple):
    draft: Draft  # without the guesses
    source: Padded[Array]
    slot: Array  # the first that is covered
    guesses: Int[Array, "d+1"]  # from there on; the last is not shown to the model
    contexts: Context  # of each guess


class DraftAndVerify(Search[Guessed]):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.drafts > 0

    @property
    def _plain(self) -> Uncover:
        return Uncover(self.options, self.block_size)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Guessed:
        draft = self._plain.init(source, template)
        return self._guessed(draft, source, jnp.int32(0), guessing.start(source), None)

    def query(self, state: Guessed) -> Query:
        read = state.slot + jnp.arange(len(state.guesses))
        slot_ids = state.draft.slot_ids.at[read].set(state.guesses, mode="drop")
        # No slot that is read follows the last, so that one stays covered.
        slot_ids = slot_ids.at[read[-1]].set(self.options.special.mask, mode="clip")
        return Query(slot_ids, visible=jnp.ones_like(slot_ids, bool), read=read)

    def step(
        self, state: Guessed, logits: Float[Array, "d+1 C"], tokens: Array, key: Array
    ) -> Guessed:
        draft, slots = state.draft, self.query(state).read
        picked, log_probs = self._plain.pick(draft, logits, tokens, slots=slots, key=key)
        goes_on = (picked == state.guesses) & (picked != self.options.special.sep)
        goes_on &= slots + 1 < draft.length
        last = goes_on.at[-1].set(False).argmin()  # of the tokens that are kept
        kept = jnp.where(slots <= slots[last], slots, len(draft.slot_ids))
        written = self._plain.write(draft, kept, picked, log_probs)
        # Each token still follows from those before it, so `order` is as without drafts.
        written = written._replace(order=draft.order.at[kept].set(kept, mode="drop"))
        before_last = jax.tree.map(lambda x: x[last], state.contexts)
        context = guessing.after(before_last, picked[last], state.source)
        spare = Spare(state.contexts, picked, is_spare=slots > slots[last])
        return self._guessed(written, state.source, slots[last] + 1, context, spare)

    def done(self, state: Guessed) -> Array:
        return self._plain.done(state.draft)

    def output(self, state: Guessed) -> Draft:
        return state.draft

    def _guessed(
        self, draft: Draft, source: Padded, slot: Array, context: Context, spare: Spare | None
    ) -> Guessed:
        def guess_one(context: Context, _: None) -> tuple[Context, tuple[Array, Context]]:
            token = guessing.guess(context, source, jnp.asarray(self.options.guide))
            token = spare.instead_of(token, context) if spare else token
            return guessing.after(context, token, source), (token, context)

        _, (guesses, contexts) = jax.lax.scan(guess_one, context, length=self.options.drafts + 1)
        return Guessed(draft, source, slot, guesses, contexts)
