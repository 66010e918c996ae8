"""A model's work for requests: checked against the limits, and then batched."""

import functools
import json
from collections.abc import Hashable, Sequence
from typing import Any

from bison_jax.data.files import checked_text
from bison_jax.decoding.options import CONTROLS, Options
from bison_jax.errors import UserError, suggest
from bison_jax.inference import likelihood, probing
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.inference.request import make_options, unhonoured
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.bison import Bison
from bison_jax.models.layers import Params
from bison_jax.serving import limits
from bison_jax.serving.batcher import Batcher, Work
from bison_jax.text import fields

_SCORED_AT_ONCE = 4  # pairs a device; always so many, so that there is one program for a width


class Engine:
    def __init__(self, spec: ModelSpec, params: Params, defaults: dict[str, Any]) -> None:
        """The `defaults` are arguments of `generate`, from whoever starts the server."""
        self.spec, self._params, self._defaults = spec, params, defaults
        self._model, self._batcher = Model(spec, params), Batcher()
        self._variants: set[Hashable] = set()
        self._admit(self._options({}))

    def warm_up(self) -> None:
        self._model.generate([""], **self._defaults)
        self._model.warm_up(limits.OUTPUTS, **self._defaults)
        likelihood.warm_up(self.spec, self._params, _SCORED_AT_ONCE)

    async def generate(
        self, sources: object, controls: dict[str, Any]
    ) -> Sequence[list[Generation]]:
        """The outputs for each source."""
        sources, options = self._sources(sources), self._options(controls)
        cost = len(sources) * options.samples * options.beams
        if cost > limits.OUTPUTS or options.beams > limits.BEAMS:
            raise UserError(
                f"A request may have {limits.BEAMS} beams, and {limits.OUTPUTS} sources times "
                "samples or beams. Ask for fewer."
            )
        self._admit(options)
        is_by_source = isinstance(controls.get("template"), list)
        kind = object() if is_by_source else json.dumps(controls, sort_keys=True)
        function = functools.partial(self._generate, controls=controls)
        return await self._batcher.results(Work(kind, function, sources, cost))

    async def score(self, sources: object, targets: object) -> Sequence[likelihood.Likelihood]:
        sources, targets = self._sources(sources), texts("targets", targets)
        if len(sources) != len(targets):
            raise UserError("Give as many targets as sources.")
        pairs = list(zip(sources, targets, strict=True))
        return await self._batcher.results(Work("score", self._score, pairs, len(pairs)))

    async def sources_of(self, generation: Generation) -> Sequence[Any]:
        """See `probing.sources_of`. A baseline has none."""
        if not isinstance(self.spec.network, Bison):
            return []
        trace = functools.partial(probing.sources_of, self.spec, self._params)
        cost = min(len(generation.token_ids), limits.OUTPUTS)
        work = Work(object(), lambda items: list(map(trace, items)), [generation], cost)
        return (await self._batcher.results(work))[0]

    def warnings(self, controls: dict[str, Any], generation: Generation) -> list[str]:
        pairs = zip(generation.token_ids, generation.order, strict=True)
        template = [
            token if step < 0 else self.spec.tokenizer.special.mask for token, step in pairs
        ]
        return list(unhonoured(self.spec, self._options(controls), template))

    def _sources(self, given: object) -> list[str]:
        """Checked before they join a batch, where a fault would fail other requests too."""
        sources = texts("sources", given)
        for source in sources:
            fields.check(source, self.spec.settings.labels)
        return sources

    def _options(self, controls: dict[str, Any]) -> Options:
        for name in controls.keys() - {*CONTROLS, "strategy"}:
            raise UserError(
                f"Unknown field {name[:40]!r}. {suggest(name[:40], [*CONTROLS, 'strategy'])}"
            )
        strategy = controls.get("strategy", "")
        if not isinstance(strategy, str) or ":" in strategy or len(strategy) > 40:
            raise UserError("A request can name only a strategy that is built in.")
        if len(str(controls.get("template"))) > limits.CHARACTERS:
            raise UserError(f"The templates are longer than {limits.CHARACTERS:,} characters.")
        given = self._defaults | controls
        return make_options(self.spec, given.pop("strategy"), given.pop("batch_size"), **given)

    def _admit(self, options: Options) -> None:
        """A variant compiles a bounded number of programs: one for each width and row count."""
        variant = options.flatten()[1], options.has_templates, options.chooses_drafts
        if variant not in self._variants and len(self._variants) >= limits.VARIANTS:
            raise UserError(
                f"This server has compiled its limit of {limits.VARIANTS} combinations of "
                "strategy, sampling, beams, drafts, no_repeat_ngram and template. Use one of "
                "those, or start it again."
            )
        self._variants.add(variant)

    def _generate(self, sources: list[str], controls: dict[str, Any]) -> list[list[Generation]]:
        groups: list[list[Generation]] = []
        for generation in self._model.generate(sources, **self._defaults | controls):
            if generation.sample == 0:
                groups.append([])
            groups[-1].append(generation)
        return groups

    def _score(self, pairs: list[tuple[str, str]]) -> list[likelihood.Likelihood]:
        sources, targets = zip(*pairs, strict=True)
        return likelihood.of_pairs(self.spec, self._params, sources, targets, _SCORED_AT_ONCE)


def texts(name: str, given: object) -> list[str]:
    if not (isinstance(given, list) and all(isinstance(text, str) for text in given)):
        raise UserError(f'{name} must be a list of texts, as in {{"{name}": ["..."]}}.')
    if not 0 < len(given) <= limits.SOURCES:
        raise UserError(f"A request may have from 1 to {limits.SOURCES} {name}, not {len(given)}.")
    if max(map(len, given)) > limits.CHARACTERS:
        raise UserError(f"One of the {name} is longer than {limits.CHARACTERS:,} characters.")
    return [checked_text(text, name) for text in given]
