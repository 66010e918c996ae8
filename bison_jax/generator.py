"""A trained model: texts in, generations out."""

import dataclasses
import hashlib
import itertools
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from bison_jax.analysis.analysis import Analysis
from bison_jax.blueprint import Blueprint
from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding import batching, strategies
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.tokens import Knobs, Rules
from bison_jax.errors import UserError, suggest
from bison_jax.generation import Generation, Generations
from bison_jax.models.layers import Params
from bison_jax.tasks import TASKS
from bison_jax.text import template as templates
from bison_jax.text.spelling import Word

_WINDOW = 8192  # outputs in memory at a time; within a window they are sorted into buckets
# Threads take turns at the devices. Two programs at once would be no faster, and need more memory.
_DEVICES = threading.Lock()


class _Plan(NamedTuple):
    """A call's arguments, checked and made ready for the loop."""

    decoder: batching.Decoder
    knobs: Knobs
    controls: Controls
    typed: dict[int, Word]  # a template's words
    batch_size: int | None


class Model:
    """Get one from `bison_jax.load`. Several threads may use it at once."""

    def __init__(self, blueprint: Blueprint, params: Params) -> None:
        self._blueprint = blueprint
        self._params = params  # replicated over the devices

    def generate(
        self,
        sources: Iterable[str],
        *,
        strategy: str | strategies.Choose | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> list[Generation]:
        """One generation per source, in order; with `samples`, so many of each in a row.

        `strategy` is a name, "module:function" or a function, and `batch_size` the number of
        examples worked on at once. Both default to the model's own. The controls are temperature,
        top_k, top_p, samples, seed, min_length, no_repeat_ngram and template (docs/generation.md).
        """
        return Generations(
            self._stream(sources, self._plan(strategy, batch_size, controls), progress)
        )

    def stream(
        self,
        sources: Iterable[str],
        *,
        strategy: str | strategies.Choose | None = None,
        batch_size: int | None = None,
        progress: bool = False,
        **controls: Any,
    ) -> Iterator[Generation]:
        """As `generate`, but lazily, so that memory does not grow with the number of sources."""
        return self._stream(sources, self._plan(strategy, batch_size, controls), progress)

    def warm_up(
        self,
        most_sources: int = 1,
        *,
        strategy: str | strategies.Choose | None = None,
        batch_size: int | None = None,
        **controls: Any,
    ) -> None:
        """Compiles now what calls with these arguments, and up to so many sources, will need."""
        check_value("train.epochs", most_sources, name="most_sources")
        plan = self._plan(strategy, batch_size, controls)
        most = min(most_sources * plan.controls.samples, _WINDOW)
        with _DEVICES:
            batching.warm_up(plan.decoder, self._params, plan.knobs, most, plan.batch_size)

    def analyze(self, sources: Iterable[str], layer: int | None = None) -> Analysis:
        """Generates left to right, and measures where `layer` looks: the last, or one from 1 up."""
        return Analysis(self._blueprint, self._params, self.generate, sources, layer)

    def _plan(
        self,
        strategy: str | strategies.Choose | None,
        batch_size: int | None,
        given: dict[str, Any],
    ) -> _Plan:
        check_value("decode.batch_size", batch_size, name="batch_size")
        known = [field.name for field in dataclasses.fields(Controls)]
        for name in given.keys() - known:
            raise UserError(f"Unknown argument {name}. {suggest(name, known)}")
        controls = Controls(**given)
        decoder = self._decoder(strategy, controls)
        knobs, typed = self._knobs(decoder.plain_knobs, controls)
        return _Plan(
            decoder, knobs, controls, typed, batch_size or self._blueprint.settings.batch_size
        )

    def _decoder(
        self, strategy: str | strategies.Choose | None, controls: Controls
    ) -> batching.Decoder:
        settings, layout = self._blueprint.settings, self._blueprint.layout
        tokenizer = self._blueprint.backbone.tokenizer
        # Opening somebody's model must never run code that its files name.
        if strategy is None and ":" in settings.strategy:
            raise UserError(
                f"This model was scored with the custom strategy {settings.strategy}, which is "
                "not imported unasked. Name it, or another one, with --strategy."
            )
        resolved = self._blueprint.strategy(settings.strategy if strategy is None else strategy)
        rules = Rules(
            tokenizer.special,
            unknown=None if TASKS[settings.task].writes_unknown else tokenizer.unknown,
            is_sampling=controls.is_sampling,
            no_repeat_ngram=controls.no_repeat_ngram
            * (controls.no_repeat_ngram < layout.slot_count),
        )
        return batching.Decoder(layout, rules, resolved, settings.max_source_length)

    def _knobs(self, plain: Knobs, controls: Controls) -> tuple[Knobs, dict[int, Word]]:
        _, network, tokenizer = self._blueprint.backbone
        knobs = plain._replace(
            min_length=int(controls.min_length),
            temperature=max(float(controls.temperature or 1), 1e-6),
            top_k=int(controls.top_k or plain.top_k),
            top_p=float(controls.top_p or 1),
        )
        typed: dict[int, Word] = {}
        if controls.template is not None:
            text = checked_text(controls.template, "The template")
            ids, typed = templates.parse(text, tokenizer, plain.length)
            slot_ids = np.array([*ids, *plain.slot_ids[len(ids) :]], np.int32)
            continuations = np.zeros(network.config.vocab_size, bool)
            continuations[: tokenizer.size] = tokenizer.continuations
            knobs = knobs._replace(
                slot_ids=slot_ids,
                length=len(ids),
                min_length=len(ids),
                starts_word=np.r_[
                    not tokenizer.keeps_spelling, slot_ids[:-1] != tokenizer.special.mask
                ],
                continuations=continuations,
            )
        if controls.min_length > knobs.length:
            raise UserError(
                f"min_length is {controls.min_length}, but an output has at most {knobs.length} "
                "tokens here. Lower it."
            )
        return knobs, typed

    def _stream(self, sources: Iterable[str], plan: _Plan, progress: bool) -> Iterator[Generation]:
        if isinstance(sources, str):
            raise UserError("sources must be a list of texts. Write [text] for a single one.")
        texts = map(_checked_source, itertools.count(1), sources)
        requests = ((text, sample) for text in texts for sample in range(plan.controls.samples))
        return self._windows(requests, plan, progress)

    def _windows(
        self, requests: Iterator[tuple[str, int]], plan: _Plan, progress: bool
    ) -> Iterator[Generation]:
        with tqdm(desc="generate", unit=" examples", leave=False, disable=not progress) as bar:
            while window := list(itertools.islice(requests, _WINDOW)):
                bar.total = bar.n + len(window)
                bar.refresh()
                yield from self._generate(window, plan, bar)

    def _generate(
        self, window: list[tuple[str, int]], plan: _Plan, bar: tqdm
    ) -> Iterator[Generation]:
        settings, tokenizer = self._blueprint.settings, self._blueprint.backbone.tokenizer
        texts, samples = zip(*window, strict=True)
        encoded = tokenizer.encode_sources(
            texts, settings.max_source_length, settings.keeps_source_end
        )
        ids = [source.ids for source in encoded]
        seeds = list(map(_seed, itertools.repeat(plan.controls.seed), samples, ids))
        outputs = {}
        with _DEVICES:
            for ready in batching.decode_sources(
                plan.decoder, self._params, ids, plan.batch_size, plan.knobs, seeds
            ):
                outputs.update(ready)
                bar.update(len(ready))
        for index, (source, sample) in enumerate(window):
            token_ids, order, log_probs, _ = outputs[index]
            text = tokenizer.decode(token_ids, self._blueprint.spelling, source, plan.typed)
            tokens, was_cut = tokenizer.labels(token_ids), encoded[index].was_cut
            yield Generation(source, text, token_ids, order, was_cut, tokens, log_probs, sample)


def _seed(seed: int, sample: int, source_ids: list[int]) -> np.ndarray:
    """From the source itself and not its place, so that a sample does not depend on the batch."""
    digest = hashlib.sha256(np.array([seed, sample, *source_ids], "<i8").tobytes()).digest()
    return np.frombuffer(digest[:8], "<i4")


def _checked_source(number: int, source: Any) -> str:
    if not isinstance(source, str):
        raise UserError(f"Source {number} must be text, not {type(source).__name__}.")
    return checked_text(source, f"Source {number}")
