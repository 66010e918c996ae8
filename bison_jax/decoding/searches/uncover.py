"""The paper's generation (its section 3.2) starts from placeholders, and uncovers them in steps.

The strategy says which slots a step uncovers, and the rules say which tokens they get. A [SEP]
drops the slots to its right, and the output is done when no placeholder is left before it:

    at first   _    _     _      _    _
    step 0     _    _     [SEP]
    step 1     _    you   [SEP]
    step 2     see  you   [SEP]
"""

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

# After this many steps for each slot a strategy can take no token back, so that every output ends.
MAX_STEPS_PER_SLOT = 4


class Uncover(Search[Canvas], struct.PyTreeNode):
    """This is the paper's search, on which the others build. Its state is just the canvas."""

    rules: Rules
    length: int  # how many slots an output may fill
    strategy: Strategy = struct.field(pytree_node=False)
    slot_count: int = struct.field(pytree_node=False)
    # One block is finished before the next. In the paper it has all the slots.
    block_size: int = struct.field(pytree_node=False)
    vocab_size: int = struct.field(pytree_node=False)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Canvas:
        slot_ids = jnp.full(self.slot_count, self._placeholder, jnp.int32)
        if template is not None:
            in_template = jnp.arange(self.slot_count) < template.lengths
            slot_ids = jnp.where(in_template, template.ids, slot_ids)
        return Canvas(
            slot_ids=slot_ids,
            order=jnp.full(self.slot_count, -1, jnp.int32),
            log_probs=jnp.zeros(self.slot_count, jnp.float32),
            length=jnp.int32(self.length if template is None else template.lengths),
            steps=jnp.int32(0),
        )

    def query(self, canvas: Canvas) -> Query:
        slots = jnp.arange(self.slot_count)
        # The slots right of a [SEP] are dropped. Those after a template stay, as in training.
        visible = slots <= self._first_separator(canvas.slot_ids)

        # Read the first block that has a placeholder, or only the slot that the strategy names.
        first_covered = self._is_covered(canvas, slots).argmax()
        block_start = first_covered // self.block_size * self.block_size
        read = block_start + jnp.arange(self.block_size)
        if self.strategy.only_slot is not None:
            index_in_block = self.strategy.only_slot(self._is_covered(canvas, read))
            read = read[index_in_block][None]

        if not self.strategy.look_ahead:
            visible &= (slots <= read) | (canvas.slot_ids != self._placeholder)
        return Query(canvas.slot_ids, visible, read)

    def step(self, canvas: Canvas, prediction: Prediction, key: Array) -> Canvas:
        read = self.query(canvas).read
        if self.strategy.needs_all_tokens:
            assert prediction.penalties is None  # A model of records has no choice of strategy.
            logits = by_token(prediction.logits, prediction.tokens, self.vocab_size)
            prediction = prediction._replace(logits=logits, tokens=jnp.arange(self.vocab_size))

        # 1. The strategy chooses among the slots that were read. The others are sent past the end.
        block_step = self._step_in_block(canvas, read)
        is_chosen = self._choose_slots(canvas, prediction, read, block_step)
        slots = jnp.where(is_chosen, read, self.slot_count)

        # 2. The rules pick a token for each.
        codes, log_probs = self.pick(canvas, prediction, slots=slots, key=key)
        canvas = self.write(canvas, slots, codes, log_probs)

        # 3. A user's strategy may take some tokens back.
        return self._cover_again(canvas, read, block_step)

    def done(self, canvas: Canvas) -> Array:
        return ~self._is_covered(canvas, jnp.arange(self.slot_count)).any()

    def output(self, canvas: Canvas) -> Canvas:
        return canvas

    def pick(
        self,
        canvas: Canvas,
        prediction: Prediction,
        *,
        slots: Int[Array, "K"],
        key: Array,
    ) -> tuple[Int[Array, "K"], Float[Array, "K"]]:
        """Returns the codes to write in these slots, and their log-probabilities."""
        tokens = prediction.tokens
        log_probs = self.rules.log_probs(prediction)
        allowed = self.rules.allowed(log_probs, tokens, slots, canvas)

        is_live = jnp.arange(self.slot_count) < canvas.length
        live_ids = jnp.where(is_live, canvas.slot_ids, self._placeholder)
        picked = self.rules.pick_tokens(allowed, tokens, slots=slots, slot_ids=live_ids, key=key)
        codes, form_log_probs = self.rules.pick_forms(prediction.forms, picked, slots, key)
        token_log_probs = jax.vmap(log_prob, in_axes=(0, None, 0))(log_probs, tokens, picked)
        return codes, form_log_probs + token_log_probs

    def write(self, canvas: Canvas, slots: Array, codes: Array, log_probs: Array) -> Canvas:
        """Returns the canvas after a step that fills these slots. A slot past T is ignored."""
        slot_ids = canvas.slot_ids.at[slots].set(codes, mode="drop")
        return Canvas(
            slot_ids=slot_ids,
            order=canvas.order.at[slots].set(canvas.steps, mode="drop"),
            log_probs=canvas.log_probs.at[slots].set(log_probs, mode="drop"),
            length=jnp.minimum(canvas.length, self._first_separator(slot_ids)),
            steps=canvas.steps + 1,
        )

    def _step_in_block(self, canvas: Canvas, block: Int[Array, "K"]) -> Array:
        """Returns how many steps there were since the last that wrote in an earlier block."""
        is_earlier = jnp.arange(self.slot_count) < block[0]
        last_earlier_step = jnp.where(is_earlier, canvas.order, -1).max()
        return canvas.steps - 1 - last_earlier_step

    def _choose_slots(
        self, canvas: Canvas, prediction: Prediction, read: Int[Array, "K"], block_step: Array
    ) -> Bool[Array, "K"]:
        logits = self.rules.writable(prediction.logits, prediction.tokens)
        logits = self.rules.allowed(logits, prediction.tokens, read, canvas)
        covered = self._is_covered(canvas, read)
        chosen = self.strategy.slots_to_uncover(jax.nn.log_softmax(logits), covered, block_step)
        chosen = chosen & covered
        # A step always uncovers something: the leftmost placeholder, if the strategy chose none.
        leftmost = covered & (jnp.arange(len(covered)) == covered.argmax())
        return jnp.where(chosen.any(), chosen, leftmost)

    def _cover_again(self, canvas: Canvas, block: Int[Array, "K"], block_step: Array) -> Canvas:
        """Puts placeholders back where the strategy takes tokens back."""
        cover = self.strategy.cover
        if cover is None:
            return canvas

        holds_token = canvas.slot_ids[block] != self._placeholder
        is_written = holds_token & ~canvas.is_from_template(self._placeholder)[block]
        is_written &= block <= jnp.minimum(canvas.length, self.length - 1)  # [SEP] is included.
        is_taken_back = cover(canvas.log_probs[block], is_written, block_step) & is_written
        is_taken_back &= block_step < MAX_STEPS_PER_SLOT * len(block)
        slots = jnp.where(is_taken_back, block, self.slot_count)
        slot_ids = canvas.slot_ids.at[slots].set(self._placeholder, mode="drop")

        # If the [SEP] is taken back, the later slots return, unless a template sets the length.
        max_length = self.length if self.rules.blanks is None else canvas.length
        length = jnp.minimum(max_length, self._first_separator(slot_ids))
        return canvas._replace(slot_ids=slot_ids, length=length)

    def _is_covered(self, canvas: Canvas, slots: Int[Array, "K"]) -> Bool[Array, "K"]:
        """Marks the slots that hold a placeholder and are not dropped. A block may run past T."""
        return (canvas.slot_ids[slots] == self._placeholder) & (slots < canvas.length)

    def _first_separator(self, slot_ids: Int[Array, "T"]) -> Array:
        """Returns the first slot that holds [SEP], or T if none does."""
        return jnp.append(slot_ids == self.rules.special.sep, True).argmax()

    @property
    def _placeholder(self) -> int:
        return self.rules.special.mask
