"""From any number of sources to a few fixed shapes for the compiled loop, on all devices."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from bison_jax.data.batches import Padded, TokenIds, pad
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.errors import RunError
from bison_jax.inference import program
from bison_jax.inference.journal import Journal
from bison_jax.inference.planning import EXAMPLES_PER_ROW, Plan, rounds, with_drafts
from bison_jax.kinds.base import Network
from bison_jax.models.layers import Params
from bison_jax.runtime import devices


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
        chunks = self._plan.chunks([len(job.source) for job in jobs])
        if devices.compiles_ahead():
            self._compile([(chunk.rows, chunk.width) for chunk in chunks])
        for some in rounds(chunks, self._plan.lanes):
            filled = [([jobs[i] for i in members], rows, width) for members, rows, width in some]
            work = functools.partial(self._decode_chunks, filled)
            found = self.journal.result(repr(filled).encode(), work) if self.journal else work()
            members = (index for chunk in some for index in chunk.members)
            for index, outputs in zip(members, found, strict=True):
                yield index, list(itertools.starmap(Output, outputs))

    def warm_up(self, most_sources: int) -> None:
        """Compiles every program that a call with up to so many sources could need."""
        row_counts = {self._plan.parts_and_rows(count)[1] for count in range(1, most_sources + 1)}
        shapes = list(itertools.product(row_counts, self._plan.widths()))
        if devices.compiles_ahead():
            self._compile(shapes)
        self._decode_chunks([([], rows, width) for rows, width in shapes])

    def _decode_chunks(self, chunks: list[tuple[list[Job], int, int]]) -> list[list[Output]]:
        """Of each chunk's jobs in turn."""
        if self._plan.lanes > 1:
            self._compile([(rows, width) for _, rows, width in chunks])
        found = devices.run_in_lanes([self._call(*chunk) for chunk in chunks], self._plan.lanes)
        count = devices.device_count()
        return [
            self._outputs(Draft(*(x[index % count, index // count] for x in drafts)))
            for (jobs, *_), drafts in zip(chunks, found, strict=True)
            for index in range(len(jobs))
        ]

    def _compile(self, shapes: list[tuple[int, int]]) -> None:
        """The programs for these rows and widths, side by side and each once."""
        if len(shapes) > 1:
            devices.compile_side_by_side(self._call([], *shape) for shape in set(shapes))

    def _call(self, jobs: list[Job], rows: int, width: int) -> devices.Call:
        count = devices.device_count()
        chunks = (make_chunk(jobs[x::count], rows, width, self.options) for x in range(count))
        options = with_drafts(self.options, self.network, rows, devices.platform())
        inputs = jax.tree.map(lambda *x: np.stack(x), *((chunk, options) for chunk in chunks))
        narrower = self._plan.narrower(rows, width)
        compiled = _compiled(self.network, rows, narrower, jax.tree.structure(options))
        return compiled, (self.params, *inputs)

    def _outputs(self, found: Draft) -> list[Output]:
        drafts = map(Draft, *found) if found.length.ndim else [found]
        return [_output(draft) for draft in drafts if draft.length >= 0][: self.options.best]

    @property
    def _plan(self) -> Plan:
        return Plan(self.network, self.options, self.source_limit)


def make_chunk(jobs: list[Job], rows: int, width: int, options: Options) -> program.Chunk:
    size = rows * EXAMPLES_PER_ROW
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
def _compiled(
    network: Network, rows: int, narrower: tuple[int, ...], options: Hashable
) -> Callable[..., Draft]:
    """`options` is only part of the key, so that programs that are no longer used are freed."""
    return devices.map_devices(
        functools.partial(program.decode_chunk, network=network, row_count=rows, narrower=narrower)
    )
