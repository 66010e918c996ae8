"""The paper's generation (its section 3.2): start from placeholders, and uncover them in steps."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.rules import Rules, log_prob
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.strategies import Strategy
from bison_jax.method.passes import Prediction, Query, by_token

STEPS_A_SLOT = 4  # After so many a strategy can cover nothing again, so that every output ends.


class Uncover(Search[Canvas], struct.PyTreeNode):
    rules: Rules
    length: int  # the slots that an output may fill
    strategy: Strategy = struct.field(pytree_node=False)
    slot_count: int = struct.field(pytree_node=False)
    # One block is finished before the next. In the paper it has all the slots.
    block_size: int = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Canvas:
        slot_ids = jnp.full(self.slot_count, self.rules.special.mask, jnp.int32)
        if template:
            is_given = jnp.arange(self.slot_count) < template.lengths
            slot_ids = jnp.where(is_given, template.ids, slot_ids)
        return Canvas(
            slot_ids=slot_ids,
            order=jnp.full(len(slot_ids), -1, jnp.int32),
            log_probs=jnp.zeros(len(slot_ids), jnp.float32),
            length=jnp.int32(template.lengths if template else self.length),
            steps=jnp.int32(0),
        )

    def query(self, canvas: Canvas) -> Query:
        strategy, slots = self.strategy, jnp.arange(self.slot_count)
        # The slots right of a [SEP] are dropped. Those after a template stay, as in training.
        visible = slots <= self._end(canvas.slot_ids)
        read = self._covered(canvas, slots).argmax() // self.block_size * self.block_size
        read += jnp.arange(self.block_size)  # the first block that has a placeholder
        if strategy.only_slot:
            read = read[strategy.only_slot(self._covered(canvas, read))][None]
        if not strategy.look_ahead:
            visible &= (slots <= read) | (canvas.slot_ids != self.rules.special.mask)
        return Query(canvas.slot_ids, visible, read)

    def step(self, canvas: Canvas, prediction: Prediction, key: Array) -> Canvas:
        logits, tokens, read = prediction.logits, prediction.tokens, self.query(canvas).read
        if self.strategy.needs_all_tokens:
            logits, tokens = by_token(logits, tokens, self.vocab_size), jnp.arange(self.vocab_size)
        allowed = self.rules.allowed(self.rules.writable(logits, tokens), tokens, read, canvas)
        # A block's steps count from the last one that wrote in a block before it.
        is_earlier = jnp.arange(len(canvas.order)) < read[0]
        step = canvas.steps - 1 - jnp.where(is_earlier, canvas.order, -1).max()
        is_chosen = self._choose(allowed, self._covered(canvas, read), step)
        slots = jnp.where(is_chosen, read, self.slot_count)
        prediction = prediction._replace(logits=logits, tokens=tokens)
        canvas = self.write(canvas, slots, *self.pick(canvas, prediction, slots=slots, key=key))
        return self._covered_again(canvas, read, step)

    def pick(
        self, canvas: Canvas, prediction: Prediction, *, slots: Array, key: Array
    ) -> tuple[Int[Array, "K"], Float[Array, "K"]]:
        """The codes for these slots, and their log-probabilities."""
        tokens = prediction.tokens
        logits = self.rules.writable(prediction.logits, tokens)
        is_live = jnp.arange(self.slot_count) < canvas.length
        allowed = self.rules.allowed(logits, tokens, slots, canvas)
        live = jnp.where(is_live, canvas.slot_ids, self.rules.special.mask)
        picked = self.rules.pick(allowed, tokens, slots=slots, slot_ids=live, key=key)
        codes, of_forms = self.rules.with_forms(prediction.forms, picked, slots, key)
        return codes, of_forms + jax.vmap(log_prob, (0, None, 0))(logits, tokens, picked)

    def write(self, canvas: Canvas, slots: Array, tokens: Array, log_probs: Array) -> Canvas:
        """The canvas after a step that uncovers these slots. One past T is passed over."""
        slot_ids = canvas.slot_ids.at[slots].set(tokens, mode="drop")
        return Canvas(
            slot_ids=slot_ids,
            order=canvas.order.at[slots].set(canvas.steps, mode="drop"),
            log_probs=canvas.log_probs.at[slots].set(log_probs, mode="drop"),
            length=jnp.minimum(canvas.length, self._end(slot_ids)),
            steps=canvas.steps + 1,
        )

    def done(self, canvas: Canvas) -> Array:
        return ~self._covered(canvas, jnp.arange(self.slot_count)).any()

    def output(self, canvas: Canvas) -> Canvas:
        return canvas

    def _choose(self, logits: Float[Array, "K C"], covered: Array, step: Array) -> Bool[Array, "K"]:
        chosen = self.strategy.chosen(jax.nn.log_softmax(logits), covered, step) & covered
        # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
        leftmost = covered & (jnp.arange(len(covered)) == covered.argmax())
        return jnp.where(chosen.any(), chosen, leftmost)

    def _covered_again(self, canvas: Canvas, block: Int[Array, "K"], step: Array) -> Canvas:
        """With the tokens that the strategy takes back. Without a [SEP], later slots return."""
        mask = self.rules.special.mask
        if (cover := self.strategy.cover) is None:
            return canvas
        is_written = (canvas.slot_ids[block] != mask) & ~canvas.fixed(mask)[block]
        is_written &= block <= jnp.minimum(canvas.length, self.length - 1)
        is_taken = cover(canvas.log_probs[block], is_written, step) & is_written
        is_taken &= step < STEPS_A_SLOT * len(block)
        slots = jnp.where(is_taken, block, self.slot_count)
        slot_ids = canvas.slot_ids.at[slots].set(mask, mode="drop")
        limit = canvas.length if self.rules.blanks else self.length
        return canvas._replace(slot_ids=slot_ids, length=jnp.minimum(limit, self._end(slot_ids)))

    def _covered(self, canvas: Canvas, slots: Int[Array, "K"]) -> Bool[Array, "K"]:
        """Which hold a placeholder, and have not been dropped. A last block may run past T."""
        return (canvas.slot_ids[slots] == self.rules.special.mask) & (slots < canvas.length)

    def _end(self, slot_ids: Int[Array, "T"]) -> Array:
        """The first slot that holds [SEP], or T."""
        return jnp.append(slot_ids == self.rules.special.sep, True).argmax()
