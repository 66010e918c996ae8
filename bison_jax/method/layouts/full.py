"""The paper's layout: every token attends to every other, so a slot sees past and future."""

from dataclasses import dataclass
from typing import ClassVar

import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.method.sequence import with_slots
from bison_jax.models.layers import Tokens


@dataclass(frozen=True)
class FullLayout:
    block_size: int = 1  # model.block_size, which this layout has no use for
    slot_copies: ClassVar[int] = 1  # how often a training sequence holds each slot, at most
    is_one_stream: ClassVar[bool] = False  # Then the source is encoded first, and no slot is shown.
    # The slots' positions follow the source's, so both must fit the encoder's positions together.
    shares_positions: ClassVar[bool] = True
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
        """How many slots generation uncovers before it turns to the next ones."""
        return slot_count

    def sequence(
        self, sources: Padded[Array], slot_ids: Int[Array, "B T"], visible: Bool[Array, "B T"]
    ) -> Tokens:
        """What a step of generation shows the encoder."""
        slots = jnp.arange(slot_ids.shape[1])
        return with_slots(sources, slots=slots, slot_ids=slot_ids, visible=visible)

    def training_sequence(
        self, sources: Padded[Array], slot_ids: Int[Array, "B T"], target_ids: Int[Array, "B T"]
    ) -> Tokens:
        """Its last T tokens are the slots. All are visible, so the target's length is not told."""
        return self.sequence(sources, slot_ids, visible=jnp.ones_like(slot_ids, bool))

    def suffix_starts(self, slot_count: int, target_length: Array) -> Int[Array, "#T"]:
        """At how many slots of its block a hidden suffix may start: here, within the target."""
        return target_length
