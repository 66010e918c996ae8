"""From any number of sources to a few fixed shapes for the compiled loop, on all devices."""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bison_jax.data.batches import Padded, TokenIds, pad, padded_width
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.errors import RunError
from bison_jax.inference import program
from bison_jax.inference.journal import Journal
from bison_jax.kinds.base import Network
from bison_jax.models.layers import Params
from bison_jax.runtime import devices

# Rows stand idle while a chunk's last examples finish. Long chunks make that rare.
_EXAMPLES_PER_ROW = 32
_CPU_PASS_TOKENS, _ACCELERATOR_PASS_TOKENS = 16, 256
_MOST_DRAFTS = 7


class Job(NamedTuple):
    source: TokenIds
    seed: TokenIds = ()  # two words to sample with
    template: TokenIds = ()


class Output(NamedTuple):
    token_ids: list[int]
    order: list[int]
    log_probs: list[float]
    steps: int
    score: float  # the sum of the log-probabilities, with the closing token's


@dataclass(frozen=True)
class Decoder:
    network: Network
    params: Params  # replicated
    options: Options
    source_limit: int
    journal: Journal | None = None

    def decode(self, jobs: Sequence[Job]) -> Iterator[tuple[int, list[Output]]]:
        """Each job's index and outputs, the best first, as they get ready."""
        widths, buckets = self._widths(), collections.defaultdict(list)
        for index, job in enumerate(jobs):
            buckets[next(width for width in widths if width >= len(job.source))].append(index)
        chunks = []
        for width, members in buckets.items():
            rows = self._rows_per_device(len(members))
            size = devices.device_count() * rows * _EXAMPLES_PER_ROW
            chunks += [(members[i : i + size], rows, width) for i in range(0, len(members), size)]
        self._compile({(rows, width) for _, rows, width in chunks})
        for members, rows, width in sorted(chunks):  # The earliest jobs come first.
            # Long sources tend to have long outputs. Begun last, they would keep other rows idle.
            members.sort(key=lambda index: -len(jobs[index].source))
            some = [jobs[index] for index in members]
            work = functools.partial(self._decode_chunk, some, rows, width)
            key = repr((some, rows, width)).encode() if self.journal else b""
            found = self.journal.result(key, work) if self.journal else work()
            for index, outputs in zip(members, found, strict=True):
                yield index, list(itertools.starmap(Output, outputs))

    def _decode_chunk(self, jobs: list[Job], rows: int, width: int) -> list[list[Output]]:
        count = devices.device_count()
        drafts = self._run([jobs[device::count] for device in range(count)], rows, width)
        places = (divmod(index, count) for index in range(len(jobs)))
        return [self._outputs(Draft(*(x[device, i] for x in drafts))) for i, device in places]

    def warm_up(self, most_sources: int) -> None:
        """Compiles every program that a call with up to so many sources could need."""
        row_counts = set(map(self._rows_per_device, range(1, most_sources + 1)))
        shapes = set(itertools.product(row_counts, self._widths()))
        self._compile(shapes)
        for shape in shapes:
            self._run([[]] * devices.device_count(), *shape)

    def _compile(self, shapes: set[tuple[int, int]]) -> None:
        """The programs for these rows and widths, where that is quicker than one by one."""
        if len(shapes) > 1 and devices.compiles_ahead():
            empty: list[list[Job]] = [[]] * devices.device_count()
            devices.compile_side_by_side(self._call(empty, *shape) for shape in shapes)

    def _run(self, shares: list[list[Job]], rows: int, width: int) -> Draft:
        run, inputs = self._call(shares, rows, width)
        with devices.LOCK:
            return jax.device_get(run(*inputs))

    def _call(
        self, shares: list[list[Job]], rows: int, width: int
    ) -> tuple[Callable[..., Draft], tuple[Any, ...]]:
        chunks = (make_chunk(share, rows, width, self.options) for share in shares)
        options = with_drafts(self.options, self.network, rows, devices.platform())
        inputs = jax.tree.map(lambda *x: np.stack(x), *((chunk, options) for chunk in chunks))
        return _compiled(self.network, rows, jax.tree.structure(options)), (self.params, *inputs)

    def _outputs(self, found: Draft) -> list[Output]:
        drafts = map(Draft, *found) if found.length.ndim else [found]
        return [_output(draft) for draft in drafts if draft.length >= 0][: self.options.best]

    def _widths(self) -> list[int]:
        limit, slot_count = self.source_limit, len(self.options.slot_ids)
        if self.network.cache_config:
            return program.wide_buckets(limit)
        # Each step is a whole pass, so its length is to suit the device.
        step = devices.length_step(devices.platform())
        return sorted({limit, *(padded_width(w, slot_count, step, limit) for w in program.BUCKETS)})

    def _rows_per_device(self, source_count: int) -> int:
        return rows_per_device(self.network, self.options, source_count)


def rows_per_device(network: Network, options: Options, source_count: int) -> int:
    """A few sources get fewer rows: a power of two, to keep the number of programs small."""
    examples = math.ceil(source_count / devices.device_count())
    most = math.ceil((options.batch_size or 0) / devices.device_count())
    usual = default_rows(network, examples, devices.platform())
    most = most or math.ceil(usual / options.beams)
    return min(most, 1 << (examples - 1).bit_length())


def default_rows(network: Network, examples: int, platform: str) -> int:
    """At most how many rows one device should set to work on so many examples."""
    if platform != "cpu":
        return 64 if network.cache_config else 32
    # A CPU pays in full for a row that idles. From a cache, rows share each reading of the weights.
    if network.verifies_drafts:  # A row is then only two tokens a pass, so it idles cheaply.
        rows = max(min(8, examples // 2), min(32, examples // 12))
    elif network.cache_config:
        rows = min(8, round(examples**0.5 / 1.5))
    else:
        rows = min(4, examples // 16)
    return 1 << int(math.log2(rows or 1))


def with_drafts(options: Options, network: Network, rows: int, platform: str) -> Options:
    """Unless the user has chosen: as many guesses as fit a pass that costs little more for them."""
    drafts = options.drafts
    if options.chooses_drafts:
        tokens = _CPU_PASS_TOKENS if platform == "cpu" else _ACCELERATOR_PASS_TOKENS
        drafts = int(np.clip(tokens // (2 * rows) - 1, 0, _MOST_DRAFTS))
    return replace(options, drafts=drafts, guide=options.guide if drafts else None)


def make_chunk(jobs: list[Job], rows: int, width: int, options: Options) -> program.Chunk:
    size = rows * _EXAMPLES_PER_ROW
    sources = pad([job.source for job in jobs], size, width)
    seeds = pad([job.seed for job in jobs], size, 2)
    chunk = program.Chunk(sources, seeds.ids.view(np.uint32), np.array(len(jobs), np.int32))
    if not options.has_templates:
        return chunk
    ids, lengths = pad([job.template for job in jobs], size, len(options.slot_ids))
    ids[np.arange(ids.shape[1]) >= lengths[:, None]] = options.special.mask
    return chunk._replace(templates=Padded(ids, lengths))


def _output(draft: Draft) -> Output:
    token_ids, order, log_probs = (x[: draft.length].tolist() for x in draft[:3])
    score = float(draft.log_probs[: draft.length + 1].sum())
    if not math.isfinite(score):
        raise RunError("The model gives probabilities that are not finite. Check its weights.")
    return Output(token_ids, order, log_probs, int(draft.steps), score)


@functools.lru_cache(maxsize=256)
def _compiled(network: Network, rows: int, options: Hashable) -> Callable[..., Draft]:
    """`options` is only part of the key, so that programs that are no longer used are freed."""
    function = functools.partial(program.decode_chunk, network=network, row_count=rows)
    return devices.map_devices(function)
