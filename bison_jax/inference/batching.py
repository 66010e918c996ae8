"""From any number of sources to a few fixed shapes for the compiled loop, on all devices."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import numpy as np

from bison_jax.codec.answers import WRITE, choice_of
from bison_jax.data.batches import TokenIds, pad
from bison_jax.decoding.canvas import Canvas
from bison_jax.errors import RunError
from bison_jax.inference import program
from bison_jax.inference.journal import Journal
from bison_jax.inference.planning import EXAMPLES_PER_ROW, MANY_SLOTS, Plan, rounds, usual_drafts
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, runner
from bison_jax.text.codes import token_of

_TAIL = 8  # tokens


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
    finished: bool

    def first(self, count: int) -> "Output":
        kept = self.spelled_as(self.token_ids[:count])
        return kept._replace(score=sum(kept.log_probs), finished=False)

    def spelled_as(self, token_ids: list[int]) -> "Output":
        """A fixed answer is chosen in one step, whose probability its first token carries."""
        count = len(token_ids)
        order, log_probs = (
            (self.order + [0] * count)[:count],
            (self.log_probs + [0.0] * count)[:count],
        )
        return self._replace(token_ids=token_ids, order=order, log_probs=log_probs)


@dataclass(frozen=True)
class Decoder:
    plan: Plan
    params: Params
    journal: Journal | None = None

    def decode(
        self, jobs: Sequence[Job], on_done: Callable[[int], object] = int
    ) -> Iterator[list[Output]]:
        """Each job's outputs, the best first, as soon as those of the jobs before it are there.

        `on_done` is told each time that so many more jobs are finished, in whatever order.
        """
        needed = max([self.plan.demand.controls.min_length + 1, *(len(x.template) for x in jobs)])
        found = replace(self, plan=self.plan.with_room(needed))._hypotheses(jobs, on_done)
        return (outputs[: self.plan.demand.controls.best] for outputs in found)

    def _hypotheses(
        self, jobs: Sequence[Job], on_done: Callable[[int], object] = int
    ) -> Iterator[list[Output]]:
        chunks = self.plan.chunks([len(job.source) for job in jobs])
        if devices.compiles_ahead():
            self._compile([(chunk.rows, chunk.width) for chunk in chunks])
        ready, due = dict[int, list[Output]](), 0
        for some in rounds(chunks, self.plan.lanes):
            filled = [([jobs[i] for i in members], rows, width) for members, rows, width in some]
            work = functools.partial(self._to_their_ends, filled)
            found = self.journal.result(repr(filled).encode(), work) if self.journal else work()
            members = (index for chunk in some for index in chunk.members)
            for index, outputs in zip(members, found, strict=True):
                ready[index] = list(itertools.starmap(Output, outputs))
            on_done(len(found))
            while due in ready:
                yield ready.pop(due)
                due += 1

    def warm_up(self, most_sources: int) -> None:
        """Compiles every program for up to so many sources like those of training."""
        calls = itertools.product(range(1, most_sources + 1), self.plan.usual_widths())
        shapes = list({(self.plan.parts_and_rows(*call)[1], call[1]) for call in calls})
        self._compile(shapes)  # Meanwhile the devices are free for other threads.
        self._decode_chunks([([], rows, width) for rows, width in shapes])

    def call(self, jobs: list[Job], rows: int, width: int, device_count: int) -> runner.Call:
        """The devices take the jobs in turn."""
        demand, size = self.plan.demand.within(self.plan.slot_count), rows * EXAMPLES_PER_ROW

        def chunk(own: list[Job]) -> program.Chunk[np.ndarray]:
            templates = pad([job.template for job in own], size, demand.plain.slot_count)
            return program.Chunk(
                sources=pad([job.source for job in own], size, width),
                seeds=pad([job.seed for job in own], size, 2).ids.view(np.uint32),
                real_count=np.array([len(own)], np.int32),
                templates=templates if demand.has_templates else None,
            )

        chunks = (chunk(jobs[number::device_count]) for number in range(device_count))
        return runner.Call(
            program.decode_chunk,
            static=(self.plan.network, self.plan.shape(rows, width)),
            shared=(self.params, demand.search(usual_drafts(rows, self.plan.platform))),
            examples=jax.tree.map(lambda *parts: np.concatenate(parts), *chunks),
        )

    def _to_their_ends(self, chunks: list[tuple[list[Job], int, int]]) -> list[list[Output]]:
        """Those that loop are written again with a ban, and those that lack slots with more."""
        plan, found = self.plan, self._decode_chunks(chunks)
        jobs = [job for some, _, _ in chunks for job in some]

        def again(indices: list[int], plan: Plan) -> Iterator[tuple[int, list[Output]]]:
            plan = replace(plan, is_frugal=True).with_room(plan.demand.controls.min_length + 1)
            decoder = Decoder(plan, self.params)
            return zip(indices, decoder._hypotheses([jobs[i] for i in indices]), strict=True)

        is_last, looping = plan.slot_count >= plan.demand.plain.length, []
        # Thousands of slots more would only prolong a loop.
        if plan.demand.tries_again and (is_last or plan.slot_count >= MANY_SLOTS):
            looping = [i for i, job in enumerate(jobs) if _loops(found[i][0], job.source)]
        short = [i for i, outputs in enumerate(found) if not all(x.finished for x in outputs)]
        if short := [] if is_last else sorted({*short} - {*looping}):
            for i, outputs in again(short, plan.with_room(plan.slot_count + 1)):
                found[i] = outputs
        if looping:
            banning = plan.demand.without_repeats(plan.slot_count)
            for i, outputs in again(looping, replace(plan, demand=banning, slots_needed=0)):
                found[i] = outputs if outputs[0].finished else found[i]
        return found

    def _decode_chunks(self, chunks: list[tuple[list[Job], int, int]]) -> list[list[Output]]:
        """Of each chunk's jobs in turn."""
        if self.plan.lanes > 1:
            self._compile([(rows, width) for _, rows, width in chunks])
        count = devices.device_count()
        found = runner.run([self.call(*chunk, count) for chunk in chunks], self.plan.lanes)
        outputs = []
        for (jobs, rows, _), canvases in zip(chunks, found, strict=True):
            for index in range(len(jobs)):
                place = index % count * rows * EXAMPLES_PER_ROW + index // count
                outputs.append(self._outputs(Canvas(*(x[place] for x in canvases))))
        return outputs

    def _compile(self, shapes: list[tuple[int, int]]) -> None:
        """The programs for these rows and widths, side by side and each once."""
        if len(shapes) > 1:
            runner.compile_ahead(self.call([], *x, devices.device_count()) for x in set(shapes))

    def _outputs(self, found: Canvas) -> list[Output]:
        canvases = map(Canvas, *found) if found.length.ndim else [found]
        return [self._output(canvas) for canvas in canvases if canvas.length >= 0]

    def _output(self, canvas: Canvas) -> Output:
        demand = self.plan.demand
        token_ids, order, log_probs = (x[: canvas.length].tolist() for x in canvas[:3])
        score = float(canvas.log_probs[: canvas.length + 1].sum())
        if not math.isfinite(score):
            raise RunError("The model gives probabilities that are not finite. Check its weights.")
        is_closed = demand.plain.rules.special.sep in canvas.slot_ids[canvas.length :][:1]
        finished = is_closed or demand.has_templates or choice_of(token_ids) != WRITE
        return Output(token_ids, order, log_probs, int(canvas.steps), score, finished)


def _loops(output: Output, source: TokenIds) -> bool:
    """Whether it has no end, and its last tokens recur more often than the source's do."""

    def count(codes: TokenIds) -> int:
        tokens, tail = list(map(token_of, codes)), list(map(token_of, output.token_ids[-_TAIL:]))
        return sum(tokens[start : start + _TAIL] == tail for start in range(len(tokens)))

    return not output.finished and count(output.token_ids) > max(count(source), 1)
