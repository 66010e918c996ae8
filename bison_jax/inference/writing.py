"""A writer turns sources into generations. It takes them through five steps:

1. Each source gets its template, if the call has any.
2. It is read as a document, which is one piece or several.
3. The documents are gathered in windows, so that memory does not grow with their number.
4. Each piece becomes a job, and is decoded.
5. The pieces' outputs are joined to a generation, which is given its chance of being right.
"""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bison_jax.codec import Codec
from bison_jax.errors import UserError
from bison_jax.inference import documents, retries
from bison_jax.inference.chances import Confidence
from bison_jax.inference.decoder import Decoder, OnDone
from bison_jax.inference.documents import Document
from bison_jax.inference.generation import Generation
from bison_jax.inference.jobs import Job, Output
from bison_jax.inference.probing import Probe
from bison_jax.inference.request import read_template
from bison_jax.runtime import log
from bison_jax.text.template import Template, for_each_source

WINDOW_SIZE = 8192  # jobs in memory at a time. Within a window they are sorted into buckets.


class _Item(NamedTuple):
    """An item is one sample that is wanted for one source."""

    document: Document
    template: Template
    sample: int


@dataclass(frozen=True, eq=False)
class Writer:
    codec: Codec
    decoder: Decoder
    probe: Probe
    confidence: Confidence

    def write(
        self, sources: Iterator[str], *, progress: bool, is_strict: bool, is_whole: bool
    ) -> Iterator[Generation]:
        """Returns the generations lazily. A template for all sources is checked at once."""
        request = self.decoder.request
        # A template or a least length is meant for the whole output, and not for each piece.
        is_whole = is_whole or request.has_templates or request.controls.min_length > 0
        items = self._items(self._with_templates(sources), is_strict, is_whole)
        return self._write_items(items, progress)

    def _with_templates(self, sources: Iterator[str]) -> Iterator[tuple[str, Template]]:
        request = self.decoder.request
        if not request.has_templates:
            return zip(sources, itertools.repeat(Template([], {})))
        templates, is_shared = for_each_source(request.controls.template)
        if is_shared:
            shared = read_template(self.codec, request, next(templates))
            return zip(sources, itertools.repeat(shared))
        return self._with_own_templates(sources, templates)

    def _with_own_templates(
        self, sources: Iterator[str], templates: Iterator[object]
    ) -> Iterator[tuple[str, Template]]:
        for source, given in itertools.zip_longest(sources, templates):
            if source is None or given is None:
                raise UserError("Give one template for all sources, or exactly one for each.")
            yield source, read_template(self.codec, self.decoder.request, given)

    def _items(
        self, pairs: Iterable[tuple[str, Template]], is_strict: bool, is_whole: bool
    ) -> Iterator[_Item]:
        controls = self.decoder.request.controls
        for index, (source, template) in enumerate(pairs):
            document = documents.read(self.codec, source, cut=controls.cut, is_whole=is_whole)
            if document.error and is_strict:
                raise documents.refusal(document, index)
            samples = 1 if document.error else controls.samples
            for sample in range(samples):
                yield _Item(document, template, sample)

    def _write_items(self, items: Iterable[_Item], progress: bool) -> Iterator[Generation]:
        bar = log.progress(desc="generate", unit=" examples", leave=False, disable=not progress)
        with bar:
            for window in _windows(items):
                bar.total = bar.n + sum(len(item.document.read) for item in window)
                bar.refresh()
                yield from self._write_window(window, bar.update)

    def _write_window(self, window: list[_Item], on_done: OnDone) -> Iterator[Generation]:
        decoded = self._decode(window, on_done)
        for item in window:
            by_piece = list(itertools.islice(decoded, len(item.document.read)))
            rank_count = max((len(hypotheses) for hypotheses in by_piece), default=1)
            for rank in range(rank_count):
                # A piece that has fewer hypotheses than the others repeats its last.
                outputs = [hypotheses[min(rank, len(hypotheses) - 1)] for hypotheses in by_piece]
                yield self._generation(item, outputs, rank)

    def _decode(self, window: list[_Item], on_done: OnDone) -> Iterator[list[Output]]:
        """Yields the outputs for each piece. One long document can fill several windows."""
        jobs = _jobs(window, self.decoder.request.controls.seed)
        while part := list(itertools.islice(jobs, WINDOW_SIZE)):
            yield from retries.decode(self.codec, self.decoder, part, on_done)

    def _generation(self, item: _Item, outputs: list[Output], rank: int) -> Generation:
        document, template, sample = item
        if template.lacks_forms and self.codec.has_forms:
            (output,) = outputs
            outputs = [self.probe.with_template_forms(document.source, output)]
        number = sample + rank  # A call has samples or beams, and never both.
        max_length = self.decoder.request.controls.max_length
        generation = document.generation(self.codec, outputs, template, number, max_length)
        if generation.error or template.ids:  # Dev tells nothing about a template's outputs.
            return generation
        return generation.with_chances(self.confidence)


def _windows(items: Iterable[_Item]) -> Iterator[list[_Item]]:
    window: list[_Item] = []
    size = 0
    for item in items:
        window.append(item)
        size += max(len(item.document.read), 1)
        if size >= WINDOW_SIZE:
            yield window
            window = []
            size = 0
    if window:
        yield window


def _jobs(window: list[_Item], seed: int) -> Iterator[Job]:
    for document, template, sample in window:
        for piece in document.read:
            yield Job(piece.ids, _seed_words(piece.ids, sample, seed), template.ids)


def _seed_words(source_ids: list[int], sample: int, seed: int) -> list[int]:
    """Hashes the source itself and not its place, so that a sample does not depend on the batch."""
    numbers = np.array([seed, sample, *source_ids], "<i8")
    digest = hashlib.sha256(numbers.tobytes()).digest()
    return np.frombuffer(digest[:8], "<i4").tolist()
