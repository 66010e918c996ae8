"""The model: texts in, generations out."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bison_jax.codec import Codec
from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding import guessing
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.strategies import STRATEGIES, Given, leftmost
from bison_jax.errors import UserError
from bison_jax.inference import documents, likelihood, probing
from bison_jax.inference.batching import Decoder, Job, Output
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.demand import Demand, demand_for, read_template
from bison_jax.inference.documents import Document
from bison_jax.inference.generation import Generation, Generations
from bison_jax.inference.journal import Journal
from bison_jax.inference.planning import Plan
from bison_jax.method.network import Network
from bison_jax.models.layers import Params
from bison_jax.runtime import log, runner
from bison_jax.settings import Settings
from bison_jax.text.template import Template, for_each_source

if TYPE_CHECKING:
    from bison_jax.inference.analysis.analysis import Analysis

_WINDOW = 8192  # outputs in memory at a time; within a window they are sorted into buckets
_SECOND_TRY_BEAMS = 4


class _Wanted(NamedTuple):
    document: Document
    template: Template
    sample: int


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Get one from `bison_jax.load`. Several threads may use it at once."""

    codec: Codec
    network: Network
    params: Params
    guide: guessing.Entries = field(default_factory=guessing.NO_ENTRIES.copy)  # for drafts
    calibration: Calibration | None = None
    journal: Journal | None = None  # of a command that can be stopped and resumed

    def generate(
        self,
        sources: Iterable[str],
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> list[Generation]:
        """One generation per source, in order; with `samples` or `best`, so many in a row.

        `strategy` is a name, "module:function" or a function, and `batch_size` the number of
        examples worked on at once. Both default to the model's own. The controls are temperature,
        top_k, top_p, samples, seed, min_length, max_length, no_repeat_ngram, beams, best,
        length_penalty, drafts, cut and template (docs/generation.md).
        """
        controls |= {"strategy": strategy, "batch_size": batch_size, "progress": progress}
        return Generations(self.stream(sources, **controls))

    def stream(
        self,
        sources: Iterable[str],
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> Iterator[Generation]:
        """As `generate`, but lazily, so that memory does not grow with the number of sources."""
        decoder = self.decoder(strategy, batch_size, **controls)
        return self.attempts(sources, decoder, progress=progress, is_strict=True)

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, cut: bool | None = None
    ) -> list[likelihood.Likelihood]:
        """How probable each target is after its source, token by token from left to right."""
        sources, targets = list(_checked("Source", sources)), list(_checked("Target", targets))
        if len(sources) != len(targets):
            raise UserError(
                f"There are {len(sources)} sources and {len(targets)} targets. Give one for each."
            )
        return likelihood.of_pairs(self, sources, targets, cut=Controls.of(cut=cut).cut)

    def logits(
        self, sources: Iterable[str], slots: Iterable[Iterable[int | None]]
    ) -> list[np.ndarray]:
        """For each source, the logits [slots, vocabulary] of a partly covered output.

        An output is a list of token ids, with None for a placeholder. More placeholders follow it.
        """
        sources, slots = list(_checked("Source", sources)), list(slots)
        if len(sources) != len(slots):
            raise UserError(
                f"There are {len(sources)} sources and {len(slots)} lists of slots. "
                "Give one for each."
            )
        return list(map(functools.partial(probing.logits, self), sources, slots))

    def warm_up(
        self,
        most_sources: int = 1,
        *,
        strategy: Given | None = None,
        batch_size: int | None = None,
        **controls: Any,
    ) -> None:
        """Compiles now what calls with these arguments, and up to so many sources, will need."""
        check_value("train.epochs", most_sources, name="most_sources")
        decoder = self.decoder(strategy, batch_size, **controls)
        decoder.warm_up(min(most_sources * decoder.plan.demand.controls.samples, _WINDOW))

    def analyze(self, sources: Iterable[str], layer: int | None = None) -> "Analysis":
        """Generates left to right, and measures where `layer` looks: the last, or one from 1 up."""
        from bison_jax.inference.analysis.analysis import Analysis  # Matplotlib takes a second.

        return Analysis(self, sources, layer)

    # What follows is for the package itself.

    @property
    def settings(self) -> Settings:
        return self.codec.settings

    @property
    def strategies(self) -> list[str]:
        """Those that it can follow."""
        has_orders = self.network.slots_per_block(self.settings.max_target_length) > 1
        return list(STRATEGIES) if has_orders else ["left_to_right"]

    @functools.cached_property
    def guide_table(self) -> Any:
        return runner.place(guessing.as_table(self.guide))

    def with_codec(self, codec: Codec) -> "Model":
        return replace(self, codec=codec, network=self.network.built_for(codec))

    def with_params(self, params: Params) -> "Model":
        return replace(self, params=runner.place(params))

    def attempts(
        self,
        sources: Iterable[str],
        decoder: Decoder,
        *,
        progress: bool = False,
        is_strict: bool = False,  # Else a source that does not fit gets a generation with an error.
        is_whole: bool = False,  # no source is split or passed over
    ) -> Iterator[Generation]:
        demand = decoder.plan.demand
        controls, pairs = demand.controls, self._with_templates(_checked("Source", sources), demand)
        is_whole = is_whole or demand.has_templates or controls.min_length > 0

        def wanted() -> Iterator[_Wanted]:
            for index, (source, template) in enumerate(pairs):
                document = documents.read(self.codec, source, cut=controls.cut, is_whole=is_whole)
                if document.error and is_strict:
                    raise documents.refusal(document, index)
                samples = 1 if document.error else controls.samples
                yield from (_Wanted(document, template, sample) for sample in range(samples))

        def in_windows() -> Iterator[Generation]:
            bar = log.progress(desc="generate", unit=" examples", leave=False, disable=not progress)
            with bar:
                for window in _windows(wanted()):
                    bar.total = bar.n + sum(len(each.document.read) for each in window)
                    bar.refresh()
                    yield from self._generate(window, decoder, bar.update)

        return in_windows()

    def plan(self, demand: Demand, fixed_rows: int | None = None) -> Plan:
        limit, statistics = self.settings.max_source_length, self.codec.statistics
        return Plan(self.network, demand, limit, fixed_rows, statistics=statistics)

    def decoder(
        self, strategy: Given | None = None, batch_size: int | None = None, /, **controls: Any
    ) -> Decoder:
        demand = demand_for(self, strategy, batch_size, **controls)
        return Decoder(self.plan(demand), self.params, self.journal)

    def _with_templates(
        self, texts: Iterator[str], demand: Demand
    ) -> Iterator[tuple[str, Template]]:
        read = functools.partial(read_template, self.codec, demand)

        def paired(text: str | None, given: object) -> tuple[str, Template]:
            if text is None or given is None:
                raise UserError("Give one template for all sources, or exactly one for each.")
            return text, read(given)

        if not demand.has_templates:
            return zip(texts, itertools.repeat(Template([], {})))
        templates, is_shared = for_each_source(demand.controls.template)
        if is_shared:
            return zip(texts, itertools.repeat(read(next(templates))))
        return itertools.starmap(paired, itertools.zip_longest(texts, templates))

    def _generate(
        self, window: list[_Wanted], decoder: Decoder, on_done: Callable[[int], object]
    ) -> Iterator[Generation]:
        controls = decoder.plan.demand.controls
        jobs = (
            Job(piece.ids, _seed(piece.ids, sample, controls.seed), template.ids)
            for document, template, sample in window
            for piece in document.read
        )
        parts = iter(lambda: list(itertools.islice(jobs, _WINDOW)), [])
        decoded = (outputs for part in parts for outputs in self._decode(part, decoder, on_done))
        for document, template, sample in window:
            found = list(itertools.islice(decoded, len(document.read)))
            for rank in range(max(map(len, found), default=1)):
                outputs = [each[min(rank, len(each) - 1)] for each in found]
                if template.lacks_forms and self.codec.has_forms:
                    outputs = [probing.with_forms(self, document.source, *outputs)]
                # A call has samples or beams, and never both.
                yield document.generation(
                    self.codec,
                    outputs,
                    template,
                    sample + rank,
                    controls.max_length,
                    self.calibration,
                )

    def _decode(
        self, jobs: list[Job], decoder: Decoder, on_done: Callable[[int], object]
    ) -> Iterable[list[Output]]:
        """Where the best output has a fault, the best beams that have none take its place."""
        demand, found = decoder.plan.demand, decoder.decode(jobs, on_done)
        controls, is_ordered = demand.controls, demand.plain.strategy.only_slot is leftmost
        may_search = is_ordered and not (controls.is_sampling or demand.has_templates)
        if self.codec.statistics.json_keys is None or not may_search:
            return found

        def sound(outputs: list[Output]) -> list[Output]:
            return [x for x in outputs if not self.codec.fault(self.codec.decode(x.token_ids, ""))]

        first = list(found)
        faulty = [
            i for i, outputs in enumerate(first) if outputs[0].finished and not sound(outputs[:1])
        ]
        beams = max(controls.beams, _SECOND_TRY_BEAMS)
        wider = replace(demand, controls=replace(controls, beams=beams, best=beams))
        again = replace(decoder, plan=replace(decoder.plan, demand=wider, is_frugal=True))
        for i, outputs in zip(faulty, again.decode([jobs[i] for i in faulty]), strict=True):
            first[i] = sound(outputs)[: controls.best] or first[i]
        return first


def _windows(wanted: Iterable[_Wanted]) -> Iterator[list[_Wanted]]:
    window, size = list[_Wanted](), 0
    for each in wanted:
        window.append(each)
        size += max(len(each.document.read), 1)
        if size >= _WINDOW:
            yield window
            window, size = [], 0
    if window:
        yield window


def _seed(source_ids: list[int], sample: int, seed: int) -> list[int]:
    """By the source itself and not its place, so a sample does not depend on the batch."""
    digest = hashlib.sha256(np.array([seed, sample, *source_ids], "<i8").tobytes()).digest()
    return np.frombuffer(digest[:8], "<i4").tolist()


def _checked(what: str, texts: Iterable[str]) -> Iterator[str]:
    if isinstance(texts, str):
        raise UserError(f"{what.lower()}s must be a list of texts. Write [text] for a single one.")

    def check(number: int, text: object) -> str:
        if not isinstance(text, str):
            raise UserError(f"{what} {number} must be text, not {type(text).__name__}.")
        return checked_text(text, f"{what} {number}")

    return map(check, itertools.count(1), texts)
