"""A plan shares any number of sources out among a few fixed shapes, since each shape compiles.

width   the tokens that a source is padded to. The encoder's own width is `config.width`
bucket  the sources that are padded to one width
chunk   the part of a bucket that one run of the compiled loop works through
row     a place in the loop's batch. When its example is finished, it takes the chunk's next
turn    some rows take their next examples together, so that one pass encodes all their sources
lane    a thread that runs one chunk at a time. A CPU has several, so that all its cores work
round   the chunks that the lanes run side by side
draft   a guess at a next token, which a pass checks beside its other work
"""

import bisect
import collections
import functools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.batches import padded_width
from bison_jax.inference import program
from bison_jax.method.network import Network
from bison_jax.runtime import devices

# Rows stand idle while a chunk's last examples finish. Long chunks make that rare.
EXAMPLES_PER_ROW = 32
# Outputs are given in order, so each bucket's round is to cover about this stretch of the sources.
_STRETCH = 2048
_LEAST_SHARE_OF_A_FULL_ROUND = 0.25
# An output that outgrows its usual slots gets this many, and then twice as many each time.
SLOTS_FOR_A_LONG_OUTPUT = 512
_SLOT_STEP = 16

# A pass with up to this many tokens costs little more than a pass with one.
_CPU_PASS_TOKENS = 16
_ACCELERATOR_PASS_TOKENS = 256
_MAX_DRAFTS = 7
# Models whose guides guessed 53 to 61% lost up to a tenth by drafts. From 78% up all gained.
_MIN_GUESSED_PERCENT_ON_CPUS = 75

_CPU_CACHE_BYTES = 2**30
_MIN_ROWS_PER_LANE = 8
# With a cache, fewer examples than this do better in one lane, where they share each pass.
_MIN_EXAMPLES_PER_LANE = 16
_EXAMPLES_OF_A_BUSY_SERVER = 64
_EXAMPLES_FOR_ONE_ROW = 64  # Fewer take turns in one row, where programs are to be few.
_FEW_ROWS = 4  # on each accelerator

# A CPU takes as long for this many tokens x layers x width² as it takes to compile a program.
_WORK_OF_A_COMPILATION = 1e10
_MAX_WIDTHS_IN_A_BUCKET = 4
# A narrower encoder runs its padding in less time than another width takes to compile.
_WIDE_ENCODER = 512
_WIDTHS_FOR_A_NARROW_ENCODER = 2
_MIN_TOKENS_BETWEEN_WIDTHS = 8

# The rows are shared out among this many turns. A CPU pays for a row that waits for its turn, and
# an accelerator pays about as much for a pass over a few sources as for one over many.
_CPU_TURNS = 16
_ACCELERATOR_TURNS = 4


class PlannedChunk(NamedTuple):
    members: list[int]  # the indices of its sources
    rows: int  # on each device
    width: int


@dataclass(frozen=True)
class Plan:
    network: Network
    source_limit: int
    slot_limit: int
    batch_size: int | None = None  # the user's own, over all devices
    beams: int = 1
    # If it is set, each device has this many rows for any number of sources, which is one program.
    fixed_rows: int | None = None
    platform: str = field(default_factory=devices.platform)
    statistics: DataStatistics = field(default_factory=DataStatistics)
    slots_needed: int = 0  # It is raised when an output outgrows its slots and is run again.
    is_served: bool = False  # A server has only two row counts, and so few programs.
    # Some work takes less time than several programs would take to compile: scoring during a run,
    # and second tries. Its sources share few widths, and a few of them take turns in one row.
    prefers_few_programs: bool = False

    @property
    def _has_cache(self) -> bool:
        return self.network.cache_config is not None

    @functools.cached_property
    def slot_count(self) -> int:
        """Returns how many slots the program has.

        A model that writes token by token gives the same tokens with fewer slots, as far as they
        go. So it starts with as many as 99.9% of its training targets fit in.
        """
        usual = self.statistics.target_length
        if not (usual and self.network.uncovers_token_by_token):
            return self.slot_limit
        rounded_up = math.ceil(usual / _SLOT_STEP) * _SLOT_STEP
        larger_counts = [factor * SLOTS_FOR_A_LONG_OUTPUT for factor in (1, 2, 4, 8)]
        for count in (rounded_up, *larger_counts):
            if count >= self.slots_needed:
                return min(count, self.slot_limit)
        return self.slot_limit

    def with_room(self, slots: int) -> "Plan":
        """Returns a plan with at least this many slots, if the limit allows them."""
        if slots <= self.slot_count:
            return self
        return replace(self, slots_needed=slots)

    def chunks(self, lengths: list[int]) -> list[PlannedChunk]:
        """Returns the chunks for sources of these lengths, those with the earliest ones first."""
        widths = self.widths()
        if lengths and self.prefers_few_programs and self._has_cache:
            widths = self._widths_worth_compiling(lengths)
        buckets = collections.defaultdict(list)
        for index, length in enumerate(lengths):
            width = widths[bisect.bisect_left(widths, length)]
            buckets[width].append(index)

        chunks = []
        for width, members in buckets.items():
            lanes, rows = self.lanes_and_rows(len(members), width)
            round_size = _round_size(lanes * _chunk_size(rows), len(members) / len(lengths))
            for start in range(0, len(members), round_size):
                in_round = members[start : start + round_size]
                # Long sources tend to have long outputs. Begun last, they would keep rows idle.
                in_round.sort(key=lambda index: -lengths[index])
                for lane in range(min(lanes, len(in_round))):
                    chunks.append(PlannedChunk(in_round[lane::lanes], rows, width))
        return sorted(chunks, key=lambda chunk: min(chunk.members))

    def _widths_worth_compiling(self, lengths: list[int]) -> list[int]:
        """Returns a width for all sources, and on a CPU the lower ones that save enough padding."""
        config = self.network.config
        longest = max(*lengths, self.usual_widths()[-1])
        *narrower, widest = self._widths_up_to(longest)
        widths = [widest]
        if self.platform != "cpu":
            return widths
        for width in reversed(narrower):
            fitting = sum(length <= width for length in lengths)
            saved_tokens = (widths[0] - width) * fitting
            if saved_tokens * config.layers * config.width**2 > _WORK_OF_A_COMPILATION:
                widths.insert(0, width)
        return widths

    def widths(self) -> list[int]:
        """Returns the widths of all buckets, ascending."""
        limit = self.source_limit
        if self._has_cache or self.fixed_rows:
            return program.wide_buckets(limit, self.statistics.source_length)
        # Each step is a pass over the whole sequence, so its length is to suit the device.
        step = devices.length_step(self.platform)
        padded = {padded_width(width, self.slot_count, step, limit) for width in program.BUCKETS}
        return sorted(padded | {limit})

    def usual_widths(self) -> list[int]:
        """Returns the widths that sources like those of training need."""
        return self._widths_up_to(self.statistics.source_length or self.source_limit)

    def _widths_up_to(self, length: int) -> list[int]:
        """Returns the widths up to the first one that this length fits."""
        widths = self.widths()
        return widths[: bisect.bisect_left(widths, length) + 1]

    def shape(self, rows: int, width: int) -> program.Shape:
        rows_per_turn = 1
        if self._has_cache:
            turns = _CPU_TURNS if self.platform == "cpu" else _ACCELERATOR_TURNS
            rows_per_turn = max(rows // turns, 1)
        return program.Shape(rows, rows_per_turn, self.narrower_widths(rows, width))

    def narrower_widths(self, rows: int, width: int) -> tuple[int, ...]:
        """Returns further widths that a bucket's program switches to when all its rows fit one.

        A chunk is sorted, so its rows are of like lengths. Each width takes time to compile, which
        only a bucket with sources for several rows repays.
        """
        if self.platform != "cpu":  # A GPU would wait for the host to choose among them.
            return ()
        is_wide = self.network.config.width >= _WIDE_ENCODER
        if self._has_cache:  # Its buckets are wide, and only the pass over a new source narrows.
            count = _MAX_WIDTHS_IN_A_BUCKET if is_wide else _WIDTHS_FOR_A_NARROW_ENCODER
            if width < _MIN_TOKENS_BETWEEN_WIDTHS * count:
                return ()
            return tuple(width * part // count for part in range(1, count))
        # A prediction with forms holds a function, which a `lax.switch` cannot return.
        if rows == 1 or self.fixed_rows or not is_wide or self.network.has_forms:
            return ()
        bucket_below = max((other for other in self.widths() if other < width), default=0)
        span = width - bucket_below
        count = min(_MAX_WIDTHS_IN_A_BUCKET, span)
        return tuple(bucket_below + span * part // count for part in range(1, count))

    @functools.cached_property
    def lanes(self) -> int:
        """Returns how many chunks run at once."""
        if self.batch_size or self.fixed_rows:  # These count all rows that are at work.
            return 1
        max_rows = self._max_rows(self.usual_widths()[-1])
        return min(devices.max_lanes(), max_rows // _MIN_ROWS_PER_LANE)

    def _max_rows(self, width: int) -> int:
        """Returns the most rows of all lanes together, so that many cores need no huge cache."""
        config = self.network.cache_config
        if config is None:  # Without a cache, a row keeps next to nothing between passes.
            return sys.maxsize
        entries = width + self.slot_count
        row_bytes = 2 * 4 * config.layers * config.width * entries  # keys and values, in float32
        return max(_CPU_CACHE_BYTES // row_bytes, _MIN_ROWS_PER_LANE)

    def lanes_and_rows(self, source_count: int, width: int) -> tuple[int, int]:
        """Returns among how many lanes a bucket is dealt out, and the rows of each."""
        if self.fixed_rows:
            return 1, self.fixed_rows
        min_examples = _MIN_EXAMPLES_PER_LANE if self._has_cache else 1
        lanes = min(max(source_count // min_examples, 1), self.lanes)
        rows = self._rows_per_device(math.ceil(source_count / lanes))
        if self.batch_size:
            return lanes, rows
        if self.platform != "cpu":
            if not (self.is_served or self.prefers_few_programs):
                return lanes, rows
            # An idle row costs an accelerator little, so two row counts serve for all.
            all_rows = self._rows_per_device(sys.maxsize)
            return lanes, all_rows if rows > _FEW_ROWS else min(_FEW_ROWS, all_rows)
        if self.prefers_few_programs and source_count < _EXAMPLES_FOR_ONE_ROW:
            return lanes, 1
        if self.is_served:
            busy_rows = default_rows(self.network, _EXAMPLES_OF_A_BUSY_SERVER, "cpu") // self.beams
            is_busy = source_count >= 0.75 * lanes * busy_rows
            rows = max(busy_rows, 1) if is_busy else 1
        rows_in_memory = self._max_rows(width) // (self.lanes * self.beams)
        return lanes, min(rows, _power_of_two_below(rows_in_memory))

    def _rows_per_device(self, source_count: int) -> int:
        """Returns the rows for a bucket. A small one gets a power of two, to keep programs few."""
        examples = math.ceil(source_count / devices.device_count())
        if self.batch_size:
            max_rows = math.ceil(self.batch_size / devices.device_count())
        else:
            max_rows = math.ceil(default_rows(self.network, examples, self.platform) / self.beams)
        return min(max_rows, power_of_two_above(examples))


def rounds(chunks: list[PlannedChunk], lanes: int) -> Iterator[list[PlannedChunk]]:
    """Groups the chunks that are run and recorded together: about a full one for each lane.

    A large bucket was cut into such rounds already. Here the small buckets fill rounds together.
    """
    if lanes == 1:
        for chunk in chunks:
            yield [chunk]
        return
    by_round = collections.defaultdict(list)
    load = 0.0  # in full chunks
    for chunk in chunks:
        by_round[load // lanes].append(chunk)
        load += len(chunk.members) / _chunk_size(chunk.rows)
    for in_round in by_round.values():
        # The largest go first, so that the lanes end at about the same time.
        yield sorted(in_round, key=lambda chunk: -len(chunk.members) * chunk.width)


def default_rows(network: Network, examples: int, platform: str) -> int:
    """Returns at most how many rows one device should set to work on this many examples."""
    if platform != "cpu":
        return 64 * devices.memory_scale() if network.cache_config else 32
    # A CPU pays in full for a row that idles. From a cache, rows share each reading of the weights.
    # So the rows grow with the examples, and the fewer tokens a row has in a pass, the more rows.
    if network.uncovers_token_by_token:  # two tokens a pass
        rows = max(min(8, examples // 2), min(32, examples // 12))
    elif network.cache_config:  # two blocks a pass
        rows = min(8, round(examples**0.5 / 1.5))
    else:  # the whole sequence
        rows = min(4, examples // 16)
    return _power_of_two_below(rows)


def default_drafts(rows: int, platform: str, statistics: DataStatistics) -> int:
    """Returns as many drafts as fit a pass that costs little more for them."""
    if platform == "cpu" and statistics.guessed_percent < _MIN_GUESSED_PERCENT_ON_CPUS:
        return 0
    tokens = _CPU_PASS_TOKENS if platform == "cpu" else _ACCELERATOR_PASS_TOKENS
    drafts = tokens // (2 * rows) - 1
    return min(max(drafts, 0), _MAX_DRAFTS)


def power_of_two_above(number: int) -> int:
    """Rounds up to a power of two."""
    return 1 << (number - 1).bit_length()


def _power_of_two_below(number: int) -> int:
    """Rounds down to a power of two, but not below 1."""
    return 1 << int(math.log2(max(number, 1)))


def _round_size(full_size: int, share_of_sources: float) -> int:
    """Returns how many sources a bucket runs at once, so that it does not run ahead of the rest."""
    in_a_stretch = share_of_sources * max(_STRETCH, full_size)
    least = _LEAST_SHARE_OF_A_FULL_ROUND * full_size
    return min(math.ceil(max(in_a_stretch, least)), full_size)


def _chunk_size(rows: int) -> int:
    return devices.device_count() * rows * EXAMPLES_PER_ROW
