"""A model's work for requests: checked against the limits, and then batched."""

import functools
import json
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from bison_jax.errors import UserError
from bison_jax.inference import likelihood, probing
from bison_jax.inference.batching import Decoder
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.runtime import allocator
from bison_jax.serving import limits
from bison_jax.serving.batcher import Batcher, Ticket
from bison_jax.text import fields

_SCORED_AT_ONCE = 4  # pairs a device


class Engine:
    def __init__(self, model: Model, defaults: dict[str, Any]) -> None:
        """The `defaults` are arguments of `generate`, from whoever starts the server."""
        self.model, self._defaults = model, defaults
        self._usual = self._new_decoder({})  # A mistake in them shows at once.
        self._batcher = Batcher(self._usual.plan.lanes)

    def warm_up(self) -> None:
        """The program for one source. Those for more compile in the background."""
        self._usual.warm_up(1)

        def the_rest() -> None:
            self._usual.warm_up(limits.OUTPUTS)
            allocator.give_back_free_memory()

        threading.Thread(target=the_rest).start()

    async def generate(
        self, sources: list[str], controls: dict[str, Any]
    ) -> Sequence[list[Generation]]:
        """The outputs for each source."""
        self._check(sources)
        demand = self._decoder(controls).plan.demand
        cost = len(sources) * demand.controls.samples * demand.controls.beams
        if cost > limits.OUTPUTS or demand.controls.beams > limits.BEAMS:
            raise UserError(
                f"A request may have {limits.BEAMS} beams, and {limits.OUTPUTS} sources times "
                "samples or beams. Ask for fewer."
            )
        is_by_source = isinstance(controls.get("template"), list)
        kind = object() if is_by_source else json.dumps(controls, sort_keys=True)
        function = functools.partial(self._generate, controls=controls)
        return await self._batcher.results(Ticket(kind, function, sources, cost))

    async def score(
        self, sources: list[str], targets: list[str], cut: bool | None = None
    ) -> Sequence[likelihood.Likelihood]:
        self._check(sources)
        if len(sources) != len(targets):
            raise UserError("Give as many targets as sources.")
        pairs = list(zip(sources, targets, strict=True))
        cut = self._defaults.get("cut") if cut is None else cut
        function = functools.partial(self._score, cut=cut)
        return await self._batcher.results(Ticket(("score", cut), function, pairs, len(pairs)))

    async def sources_of(self, generation: Generation) -> Sequence[Any]:
        """See `probing.sources_of`. A baseline has none, nor has a source that was split."""
        if not (self.model.network.has_placeholders and generation.pieces == 1):
            return []
        trace = functools.partial(probing.sources_of, self.model)
        cost = min(len(generation.token_ids), limits.OUTPUTS)
        ticket = Ticket(object(), lambda items: list(map(trace, items)), [generation], cost)
        return (await self._batcher.results(ticket))[0]

    def _check(self, sources: list[str]) -> None:
        """Before they join a batch, where a fault would fail other requests too."""
        for source in sources:
            fields.check(source, self.model.codec.task.field_labels)

    def _decoder(self, controls: dict[str, Any]) -> Decoder:
        return self._new_decoder(controls) if controls else self._usual

    def _new_decoder(self, controls: dict[str, Any]) -> Decoder:
        given = self._defaults | controls
        decoder = self.model.decoder(given.pop("strategy"), given.pop("batch_size"), **given)
        return replace(decoder, plan=replace(decoder.plan, is_served=True))

    def _generate(self, sources: list[str], controls: dict[str, Any]) -> list[list[Generation]]:
        groups: list[list[Generation]] = []
        for generation in self.model.attempts(sources, self._decoder(controls), is_strict=True):
            if generation.sample == 0:
                groups.append([])
            groups[-1].append(generation)
        return groups

    def _score(self, pairs: list[tuple[str, str]], cut: bool | None) -> list[likelihood.Likelihood]:
        sources, targets = zip(*pairs, strict=True)
        return likelihood.of_pairs(self.model, sources, targets, _SCORED_AT_ONCE, cut)
