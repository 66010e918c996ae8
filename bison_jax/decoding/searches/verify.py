"""Draft and verify (Sun et al., 2021), for a model that writes token by token. Not in the paper.

A step guesses the next d tokens, and asks the model for the token after each prefix of them. The
model's choices hold up to the first that differs from its guess, so they are those of `Uncover`.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import Padded
from bison_jax.decoding import guessing
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.guessing import Context, Spare
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.passes import Prediction, Query


class Guessed(NamedTuple):
    canvas: Canvas  # without the guesses
    source: Padded[Array]
    slot: Array  # the first that is covered
    guesses: Int[Array, "K"]  # from there on; the last is not shown to the model
    contexts: Context  # of each guess


class DraftAndVerify(Search[Guessed], struct.PyTreeNode):
    plain: Uncover
    guide: Int[Array, "size 3"]
    drafts: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, plain: Uncover, controls: Controls, guide: Array | None) -> Self | None:
        if guide is None or not controls.drafts:
            return None
        return cls(plain, guide, controls.drafts)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Guessed:
        canvas = self.plain.init(source, template)
        return self._guessed(canvas, source, jnp.int32(0), guessing.start(source), None)

    def query(self, state: Guessed) -> Query:
        read = state.slot + jnp.arange(len(state.guesses))
        slot_ids = state.canvas.slot_ids.at[read].set(state.guesses, mode="drop")
        # No slot that is read follows the last, so that one stays covered.
        slot_ids = slot_ids.at[read[-1]].set(self.plain.rules.special.mask, mode="clip")
        return Query(slot_ids, visible=jnp.ones_like(slot_ids, bool), read=read)

    def step(self, state: Guessed, prediction: Prediction, key: Array) -> Guessed:
        canvas, slots = state.canvas, self.query(state).read
        picked, log_probs = self.plain.pick(canvas, prediction, slots=slots, key=key)
        goes_on = (picked == state.guesses) & (picked != self.plain.rules.special.sep)
        goes_on &= slots + 1 < canvas.length
        last = goes_on.at[-1].set(False).argmin()  # of the tokens that are kept
        kept = jnp.where(slots <= slots[last], slots, len(canvas.slot_ids))
        written = self.plain.write(canvas, kept, picked, log_probs)
        # Each token still follows from those before it, so `order` is as without drafts.
        written = written._replace(order=canvas.order.at[kept].set(kept, mode="drop"))
        before_last = jax.tree.map(lambda x: x[last], state.contexts)
        context = guessing.after(before_last, picked[last], state.source)
        spare = Spare(state.contexts, picked, is_spare=slots > slots[last])
        return self._guessed(written, state.source, slots[last] + 1, context, spare)

    def done(self, state: Guessed) -> Array:
        return self.plain.done(state.canvas)

    def output(self, state: Guessed) -> Canvas:
        return state.canvas

    def _guessed(
        self, canvas: Canvas, source: Padded, slot: Array, context: Context, spare: Spare | None
    ) -> Guessed:
        def guess_one(context: Context, _: None) -> tuple[Context, tuple[Array, Context]]:
            token = guessing.guess(context, source, self.guide)
            token = spare.instead_of(token, context) if spare else token
            return guessing.after(context, token, source), (token, context)

        _, (guesses, contexts) = jax.lax.scan(guess_one, context, length=self.drafts + 1)
        return Guessed(canvas, source, slot, guesses, contexts)
