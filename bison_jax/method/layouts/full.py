"""In the paper's layout every token attends to every other, so a slot sees past and future."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.sequence import source_and_slot_tokens
from bison_jax.models.layers import Tokens


@dataclass(frozen=True)
class FullLayout:
    """This is the paper's layout, and the base class of the others."""

    block_size: int = 1  # model.block_size, which this layout has no use for

    # How often a training sequence holds each slot, at most.
    tokens_per_slot: ClassVar[int] = 1
    # Whether a slot shows the encoder its token once that is written. If not, it keeps its
    # placeholder, and a hint tells the next slot of the token.
    shows_written_tokens: ClassVar[bool] = True
    # Whether the source has a pass of its own before the slots, so that hints and heads can read
    # its final states.
    encodes_source_first: ClassVar[bool] = False
    # The slots' positions follow the source's, so both must fit the encoder's positions together.
    shares_positions: ClassVar[bool] = True
    # Whether training fills the slots past the target with [SEP], and hides them as it does tokens.
    # Otherwise they and the closing [SEP] are always hidden, as in the paper.
    hides_the_end_like_tokens: ClassVar[bool] = False
    # The percentage of the training targets that the slots have room for, unless the user sets
    # their number. Here every slot costs time in every example, so the longest are given up.
    fitted_percentage: ClassVar[float] = 99.5
    # Whether an output that loops is written again. The paper's models write what they write.
    retries_loops: ClassVar[bool] = False

    def slot_cost(self, depth_share: float) -> float | None:
        """Returns a slot's cost beside a source token's, where the two are encoded apart.

        `depth_share` is the share of the layers that a slot goes through. None says that source
        and slots are one sequence.
        """
        return None

    def slots_per_block(self, slot_count: int) -> int:
        """Returns how many slots generation uncovers before it turns to the next ones."""
        return slot_count

    def shown_ids(self, slot_ids: Int[Array, "B T"], placeholder: int) -> Int[Array, "B T"]:
        """Returns what generation shows the encoder in the slots that hold these ids."""
        if self.shows_written_tokens:
            return slot_ids
        return jnp.full_like(slot_ids, placeholder)

    def sequence(
        self, sources: Padded[Array], slot_ids: Int[Array, "B T"], visible: Bool[Array, "B T"]
    ) -> Tokens:
        """Returns the whole sequence for a step of generation."""
        slots = jnp.arange(slot_ids.shape[1])
        return source_and_slot_tokens(sources, slots=slots, slot_ids=slot_ids, visible=visible)

    def training_sequence(
        self, sources: Padded[Array], slot_ids: Int[Array, "B T"], target_ids: Int[Array, "B T"]
    ) -> Tokens:
        """Returns the sequence for training, whose last T tokens are the slots.

        All slots are visible, so nothing tells the target's length.
        """
        return self.sequence(sources, slot_ids, visible=jnp.ones_like(slot_ids, bool))

    def suffix_start_count(self, slot_count: int, target_length: Array) -> Int[Array, "#T"]:
        """Returns at how many of a block's first slots a hidden suffix may start.

        Here it may start anywhere within the target.
        """
        return target_length
