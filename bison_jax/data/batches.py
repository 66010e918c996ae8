"""Training batches from a few length buckets. A batch is a function of the seed and the step."""

import functools
import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from bison_jax.data.buckets import FEWEST_BUCKETS, bucket_shapes, bucket_widths, first_that_fits

TokenIds = Sequence[int] | np.ndarray
A = TypeVar("A")  # NumPy's arrays on the host, and JAX's on a device


class Padded(NamedTuple, Generic[A]):
    """Texts of several lengths. Padding is known by the lengths, and its id is unused."""

    ids: Int[A, "B width"]
    lengths: Int[A, "B"]


class Batch(NamedTuple, Generic[A]):
    sources: Padded[A]  # with [CLS] and [SEP]
    targets: Padded[A]  # with the closing [SEP]; of length 0 in a filler row
    places: Int[A, "B"]  # each row's, in the global batch
    tracks: Any = None  # the hints', where the host has worked them out


class Batches:
    """Every epoch shows each example once, among other examples of its bucket."""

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
        length_step: int = 1,  # what suits the device; it changes the padding, not the examples
        positions: int = 2**31,
        by_target: bool = False,  # whether the targets' lengths choose the bucket too
        is_fixed: np.ndarray | None = None,  # whether each target is a fixed answer
        slot_cost: float | None = None,  # in one stream, beside a source token's
        bucket_count: int = FEWEST_BUCKETS,  # at most
        source_dropout: float = 0.0,
    ) -> None:
        self._source_dropout = source_dropout
        self.bucket_count = bucket_count
        self._sources, self._targets = sources, targets
        self.size, self._seed = batch_size, seed
        self._length_step, self._positions = length_step, positions
        self._lengths = np.array([list(map(len, sources)), list(map(len, targets))]).T
        if is_fixed is not None:
            self._lengths[:, 1] = _like_the_written(self._lengths[:, 1], is_fixed)
        if by_target:
            self._shapes = bucket_shapes(
                self._lengths, (source_limit, slot_count), bucket_count, slot_cost
            )
            self._buckets = first_that_fits(self._shapes, self._lengths)  # of each example
        else:
            widths = bucket_widths(self._lengths[:, 0], source_limit, bucket_count)
            slot_counts = _slot_counts(slot_count, block_size or slot_count)
            self._shapes = np.array([(width, slots) for width in widths for slots in slot_counts])
            self._buckets = np.searchsorted(widths, self._lengths[:, 0])
        # Two, since the batch being built and the one being logged may lie in different epochs.
        self._epoch = functools.lru_cache(maxsize=2)(self._draw_epoch)
        self.steps_per_epoch = math.ceil(len(sources) / batch_size)

    def examples_at(self, step: int) -> np.ndarray:
        """The indices of the examples of a step, counted from 0."""
        epoch, place = divmod(step, self.steps_per_epoch)
        return self._epoch(epoch)[place]

    def sizes_at(self, step: int) -> tuple[int, int, int]:
        """The numbers of examples, of source tokens and of target tokens."""
        examples = self.examples_at(step)
        sources, targets = self._lengths[examples].sum(axis=0).tolist()
        return len(examples), sources, targets

    def width_at(self, step: int) -> int:
        return padded_width(*self._shape_at(step), self._length_step, self._positions)

    def slots_at(self, step: int) -> int:
        return self._shape_at(step)[1]

    def _shape_at(self, step: int) -> tuple[int, int]:
        longest = self._lengths[self.examples_at(step)].max(axis=0)
        width, slots = self._shapes[first_that_fits(self._shapes, longest)].tolist()
        return width, slots

    def batch_at(self, step: int, *, devices: int, passes: int) -> Batch[np.ndarray]:
        """Arrays of [devices, passes, rows, ...], filled up with rows that carry no loss."""
        examples = self.examples_at(step)
        size = self.size + -self.size % (devices * passes)

        def split(x: np.ndarray) -> np.ndarray:
            return x.reshape(devices, passes, -1, *x.shape[1:])

        shown = [self._sources[i] for i in examples]
        if self._source_dropout:
            random = np.random.default_rng([self._seed, step, 1])
            shown = [_thinned(source, self._source_dropout, random) for source in shown]
        sources = pad(shown, size, self.width_at(step))
        slots = self.slots_at(step)  # A fixed answer may be longer, but its tokens are not used.
        targets = pad([self._targets[i][:slots] for i in examples], size, slots)
        places = np.arange(size, dtype=np.int32)
        return Batch(Padded(*map(split, sources)), Padded(*map(split, targets)), split(places))

    def _draw_epoch(self, epoch: int) -> list[np.ndarray]:
        random = np.random.default_rng([self._seed, epoch])
        shuffled = random.permutation(len(self._sources))
        # Sorted by bucket alone, so the order within a bucket stays random.
        by_bucket = shuffled[np.argsort(self._buckets[shuffled], kind="stable")]
        starts = self.size * random.permutation(self.steps_per_epoch)
        return [by_bucket[start : start + self.size] for start in starts]


def _thinned(source: TokenIds, share: float, random: np.random.Generator) -> TokenIds:
    """Without about this share of the tokens between [CLS] and [SEP]."""
    return np.delete(source, 1 + np.flatnonzero(random.random(len(source[1:-1])) < share))


def _like_the_written(lengths: np.ndarray, is_fixed: np.ndarray) -> np.ndarray:
    """Fixed answers borrow the others' lengths, or a batch would hold only one of the two sorts."""
    return np.where(is_fixed, np.resize(lengths[~is_fixed], len(lengths)).clip(1), lengths)


def padded_width(width: int, slot_count: int, length_step: int, positions: int) -> int:
    """A source width that makes the whole sequence a multiple of `length_step`."""
    return min(width + -(width + slot_count) % length_step, positions)


def _slot_counts(slot_count: int, block_size: int) -> list[int]:
    """Whole blocks for about a third of the slots, and all of them.

    No block sees a later one, so a batch can do without the blocks past its longest target.
    """
    return [min(math.ceil(slot_count / 3 / block_size) * block_size, slot_count), slot_count]


def pad(sequences: Sequence[TokenIds], rows: int, width: int) -> Padded[np.ndarray]:
    ids, lengths = np.zeros((rows, width), np.int32), np.zeros(rows, np.int32)
    for row, sequence in enumerate(sequences):
        ids[row, : len(sequence)] = sequence
        lengths[row] = len(sequence)
    return Padded(ids, lengths)
