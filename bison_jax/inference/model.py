"""A model takes texts and gives generations. The modules that it calls know nothing of it."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bison_jax.codec import Codec
from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.data.nested import keys_and_values
from bison_jax.decoding import guessing
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.strategies import StrategyLike
from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.analysis.analysis import Analysis
from bison_jax.inference.chances import Confidence
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.generation import Generation, Generations
from bison_jax.inference.jobs import Job
from bison_jax.inference.journal import Journal
from bison_jax.inference.likelihood import Likelihood, likelihoods
from bison_jax.inference.planning import Plan
from bison_jax.inference.probing import Probe
from bison_jax.inference.request import make_request, strategy_names
from bison_jax.inference.writing import WINDOW_SIZE, Writer
from bison_jax.method.network import Network
from bison_jax.models.layers import Params
from bison_jax.records.values import json_text
from bison_jax.runtime import runner
from bison_jax.settings import Settings


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """Get one from `bison_jax.load`. Several threads may use it at once."""

    codec: Codec
    network: Network
    params: Params
    guide: guessing.Entries = field(default_factory=guessing.NO_ENTRIES.copy)  # for drafts
    confidence: Confidence = field(default_factory=Confidence)
    journal: Journal | None = None  # of a command that can be stopped and resumed

    def generate(
        self,
        sources: Iterable[str],
        *,
        strategy: StrategyLike | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> list[Generation]:
        """Returns a generation for each source, in order, or several with `samples` or `best`.

        `strategy` is a name, "module:function" or a function, and `batch_size` the number of
        examples worked on at once. Both default to the model's own. The controls are temperature,
        top_k, top_p, samples, seed, min_length, max_length, no_repeat_ngram, beams, best,
        length_penalty, drafts, cut and template (docs/generation.md).
        """
        generations = self.stream(
            sources, strategy=strategy, batch_size=batch_size, progress=progress, **controls
        )
        return Generations(generations)

    def stream(
        self,
        sources: Iterable[str],
        *,
        strategy: StrategyLike | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> Iterator[Generation]:
        """Works as `generate` does, but lazily, so that memory does not grow with the sources."""
        decoder = self.decoder(strategy, batch_size, **controls)
        return self.attempts(sources, decoder, progress=progress, is_strict=True)

    def score(
        self, sources: Iterable[str], targets: Iterable[str], *, cut: bool | None = None
    ) -> list[Likelihood]:
        """Returns how probable each target is after its source, token by token from the left."""
        sources = list(_checked_texts("Source", sources))
        targets = list(_checked_texts("Target", targets))
        if len(sources) != len(targets):
            raise UserError(
                f"There are {len(sources)} sources and {len(targets)} targets. Give one for each."
            )
        cut = Controls.from_arguments(cut=cut).cut
        return likelihoods(self.codec, self.decoder("left_to_right"), sources, targets, cut)

    def logits(
        self, sources: Iterable[str], slots: Iterable[Iterable[int | None]]
    ) -> list[np.ndarray]:
        """Returns for each source the logits [slots, vocabulary] of a partly covered output.

        An output is a list of token ids, with None for a placeholder. More placeholders follow it.
        """
        sources = list(_checked_texts("Source", sources))
        slots = list(slots)
        if len(sources) != len(slots):
            raise UserError(
                f"There are {len(sources)} sources and {len(slots)} lists of slots. "
                "Give one for each."
            )
        return [self.probe.logits(source, ids) for source, ids in zip(sources, slots, strict=True)]

    def warm_up(
        self,
        most_sources: int = 1,
        *,
        strategy: StrategyLike | None = None,
        batch_size: int | None = None,
        **controls: Any,
    ) -> None:
        """Compiles now what calls with these arguments, and up to this many sources, will need."""
        check_value("train.epochs", most_sources, name="most_sources")  # as any count from 1 up
        decoder = self.decoder(strategy, batch_size, **controls)
        job_count = most_sources * decoder.request.controls.samples
        decoder.warm_up(decoder.usual_shapes(min(job_count, WINDOW_SIZE)))

    def analyze(self, sources: Iterable[str], layer: int | None = None) -> Analysis:
        """Generates left to right, and measures where `layer` looks: the last, or one from 1 up."""
        decoder = self.decoder("left_to_right")
        generations = self.attempts(sources, decoder, progress=True, is_strict=True, is_whole=True)
        return Analysis(self.probe, generations, layer, self._by_strategy)

    def _by_strategy(self, source: str) -> dict[str, Generation]:
        return {name: self.generate([source], strategy=name)[0] for name in self.strategies}

    # What follows is for the package itself.

    @property
    def settings(self) -> Settings:
        return self.codec.settings

    @property
    def strategies(self) -> list[str]:
        return strategy_names(self.codec, self.network)

    @property
    def probe(self) -> Probe:
        return Probe(self.codec, self.network, self.params)

    @functools.cached_property
    def _guide_table(self) -> Any:
        return runner.place(guessing.as_table(self.guide))

    def with_codec(self, codec: Codec) -> "Model":
        return replace(self, codec=codec, network=self.network.built_for(codec))

    def with_strategy(self, strategy: str) -> "Model":
        """Returns the model with this as its default strategy."""
        settings = replace(self.settings, strategy=strategy)
        return replace(self, codec=replace(self.codec, settings=settings))

    def with_params(self, params: Params) -> "Model":
        return replace(self, params=runner.place(params))

    def decoder(
        self,
        strategy: StrategyLike | None = None,
        batch_size: int | None = None,
        /,
        **controls: Any,
    ) -> Decoder:
        """Checks the arguments of a call, and returns a decoder that serves it."""
        request = make_request(
            self.codec, self.network, self._guide_table, strategy, batch_size, controls
        )
        plan = Plan(
            self.network,
            source_limit=self.settings.max_source_length,
            slot_limit=request.slot_count,
            batch_size=request.batch_size,
            beams=request.controls.beams,
            statistics=self.codec.statistics,
        )
        return Decoder(request, plan, self.params, self.journal, self.confidence.familiarity)

    def attempts(
        self,
        sources: Iterable[str],
        decoder: Decoder,
        *,
        progress: bool = False,
        is_strict: bool = False,
        is_whole: bool = False,
    ) -> Iterator[Generation]:
        """Generates lazily with a given decoder.

        A source that does not fit gets a generation with an error, or raises with `is_strict`.
        With `is_whole`, no source is split into pieces, and a blank one is read like any other.
        """
        writer = Writer(self.codec, decoder, self.probe, self.confidence)
        texts = _checked_texts("Source", sources)
        return writer.write(texts, progress=progress, is_strict=is_strict, is_whole=is_whole)

    def source_states(self, sources: list[str], decoder: Decoder) -> list[np.ndarray]:
        """Returns the mean states [pieces, H] of each source. A blank one may have no piece."""
        read = [documents.read(self.codec, source, cut=True).read for source in sources]
        states = decoder.source_states([Job(piece.ids) for pieces in read for piece in pieces])
        return np.split(states, np.cumsum([len(pieces) for pieces in read])[:-1])


def _checked_texts(side: str, texts: Iterable[str]) -> Iterator[str]:
    """Refuses a single text at once, and a member that is no text when its turn comes."""
    if isinstance(texts, (str, Mapping)):
        raise UserError(f"{side.lower()}s must be a list of texts. Write [text] for a single one.")
    return (_checked_text(f"{side} {number}", text) for number, text in enumerate(texts, 1))


def _checked_text(name: str, text: object) -> str:
    if isinstance(text, Mapping):
        return keys_and_values(text, name) if name.startswith("Source") else json_text(dict(text))
    if not isinstance(text, str):
        raise UserError(f"{name} must be text, not {type(text).__name__}.")
    return checked_text(text, name)
