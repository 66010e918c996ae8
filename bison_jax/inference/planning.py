"""How sources are shared out: into buckets by length, chunks, lanes and rows.

A chunk is what one run of the compiled loop works through. A lane runs one chunk at a time.
"""

import bisect
import collections
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.batches import padded_width
from bison_jax.inference import program
from bison_jax.inference.demand import Demand
from bison_jax.method.network import Network
from bison_jax.runtime import devices

# Rows stand idle while a chunk's last examples finish. Long chunks make that rare.
EXAMPLES_PER_ROW = 32
_CPU_PASS_TOKENS, _ACCELERATOR_PASS_TOKENS = 16, 256
_MOST_DRAFTS = 7
_CPU_CACHE_BYTES, _FEWEST_ROWS = 2**30, 8
_CACHED_LANE_EXAMPLES = 16  # Fewer do better in one lane, where they share each pass.
_SLOT_STEP, MANY_SLOTS = 16, 512
_SERVED_EXAMPLES = 64
_WORTH_A_WIDTH = 1e10  # tokens x layers x width², which take a CPU as long as compiling does
_MOST_WIDTHS = 4  # in one bucket
_WIDE = 512  # A narrower encoder runs its padding in less time than a width takes to compile.
# In so many turns all rows take new sources. A CPU pays for a row that waits for its turn, and an
# accelerator for a pass over a few sources about as much as for one over many.
_CPU_TURNS, _ACCELERATOR_TURNS = 16, 4


class Share(NamedTuple):
    """The jobs of one chunk, and its shape."""

    members: list[int]  # the jobs' indices
    rows: int  # on each device
    width: int


@dataclass(frozen=True)
class Plan:
    network: Network
    demand: Demand
    source_limit: int
    fixed_rows: int | None = None  # on each device, however many sources there are
    platform: str = field(default_factory=devices.platform)
    statistics: DataStatistics = field(default_factory=DataStatistics)
    slots_needed: int = 0
    is_served: bool = False  # Then a CPU has only two row counts, and so few programs.
    # For work that takes less time than several programs would to compile: scoring during a run,
    # and second tries. Sources then share few widths, and a few take their turns in one row.
    is_frugal: bool = False

    @functools.cached_property
    def slot_count(self) -> int:
        """The program's. Token by token, fewer slots give the same outputs as far as they go."""
        limit, usual = self.demand.plain.slot_count, self.statistics.target_length
        if not (usual and self.network.verifies_drafts):
            return limit
        counts = (usual + -usual % _SLOT_STEP, *(MANY_SLOTS << n for n in range(4)), limit)
        return min(next((count for count in counts if count >= self.slots_needed), limit), limit)

    def with_room(self, slots: int) -> "Plan":
        return self if slots <= self.slot_count else replace(self, slots_needed=slots)

    def chunks(self, lengths: list[int]) -> list[Share]:
        """Those with the earliest jobs come first."""
        widths, buckets, chunks = self.widths(), collections.defaultdict(list), []
        if lengths and self.is_frugal and self.network.cache_config:
            widths = self._worth_compiling(lengths)
        for index, length in enumerate(lengths):
            buckets[next(width for width in widths if width >= length)].append(index)
        for width, members in buckets.items():
            parts, rows = self.parts_and_rows(len(members), width)
            size = parts * _chunk_size(rows)
            for start in range(0, len(members), size):
                # Long sources tend to have long outputs. Begun last, they would keep rows idle.
                some = sorted(members[start : start + size], key=lambda index: -lengths[index])
                chunks += [Share(some[i::parts], rows, width) for i in range(parts)[: len(some)]]
        return sorted(chunks, key=lambda chunk: min(chunk.members))

    def _worth_compiling(self, lengths: list[int]) -> list[int]:
        """A width for all sources, and on a CPU those below it that save enough padding."""
        config, most = self.network.config, max(*lengths, self.usual_widths()[-1])
        *narrower, widest = self._widths_up_to(most)
        kept = [widest]
        for width in reversed(narrower) if self.platform == "cpu" else ():
            saved = (kept[0] - width) * sum(length <= width for length in lengths)
            if saved * config.layers * config.width**2 > _WORTH_A_WIDTH:
                kept.insert(0, width)
        return kept

    def widths(self) -> list[int]:
        limit, slot_count = self.source_limit, self.slot_count
        if self.network.cache_config or self.fixed_rows:
            return program.wide_buckets(limit, self.statistics.source_length)
        # Each step is a whole pass, so its length is to suit the device.
        step = devices.length_step(self.platform)
        return sorted({limit, *(padded_width(w, slot_count, step, limit) for w in program.BUCKETS)})

    def usual_widths(self) -> list[int]:
        """For sources like those of training."""
        return self._widths_up_to(self.statistics.source_length or self.source_limit)

    def _widths_up_to(self, length: int) -> list[int]:
        """The last is the first that this length fits."""
        widths = self.widths()
        return widths[: bisect.bisect_left(widths, length) + 1]

    def shape(self, rows: int, width: int) -> program.Shape:
        parts = _CPU_TURNS if self.platform == "cpu" else _ACCELERATOR_TURNS
        at_once = max(rows // parts, 1) if self.network.cache_config else 1
        return program.Shape(rows, at_once, self.narrower(rows, width))

    def narrower(self, rows: int, width: int) -> tuple[int, ...]:
        """Further widths within a bucket. A chunk is sorted, so its rows are of like lengths.

        Each takes time to compile, which only a bucket with sources for several rows repays.
        """
        if self.platform != "cpu":  # A GPU would wait for the host to choose among them.
            return ()
        is_costly = self.network.config.width >= _WIDE
        if self.network.cache_config:  # Its buckets are wide, and only a new source's pass narrows.
            parts = _MOST_WIDTHS if is_costly else 2
            return tuple(width * part // parts for part in range(1, parts) if width >= 8 * parts)
        is_costly &= not self.network.has_forms  # Such a prediction cannot leave a branch.
        if rows == 1 or self.fixed_rows or not is_costly:
            return ()
        floor = max((x for x in self.widths() if x < width), default=0)
        count = min(_MOST_WIDTHS, width - floor)
        return tuple(floor + (width - floor) * part // count for part in range(1, count))

    @functools.cached_property
    def lanes(self) -> int:
        """How many chunks run at once. A batch size that the user gives counts all rows."""
        if self.demand.batch_size or self.fixed_rows:
            return 1
        return min(devices.most_lanes(), self._most_rows(self.usual_widths()[-1]) // _FEWEST_ROWS)

    def _most_rows(self, width: int) -> int:
        """Of all lanes together, so that a CPU's caches stay small however many cores it has."""
        config, entries = self.network.cache_config, width + self.slot_count
        row_bytes = 2 * 4 * config.layers * config.width * entries if config else 1
        return max(_CPU_CACHE_BYTES // row_bytes, _FEWEST_ROWS)

    def parts_and_rows(self, source_count: int, width: int) -> tuple[int, int]:
        """Among how many lanes a bucket is dealt out, and the rows of each."""
        if self.fixed_rows:
            return 1, self.fixed_rows
        filled = source_count // (_CACHED_LANE_EXAMPLES if self.network.cache_config else 1)
        parts = min(max(filled, 1), self.lanes)
        rows = self._rows_per_device(math.ceil(source_count / parts))
        if self.demand.batch_size or self.platform != "cpu":
            return parts, rows
        if self.is_frugal and source_count < _CACHED_LANE_EXAMPLES:
            return parts, 1
        if self.is_served:
            most = default_rows(self.network, _SERVED_EXAMPLES, "cpu") // self.demand.controls.beams
            rows = max(most, 1) if 4 * source_count >= 3 * parts * most else 1
        most = max(self._most_rows(width) // (self.lanes * self.demand.controls.beams), 1)
        return parts, min(rows, 1 << int(math.log2(most)))

    def _rows_per_device(self, source_count: int) -> int:
        """A few sources get fewer rows: a power of two, to keep the number of programs small."""
        examples = math.ceil(source_count / devices.device_count())
        if self.demand.batch_size:
            most = math.ceil(self.demand.batch_size / devices.device_count())
        else:
            usual = default_rows(self.network, examples, self.platform)
            most = math.ceil(usual / self.demand.controls.beams)
        return min(most, 1 << (examples - 1).bit_length())


def _chunk_size(rows: int) -> int:
    return devices.device_count() * rows * EXAMPLES_PER_ROW


def rounds(chunks: list[Share], lanes: int) -> Iterator[list[Share]]:
    """Chunks that are run and recorded together: about a full one for each lane."""
    if lanes == 1:
        yield from ([chunk] for chunk in chunks)
        return
    loads = itertools.accumulate((len(x.members) / _chunk_size(x.rows) for x in chunks), initial=0)
    for _, some in itertools.groupby(zip(loads, chunks, strict=False), lambda x: x[0] // lanes):
        # The largest first, so that the lanes end at about the same time.
        yield sorted((chunk for _, chunk in some), key=lambda x: -len(x.members) * x.width)


def default_rows(network: Network, examples: int, platform: str) -> int:
    """At most how many rows one device should set to work on so many examples."""
    if platform != "cpu":
        return 64 * devices.memory_scale() if network.cache_config else 32
    # A CPU pays in full for a row that idles. From a cache, rows share each reading of the weights.
    if network.verifies_drafts:  # A row is then only two tokens a pass, so it idles cheaply.
        rows = max(min(8, examples // 2), min(32, examples // 12))
    elif network.cache_config:
        rows = min(8, round(examples**0.5 / 1.5))
    else:
        rows = min(4, examples // 16)
    return 1 << int(math.log2(rows or 1))


def usual_drafts(rows: int, platform: str) -> int:
    """As many guesses as fit a pass that costs little more for them."""
    tokens = _CPU_PASS_TOKENS if platform == "cpu" else _ACCELERATOR_PASS_TOKENS
    return min(max(tokens // (2 * rows) - 1, 0), _MOST_DRAFTS)
