"""Draft and verify (Sun et al., 2021) speeds up a model that uncovers token by token.

A step guesses the next d tokens, and asks the model for the token after each prefix of them. The
model's choices hold up to the first that differs from its guess, so they are those of `Uncover`:

    guesses     the  cat  sat  down
    the model   the  cat  lay  down
    written     the  cat  lay

It is not in the paper.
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
from bison_jax.decoding.guessing import GuessContext, SpareTokens
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.passes import Prediction, Query


class DraftState(NamedTuple):
    canvas: Canvas  # without the guesses
    source: Padded[Array]
    slot: Array  # the first that is covered
    guesses: Int[Array, "K"]  # from that slot on; the last is not shown to the model
    contexts: GuessContext  # of each guess


class DraftAndVerify(Search[DraftState], struct.PyTreeNode):
    uncover: Uncover
    guide: Int[Array, "size 3"]
    drafts: int = struct.field(pytree_node=False)

    @classmethod
    def for_call(cls, uncover: Uncover, controls: Controls, guide: Array | None) -> Self | None:
        if guide is None or not controls.drafts:
            return None
        return cls(uncover, guide, controls.drafts)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> DraftState:
        canvas = self.uncover.init(source, template)
        return self._draft(canvas, source, jnp.int32(0), guessing.start(source), spare=None)

    def query(self, state: DraftState) -> Query:
        read = state.slot + jnp.arange(len(state.guesses))
        slot_ids = state.canvas.slot_ids.at[read].set(state.guesses, mode="drop")
        # No slot that is read follows the last, so that one stays covered.
        slot_ids = slot_ids.at[read[-1]].set(self.uncover.rules.special.mask, mode="clip")
        return Query(slot_ids, visible=jnp.ones_like(slot_ids, bool), read=read)

    def step(self, state: DraftState, prediction: Prediction, key: Array) -> DraftState:
        canvas = state.canvas
        slots = self.query(state).read

        # 1. Pick each slot's token, as if the guesses before it were right.
        codes, log_probs = self.uncover.pick(canvas, prediction, slots=slots, key=key)

        # 2. Accept them up to the first that differs from its guess, or that ends the output.
        goes_on = (codes == state.guesses) & (codes != self.uncover.rules.special.sep)
        goes_on &= slots + 1 < canvas.length
        last_accepted = goes_on.at[-1].set(False).argmin()
        last_slot = slots[last_accepted]
        accepted_slots = jnp.where(slots <= last_slot, slots, len(canvas.slot_ids))

        # 3. Write them. Each still follows from those before it, so `order` is as without drafts.
        order = canvas.order.at[accepted_slots].set(accepted_slots, mode="drop")
        canvas = self.uncover.write(canvas, accepted_slots, codes, log_probs)._replace(order=order)

        # 4. Guess on from there.
        context = jax.tree.map(lambda x: x[last_accepted], state.contexts)
        context = guessing.after(context, codes[last_accepted], state.source)
        spare = SpareTokens(state.contexts, codes, is_spare=slots > last_slot)
        return self._draft(canvas, state.source, last_slot + 1, context, spare)

    def done(self, state: DraftState) -> Array:
        return self.uncover.done(state.canvas)

    def output(self, state: DraftState) -> Canvas:
        return state.canvas

    def _draft(
        self,
        canvas: Canvas,
        source: Padded[Array],
        slot: Array,
        context: GuessContext,
        spare: SpareTokens | None,
    ) -> DraftState:
        """Returns a state with new guesses from `slot` on, whose context is given."""

        def guess_next(
            context: GuessContext, _: None
        ) -> tuple[GuessContext, tuple[Array, GuessContext]]:
            token = guessing.guess(context, source, self.guide)
            if spare is not None:
                token = spare.instead_of(token, context)
            return guessing.after(context, token, source), (token, context)

        _, (guesses, contexts) = jax.lax.scan(guess_next, context, length=self.drafts + 1)
        return DraftState(canvas, source, slot, guesses, contexts)
