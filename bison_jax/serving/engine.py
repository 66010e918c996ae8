"""The engine checks each request against the limits, and has the model serve them in batches."""

import asyncio
import contextlib
import functools
import json
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.documents import Document
from bison_jax.inference.generation import Generation
from bison_jax.inference.likelihood import Likelihood, likelihoods
from bison_jax.inference.model import Model
from bison_jax.runtime import allocator
from bison_jax.serving import limits
from bison_jax.serving.batcher import Batcher, Ticket
from bison_jax.serving.fallback import Fallback
from bison_jax.text import fields

_SCORING_ROWS = 4  # on each device. A fixed number needs only one program for each width.


class Engine:
    def __init__(
        self, model: Model, defaults: dict[str, Any], fallback: Fallback | None = None
    ) -> None:
        """The `defaults` are arguments of `generate`, from whoever starts the server."""
        self.model = model
        self.fallback = fallback
        self._defaults = defaults
        self._default_decoder = self._new_decoder({})  # A mistake in them shows at once.
        self._batcher = Batcher(self._default_decoder.plan.lanes)

    @contextlib.contextmanager
    def warming_up(self) -> Iterator[None]:
        """Compiles the programs for one source, and then in the background those for more.

        On leaving, only the program that is under way is finished.
        """
        decoder = self._default_decoder
        first_shapes = decoder.usual_shapes(1)
        decoder.warm_up(first_shapes)
        has_ended = threading.Event()

        def compile_the_rest() -> None:
            for shape in decoder.usual_shapes(limits.MAX_OUTPUTS):
                if shape not in first_shapes and not has_ended.is_set():
                    decoder.warm_up([shape])
            allocator.give_back_free_memory()

        thread = threading.Thread(target=compile_the_rest)
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()

    async def answer(
        self, sources: list[str], controls: dict[str, Any]
    ) -> Sequence[list[Generation]]:
        """Returns the outputs for each source, which are the fallback's where the model is unsure.

        A source that neither answers has only an error. If none could be read, it raises.
        """
        read, results = await self._own_results(sources, controls)
        if self.fallback:
            # A fallback gives one whole answer, so it cannot fill a template or give several.
            checked = self._decoder(controls).request.controls
            may_pass_on = checked.template is None and checked.samples * checked.best == 1
            firsts = [self.fallback.answer(first, may_pass_on) for first, *_ in results]
            answers = zip(await asyncio.gather(*firsts), results, strict=True)
            results = [[first, *generations[1:]] for first, generations in answers]
        if all(document.error for document in read) and all(first.error for first, *_ in results):
            raise documents.refusal(read[0], 0)
        return results

    async def generate(self, source: str, controls: dict[str, Any]) -> Generation:
        """Returns the model's own output for a source."""
        (document,), ((generation,),) = await self._own_results([source], controls)
        if document.error:
            raise documents.refusal(document, 0)
        return generation

    async def _own_results(
        self, sources: list[str], controls: dict[str, Any]
    ) -> tuple[list[Document], list[list[Generation]]]:
        checked = self._decoder(controls).request.controls
        outputs_per_piece = checked.samples * checked.beams
        too_many_outputs = len(sources) * outputs_per_piece > limits.MAX_OUTPUTS
        if too_many_outputs or checked.beams > limits.MAX_BEAMS:
            raise UserError(
                f"A request may have {limits.MAX_BEAMS} beams, and {limits.MAX_OUTPUTS} "
                "sources times samples or beams. Ask for fewer."
            )
        read = await asyncio.to_thread(self._read, sources, checked.cut, outputs_per_piece)
        if all(document.error for document in read):
            return read, [[_failure(document)] for document in read]

        # A long document fills a batch by itself, and no more.
        cost = min(_piece_count(read) * outputs_per_piece, limits.MAX_OUTPUTS)
        # Requests of one kind share a batch. One with a template for each source joins no other.
        has_own_templates = isinstance(controls.get("template"), list)
        kind = object() if has_own_templates else json.dumps(controls, sort_keys=True)
        function = functools.partial(self._generate, controls=controls)
        # A blank holds the place of a source with an error, which would fail the whole batch.
        readable = ["" if document.error else document.source for document in read]
        results = await self._batcher.results(Ticket(kind, function, readable, cost))
        return read, [
            [_failure(document)] if document.error else generations
            for document, generations in zip(read, results, strict=True)
        ]

    async def score(
        self, sources: list[str], targets: list[str], cut: bool | None = None
    ) -> Sequence[Likelihood]:
        for source in sources:  # In a batch, such a fault would hold up other requests too.
            fields.check(source, self.model.codec.task.field_labels)
        if len(sources) != len(targets):
            raise UserError("Give as many targets as sources.")
        pairs = list(zip(sources, targets, strict=True))
        if cut is None:
            cut = self._defaults.get("cut")
        function = functools.partial(self._score, cut=cut)
        return await self._batcher.results(Ticket(("score", cut), function, pairs, len(pairs)))

    async def sources_of(self, generation: Generation) -> Sequence[Any]:
        """Returns what `Probe.origins` does, or nothing for a baseline or a source in pieces."""
        if not (self.model.network.has_placeholders and generation.pieces == 1):
            return []
        cost = min(len(generation.token_ids), limits.MAX_OUTPUTS)
        (origins,) = await self._batcher.results(
            Ticket(object(), self._origins, [generation], cost)
        )
        return origins

    def _read(self, sources: list[str], cut: bool | None, outputs_per_piece: int) -> list[Document]:
        """Reads the sources as the model will, and stops as soon as they make too much work."""
        max_pieces = limits.MAX_PIECES // outputs_per_piece
        read = []
        for source in sources:
            if len(source) > limits.MAX_CHARACTERS:
                raise UserError(
                    f"The source has {len(source):,} characters in all, and may have at most "
                    f"{limits.MAX_CHARACTERS:,}. Shorten it."
                )
            try:
                read.append(documents.read(self.model.codec, source, cut=cut))
            except UserError as error:
                read.append(Document(source, error=str(error)))
            if _piece_count(read) > max_pieces:
                raise UserError(
                    f"This is more than {max_pieces:,} lines or sentences, which is the most that "
                    "the server takes at once. Send the text in several parts."
                )
        return read

    def _decoder(self, controls: dict[str, Any]) -> Decoder:
        return self._new_decoder(controls) if controls else self._default_decoder

    def _new_decoder(self, controls: dict[str, Any]) -> Decoder:
        arguments = self._defaults | controls
        strategy = arguments.pop("strategy")
        batch_size = arguments.pop("batch_size")
        return self.model.decoder(strategy, batch_size, **arguments).with_plan(is_served=True)

    def _generate(self, sources: list[str], controls: dict[str, Any]) -> list[list[Generation]]:
        decoder = replace(self._decoder(controls), before_round=self._batcher.stop_if_abandoned)
        by_source: list[list[Generation]] = []
        for generation in self.model.attempts(sources, decoder):
            if generation.sample == 0:
                by_source.append([])
            by_source[-1].append(generation)
        return by_source

    def _score(self, pairs: list[tuple[str, str]], cut: bool | None) -> list[Likelihood]:
        sources, targets = zip(*pairs, strict=True)
        decoder = self.model.decoder("left_to_right").with_plan(fixed_rows=_SCORING_ROWS)
        return likelihoods(self.model.codec, decoder, sources, targets, cut)

    def _origins(self, generations: list[Generation]) -> list[Any]:
        return [self.model.probe.origins(generation) for generation in generations]


def _piece_count(read: list[Document]) -> int:
    return sum(max(len(document.read), 1) for document in read)


def _failure(document: Document) -> Generation:
    return Generation(
        source=document.source,
        text="",
        token_ids=[],
        order=[],
        truncated=False,
        finished=False,
        error=document.error,
    )
