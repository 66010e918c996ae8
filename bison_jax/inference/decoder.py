"""The decoder runs jobs through the compiled loop, in the chunks of its plan and on all devices."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from bison_jax.codec.answers import WRITE, choice_of
from bison_jax.data.batches import pad
from bison_jax.decoding.canvas import Canvas
from bison_jax.errors import RunError
from bison_jax.inference import planning, program
from bison_jax.inference.familiarity import Familiarity
from bison_jax.inference.jobs import Job, Output
from bison_jax.inference.journal import Journal
from bison_jax.inference.planning import EXAMPLES_PER_ROW, Plan, PlannedChunk
from bison_jax.inference.request import DecodeRequest
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, runner

# It is told each time that this many more jobs are finished, in whatever order.
OnDone = Callable[[int], object]


class JobChunk(NamedTuple):
    jobs: list[Job]
    rows: int  # on each device
    width: int


# It returns the outputs for each job of the chunks in turn, as `Decoder.run_chunks` does.
RunRound = Callable[["Decoder", list[JobChunk]], list[list[Output]]]


@dataclass(frozen=True)
class Decoder:
    request: DecodeRequest
    plan: Plan
    params: Params
    journal: Journal | None = None
    familiarity: Familiarity | None = None
    before_round: Callable[[], None] | None = None  # It may raise, to stop work that nobody wants.

    def with_plan(self, **changes: Any) -> "Decoder":
        return replace(self, plan=replace(self.plan, **changes))

    def with_request(self, request: DecodeRequest) -> "Decoder":
        """Returns a decoder for another request, whose plan has its slots and its beams."""
        plan = replace(self.plan, slot_limit=request.slot_count, beams=request.controls.beams)
        return replace(self, request=request, plan=plan)

    def with_room(self, slots: int) -> "Decoder":
        return replace(self, plan=self.plan.with_room(slots))

    def decode(self, jobs: Sequence[Job]) -> Iterator[list[Output]]:
        """Yields each job's outputs, the best first. No job gets a second try."""
        for outputs in self.in_rounds(jobs, Decoder.run_chunks):
            yield outputs[: self.request.controls.best]

    def in_rounds(
        self, jobs: Sequence[Job], run_round: RunRound, on_done: OnDone | None = None
    ) -> Iterator[list[Output]]:
        """Yields all hypotheses of each job, as soon as the jobs before it are finished too."""
        longest_template = max((len(job.template) for job in jobs), default=0)
        decoder = self.with_room(max(self.request.controls.min_length + 1, longest_template))
        planned = decoder.plan.chunks([len(job.source) for job in jobs])
        if devices.compiles_ahead() and len(planned) > 1:
            runner.compile_ahead(decoder.empty_calls(planned))

        finished: dict[int, list[Output]] = {}
        next_index = 0
        for in_round in planning.rounds(planned, decoder.plan.lanes):
            if self.before_round:
                self.before_round()
            indices = []
            chunks = []
            for members, rows, width in in_round:
                indices += members
                chunks.append(JobChunk([jobs[index] for index in members], rows, width))
            finished.update(zip(indices, decoder._recorded(run_round, chunks), strict=True))
            if on_done:
                on_done(len(indices))
            while next_index in finished:
                yield finished.pop(next_index)
                next_index += 1

    def _recorded(self, run_round: RunRound, chunks: list[JobChunk]) -> list[list[Output]]:
        """Runs a round, unless the journal of a stopped command has its outputs."""
        if self.journal is None:
            return run_round(self, chunks)
        work = functools.partial(run_round, self, chunks)
        recorded = self.journal.result(repr(chunks).encode(), work)
        return [[Output(*fields) for fields in outputs] for outputs in recorded]

    def run_chunks(self, chunks: list[JobChunk]) -> list[list[Output]]:
        """Runs the chunks side by side, and returns the hypotheses for each of their jobs."""
        outputs = []
        for canvas, source_mean in self._run(chunks, writes=True):
            is_unfamiliar = bool(self.familiarity and self.familiarity.is_unfamiliar(source_mean))
            hypotheses = self._hypotheses(canvas)
            outputs.append([each._replace(is_unfamiliar=is_unfamiliar) for each in hypotheses])
        return outputs

    def source_states(self, jobs: Sequence[Job]) -> np.ndarray:
        """Returns the mean state [jobs, H] of each source. It uses the programs that decode."""
        planned = self.plan.chunks([len(job.source) for job in jobs])
        chunks = [
            JobChunk([jobs[i] for i in members], rows, width) for members, rows, width in planned
        ]
        indices = [index for chunk in planned for index in chunk.members]
        states = np.zeros((len(jobs), self.plan.network.config.width), np.float32)
        for index, (_, source_mean) in zip(indices, self._run(chunks, writes=False), strict=True):
            states[index] = source_mean
        return states

    def _run(self, chunks: list[JobChunk], writes: bool) -> Iterator[tuple[Canvas, Any]]:
        """Yields the canvas of each job, and its source's mean state or None."""
        if self.plan.lanes > 1 and len(chunks) > 1:  # Else two lanes might compile one program.
            runner.compile_ahead(self.empty_calls(chunks))
        device_count = devices.device_count()
        calls = [self.call(chunk, device_count, writes) for chunk in chunks]
        results = runner.run(calls, self.plan.lanes)

        for chunk, (canvases, means) in zip(chunks, results, strict=True):
            for index in range(len(chunk.jobs)):
                # The devices took the jobs in turn, and their results stand one after another.
                turn, device = divmod(index, device_count)
                place = device * chunk.rows * EXAMPLES_PER_ROW + turn
                canvas = Canvas(*(array[place] for array in canvases))
                yield canvas, None if means is None else means[place]

    def usual_shapes(self, max_sources: int) -> list[tuple[int, int]]:
        """Returns the rows and widths that up to this many sources like those of training need."""
        shapes = set()
        for width in self.plan.usual_widths():
            for source_count in range(1, max_sources + 1):
                _, rows = self.plan.lanes_and_rows(source_count, width)
                shapes.add((rows, width))
        return sorted(shapes)

    def warm_up(self, shapes: list[tuple[int, int]]) -> None:
        """Compiles the programs for these rows and widths, and runs each once."""
        chunks = [JobChunk([], rows, width) for rows, width in shapes]
        # Meanwhile the devices are free for other threads.
        runner.compile_ahead(self.empty_calls(chunks))
        self.run_chunks(chunks)

    def call(self, chunk: JobChunk, device_count: int, writes: bool = True) -> runner.Call:
        """Returns the program for a chunk, with its arrays. The devices take the jobs in turn."""
        request = self.request.with_slots(self.plan.slot_count)
        size = chunk.rows * EXAMPLES_PER_ROW

        def as_arrays(jobs: list[Job]) -> program.Chunk[np.ndarray]:
            templates = None
            if request.has_templates:
                templates = pad([job.template for job in jobs], size, request.slot_count)
            return program.Chunk(
                sources=pad([job.source for job in jobs], size, chunk.width),
                seeds=pad([job.seed for job in jobs], size, 2).ids.view(np.uint32),
                real_count=np.array([len(jobs)], np.int32),
                writes=np.array([writes]),
                templates=templates,
            )

        by_device = [as_arrays(chunk.jobs[device::device_count]) for device in range(device_count)]
        drafts = planning.default_drafts(chunk.rows, self.plan.platform, self.plan.statistics)
        search = request.search(drafts)
        return runner.Call(
            program.decode_chunk,
            static=(self.plan.network, self.plan.shape(chunk.rows, chunk.width)),
            shared=(self.params, search),
            examples=jax.tree.map(lambda *parts: np.concatenate(parts), *by_device),
        )

    def empty_calls(self, chunks: Sequence[JobChunk | PlannedChunk]) -> list[runner.Call]:
        """Returns a call without jobs for each program that these chunks need."""
        shapes = sorted({(chunk.rows, chunk.width) for chunk in chunks})
        device_count = devices.device_count()
        return [self.call(JobChunk([], rows, width), device_count) for rows, width in shapes]

    def _hypotheses(self, canvas: Canvas) -> list[Output]:
        """Reads one job's canvas. Beam search adds an axis, and marks unused beams by length -1."""
        has_beams = canvas.length.ndim > 0
        if not has_beams:
            return [self._output(canvas)]
        beams = [Canvas(*arrays) for arrays in zip(*canvas, strict=True)]
        return [self._output(beam) for beam in beams if beam.length >= 0]

    def _output(self, canvas: Canvas) -> Output:
        length = canvas.length
        score = float(canvas.log_probs[: length + 1].sum())
        if not math.isfinite(score):
            raise RunError("The model gives probabilities that are not finite. Check its weights.")
        token_ids = canvas.slot_ids[:length].tolist()
        is_closed = self.request.rules.special.sep in canvas.slot_ids[length : length + 1]
        is_fixed_answer = choice_of(token_ids) != WRITE
        return Output(
            token_ids=token_ids,
            order=canvas.order[:length].tolist(),
            log_probs=canvas.log_probs[:length].tolist(),
            steps=int(canvas.steps),
            score=score,
            finished=is_closed or self.request.has_templates or is_fixed_answer,
        )
