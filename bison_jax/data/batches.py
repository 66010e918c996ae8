"""Makes training batches from a few length buckets.

A batch is a function of the seed and the step, so a run can resume at any step.
"""

import collections
import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from bison_jax.data import stray_tokens
from bison_jax.data.buckets import (
    MIN_BUCKETS,
    bucket_shapes,
    bucket_widths,
    first_that_fits,
    round_up,
)
from bison_jax.data.varied_rows import MakeVariation

TokenIds = Sequence[int] | np.ndarray
ArrayT = TypeVar("ArrayT")  # NumPy's arrays on the host, and JAX's on a device

# The batch that is being built and the one that is being logged may lie in different epochs.
_CACHED_EPOCHS = 2
_NOISE_STREAM = 1  # keeps the draws of a step apart from those of an epoch


class Padded(NamedTuple, Generic[ArrayT]):
    """Holds texts of several lengths. The lengths tell where padding starts; its id is unused."""

    ids: Int[ArrayT, "B width"]
    lengths: Int[ArrayT, "B"]


class Batch(NamedTuple, Generic[ArrayT]):
    sources: Padded[ArrayT]  # with [CLS] and [SEP]
    targets: Padded[ArrayT]  # with the closing [SEP]; of length 0 in a filler row
    places: Int[ArrayT, "B"]  # each row's index in the global batch
    tracks: Any = None  # the hints' tracks, where the host has computed them


class Batches:
    """Gives the batch of any step. An epoch shows each example once, among others of its bucket.

    Args:
        sources: The token ids of each example's source.
        targets: The token ids of each example's target.
        batch_size: The number of examples in a step, over all devices.
        source_limit: The greatest width of a bucket's sources.
        slot_count: The greatest number of slots.
        seed: The seed of the examples' order, and of the source dropout.
        block_size: The number of slots in a block, or None if all slots are one block.
        length_step: Sequences are padded to a multiple of this, to suit the device. It changes the
            padding, but not which examples a step has.
        positions: The encoder's number of positions, beyond which no source is padded.
        by_target: Whether the targets' lengths choose the bucket too, and not only the sources'.
        is_fixed: Whether each target is a fixed answer.
        slot_cost: In one stream, the cost of a slot relative to that of a source token.
        bucket_count: The greatest number of buckets.
        shape_delay: The first epoch takes up a new shape only after this many more steps, as far as
            it can, so that the shape is compiled meanwhile.
        source_dropout: The share of a source's tokens that is left out, drawn anew at each step.
        adds_stray_tokens: Whether sources get such tokens, also drawn anew at each step.
        make_variation: Gives what else is done to an example each time it is seen.
    """

    def __init__(
        self,
        sources: Sequence[TokenIds],
        targets: Sequence[TokenIds],
        *,
        batch_size: int,
        source_limit: int,
        slot_count: int,
        seed: int,
        block_size: int | None = None,
        length_step: int = 1,
        positions: int = 2**31,
        by_target: bool = False,
        is_fixed: np.ndarray | None = None,
        slot_cost: float | None = None,
        bucket_count: int = MIN_BUCKETS,
        shape_delay: int = 0,
        source_dropout: float = 0.0,
        adds_stray_tokens: bool = False,
        make_variation: MakeVariation | None = None,
    ) -> None:
        self.size = batch_size
        self.bucket_count = bucket_count
        self._members = np.arange(len(sources))  # the examples that are shown
        self._sources = sources
        self._targets = targets
        self._seed = seed
        self._length_step = length_step
        self._positions = positions
        self._slot_count = slot_count
        self._is_one_stream = slot_cost is not None
        self._shape_delay = shape_delay
        self._source_dropout = source_dropout
        self._adds_stray_tokens = adds_stray_tokens
        self._make_variation = make_variation
        self._draw_noise_from(sources, targets)
        self._cached_epoch = functools.lru_cache(maxsize=_CACHED_EPOCHS)(self._draw_epoch)

        source_lengths = np.array([len(source) for source in sources])
        target_lengths = np.array([len(target) for target in targets])
        if is_fixed is not None:
            target_lengths = _borrow_written_lengths(target_lengths, is_fixed)
        self._token_counts = np.array([source_lengths, target_lengths]).T  # [examples, 2]
        if adds_stray_tokens:
            source_lengths = np.minimum(stray_tokens.with_room(source_lengths), source_limit)
        self._lengths = np.array([source_lengths, target_lengths]).T  # those to pad for

        # A shape is (source width, slots). A batch is padded to the first one that fits it.
        if by_target:
            limits = (source_limit, slot_count)
            self._shapes = bucket_shapes(self._lengths, limits, bucket_count, slot_cost)
            self._example_buckets = first_that_fits(self._shapes, self._lengths)
        else:
            widths = bucket_widths(source_lengths, source_limit, bucket_count)
            slot_counts = _slot_counts(slot_count, block_size or slot_count)
            self._shapes = np.array([(width, slots) for width in widths for slots in slot_counts])
            self._example_buckets = np.searchsorted(widths, source_lengths)

    @property
    def example_count(self) -> int:
        return len(self._members)

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(self.example_count / self.size)

    def only(self, examples: np.ndarray) -> "Batches":
        """Returns the batches of some examples. They have the same shapes, and so programs."""
        part = copy.copy(self)
        part._members = examples
        # A fold's model must not meet the values of the rows that will judge it.
        sources = [self._sources[index] for index in examples]
        targets = [self._targets[index] for index in examples]
        part._draw_noise_from(sources, targets)
        part._cached_epoch = functools.lru_cache(maxsize=_CACHED_EPOCHS)(part._draw_epoch)
        return part

    def examples_at(self, step: int) -> np.ndarray:
        """Returns the indices of a step's examples. Steps are counted from 0."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        return self._cached_epoch(epoch)[step_in_epoch]

    def sizes_at(self, step: int) -> tuple[int, int, int]:
        """Returns a step's numbers of examples, of source tokens and of target tokens."""
        examples = self.examples_at(step)
        source_tokens, target_tokens = self._token_counts[examples].sum(axis=0).tolist()
        return len(examples), source_tokens, target_tokens

    def width_at(self, step: int) -> int:
        """Returns the width to which a step's sources are padded."""
        width, slots = self._shape_at(step)
        slots_beside = 0 if self._is_one_stream else slots
        return padded_width(width, slots_beside, self._length_step, self._positions)

    def slots_at(self, step: int) -> int:
        """Returns the number of slots to which a step's targets are padded."""
        _, slots = self._shape_at(step)
        if self._is_one_stream:
            return min(round_up(slots, self._length_step), self._slot_count)
        return slots

    def batch_at(self, step: int, *, devices: int, passes: int) -> Batch[np.ndarray]:
        """Returns arrays of [devices, passes, rows, ...], filled with rows that carry no loss."""
        row_count = round_up(self.size, devices * passes)
        source_ids, target_ids = self._examples_with_noise(step)
        sources = pad(source_ids, row_count, self.width_at(step))
        slots = self.slots_at(step)
        # Only a fixed answer can be longer than the slots, and its tokens are not used.
        targets = pad([ids[:slots] for ids in target_ids], row_count, slots)

        def split(array: np.ndarray) -> np.ndarray:
            return array.reshape(devices, passes, -1, *array.shape[1:])

        return Batch(
            sources=Padded(split(sources.ids), split(sources.lengths)),
            targets=Padded(split(targets.ids), split(targets.lengths)),
            places=split(np.arange(row_count, dtype=np.int32)),
        )

    def _draw_noise_from(self, sources: Sequence[TokenIds], targets: Sequence[TokenIds]) -> None:
        """Lets these examples supply the stray tokens, and all that a variation swaps in."""
        self._stray_pool = stray_tokens.pool_of(sources) if self._adds_stray_tokens else None
        self._variation = self._make_variation(sources, targets) if self._make_variation else None

    def _examples_with_noise(self, step: int) -> tuple[list[TokenIds], list[TokenIds]]:
        """Returns the sources and the targets of a step's examples."""
        random = np.random.default_rng([self._seed, step, _NOISE_STREAM])
        width, slots = self._shape_at(step)  # This is the same on any device.
        sources = []
        targets = []
        for index in self.examples_at(step):
            source = self._sources[index]
            target = self._targets[index]
            if self._variation:
                row = np.array(source), np.array(target)
                source, target = self._variation(row, (width, slots), random)
            if self._source_dropout:
                source = _drop_tokens(source, self._source_dropout, random)
            if self._stray_pool is not None:
                pair = np.array(source), np.array(target)
                source = stray_tokens.with_stray_tokens(*pair, width, self._stray_pool, random)
            sources.append(source)
            targets.append(target)
        return sources, targets

    def _shape_at(self, step: int) -> tuple[int, int]:
        width, slots = self._shapes[self._bucket_of(self.examples_at(step))].tolist()
        return width, slots

    def _bucket_of(self, examples: np.ndarray) -> np.ndarray:
        """Returns the index of the shape that a batch of these examples is padded to."""
        return first_that_fits(self._shapes, self._lengths[examples].max(axis=0))

    def _draw_epoch(self, epoch: int) -> list[np.ndarray]:
        """Returns the indices of the examples for each step of an epoch."""
        random = np.random.default_rng([self._seed, epoch])
        shuffled = self._members[random.permutation(self.example_count)]
        # The sort is by bucket alone, so the order within a bucket stays random.
        by_bucket = shuffled[np.argsort(self._example_buckets[shuffled], kind="stable")]
        starts = self.size * random.permutation(self.steps_per_epoch)
        steps = [by_bucket[start : start + self.size] for start in starts]
        if epoch == 0 and self._shape_delay:
            return self._with_shapes_delayed(steps)
        return steps

    def _with_shapes_delayed(self, steps: list[np.ndarray]) -> list[np.ndarray]:
        """Moves steps back until their shape's turn has come. The shape with most work is first."""
        buckets = np.array([self._bucket_of(examples) for examples in steps])
        work = np.bincount(buckets, minlength=len(self._shapes)) * self._shapes.sum(axis=1)
        turns = np.argsort(np.argsort(-work, kind="stable"))  # for each shape
        waiting = [
            collections.deque(np.flatnonzero(turns[buckets] == turn)) for turn in sorted(turns)
        ]
        ordered = []
        for place in range(len(steps)):
            queues = [queue for queue in waiting if queue]
            due = [queue for queue in waiting[: place // self._shape_delay + 1] if queue]
            earliest = min(due or queues[:1], key=lambda queue: queue[0])
            ordered.append(steps[earliest.popleft()])
        return ordered


def pad(sequences: Sequence[TokenIds], rows: int, width: int) -> Padded[np.ndarray]:
    """Returns the sequences as [rows, width]. Rows past the last sequence have the length 0."""
    ids = np.zeros((rows, width), np.int32)
    lengths = np.zeros(rows, np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        lengths[row] = len(sequence)
    return Padded(ids, lengths)


def padded_width(width: int, slot_count: int, length_step: int, positions: int) -> int:
    """Returns the source width that makes source and slots together a multiple of `length_step`.

    The width never exceeds the encoder's `positions`.
    """
    sequence_length = round_up(width + slot_count, length_step)
    return min(sequence_length - slot_count, positions)


def _drop_tokens(source: TokenIds, share: float, random: np.random.Generator) -> TokenIds:
    """Returns the source without about this share of the tokens between [CLS] and [SEP]."""
    inner_tokens = source[1:-1]
    is_dropped = random.random(len(inner_tokens)) < share
    return np.delete(source, 1 + np.flatnonzero(is_dropped))


def _borrow_written_lengths(lengths: np.ndarray, is_fixed: np.ndarray) -> np.ndarray:
    """Returns the targets' lengths, with each fixed answer's replaced by a written target's.

    Otherwise the short fixed answers would share a bucket, and a batch would hold only fixed
    answers or only written ones.
    """
    borrowed = np.resize(lengths[~is_fixed], len(lengths))  # It repeats them to fill the size.
    return np.where(is_fixed, borrowed.clip(1), lengths)


def _slot_counts(slot_count: int, block_size: int) -> list[int]:
    """Returns two numbers of slots: whole blocks for about a third of them, and all of them.

    No block sees a later one, so a batch can do without the blocks past its longest target.
    """
    blocks_in_a_third = math.ceil(slot_count / 3 / block_size)
    return [min(blocks_in_a_third * block_size, slot_count), slot_count]
