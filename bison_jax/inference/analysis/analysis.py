"""A model's attention over some sources: the numbers, and the figures made from them."""

import functools
import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Float

from bison_jax.errors import UserError
from bison_jax.inference import probing
from bison_jax.inference.analysis import figures
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.runtime import log

PARTS = ("source", "past", "future")


class Analysis:
    """Get one from `Model.analyze`. Layers, heads and examples are counted from 1."""

    def __init__(self, model: Model, sources: Iterable[str], layer: int | None) -> None:
        self._model, self._config = model, model.network.config
        self.has_slots = model.network.has_placeholders
        self.has_source_map = model.settings.pointer or model.network.attends_to_source
        if not (self.has_slots or self.has_source_map):
            raise UserError("This baseline has no placeholders to look at. Give BiSon or an rnn.")
        layers = self._config.layers
        self._layer = layers if layer is None else _counted("layer", layer, layers)
        decoder = model.decoder("left_to_right")
        found = model.attempts(sources, decoder, progress=True, is_strict=True, is_whole=True)
        self.generations = list(found)
        if not self.generations:
            raise UserError("There is nothing to analyse. Give at least one source.")

    @functools.cached_property
    def _per_head(self) -> dict[str, np.ndarray]:
        examples = log.progress(
            range(1, len(self.generations) + 1), "attention", leave=False, delay=1
        )
        means = np.mean([by_part(self._weights(number)) for number in examples], axis=0)
        past, future = means[:, 1], means[:, 2]
        return dict(zip(PARTS, 100 * means.T, strict=True)) | {
            "past_renormalised": 100 * past / np.maximum(past + future, 1e-30),
            "future_renormalised": 100 * future / np.maximum(past + future, 1e-30),
        }

    def table(self) -> dict[str, Any]:
        """The paper's Table 7, in percent: each part's mean and deviation over the heads."""
        return {"examples": len(self.generations), "layer": self._layer} | {
            part: {
                "mean": round(float(shares.mean()), 2),
                "std": round(float(shares.std()), 2),
                "heads": [round(share, 2) for share in shares.tolist()],
            }
            for part, shares in self._per_head.items()
        }

    def attention(self, example: int = 1, head: int | None = None) -> dict[str, Any]:
        """A row of `weights` for each step: on the source, and then on each slot.

        The default head is the one that looks furthest ahead.
        """
        if head is None:
            head = int(self._per_head["future_renormalised"].argmax()) + 1
        weights = self._weights(example)[:, _counted("head", head, self._config.heads) - 1]
        generation, tokenizer = self.generations[example - 1], self._model.codec.tokenizer
        tokens = [*generation.tokens, *tokenizer.labels([tokenizer.special.sep])][: len(weights)]
        place = {"example": example, "layer": self._layer, "head": head}
        return place | {"source": generation.source, "tokens": tokens, "weights": weights.tolist()}

    def head_bars(self) -> figures.Figure:
        return figures.head_bars(self._per_head["future_renormalised"], self._layer)

    def heat_map(self, example: int = 1, head: int | None = None) -> figures.Figure:
        rows = self.attention(example, head)
        caption = f"% of attention on slots (layer {self._layer}, head {rows['head']})"
        return figures.heat_map(np.array(rows["weights"]), rows["tokens"], rows["source"], caption)

    def source_weights(self, example: int = 1) -> dict[str, Any]:
        """A row of `weights` for each output token, over the source's tokens.

        For an rnn they are its attention. With a pointer they are each position's share in the
        token's probability, so a row adds up to the part that was copied.
        """
        if not self.has_source_map:
            raise UserError("This model has no pointer, and so no map of the source.")
        generation = self._generation(example)
        ((ids, _),) = self._model.codec.encode_sources([generation.source])
        return {
            "example": example,
            "source_tokens": self._model.codec.tokenizer.labels(ids),
            "tokens": generation.tokens,
            "weights": probing.source_weights(self._model, generation).tolist(),
        }

    def source_map(self, example: int = 1) -> figures.Figure:
        rows = self.source_weights(example)
        caption = "% of the token that was copied from here" if self.has_slots else "% of attention"
        return figures.source_map(rows["weights"], rows["source_tokens"], rows["tokens"], caption)

    def orders(self, example: int = 1) -> figures.Figure:
        """What each strategy writes, and in which order."""
        source = self._generation(example).source
        outputs = {x: self._model.generate([source], strategy=x)[0] for x in self._model.strategies}
        return figures.orders(outputs)

    def _generation(self, example: int) -> Generation:
        return self.generations[_counted("example", example, len(self.generations)) - 1]

    def _weights(self, example: int) -> Float[np.ndarray, "steps heads columns"]:
        """On all of the source, and then on each slot."""
        if not self.has_slots:
            raise UserError("An rnn has no placeholders to look at. Use `source_map` for it.")
        generation = self._generation(example)
        weights = probing.attention(self._model, generation, self._layer - 1)
        source, slots = np.split(weights, [-probing.slot_count(self._model, len(weights))], axis=2)
        return np.concatenate([source.sum(axis=2, keepdims=True), slots], axis=2)


def by_part(weights: Float[np.ndarray, "steps heads columns"]) -> Float[np.ndarray, "heads 3"]:
    """The mean over the steps, for each of PARTS. The current slot counts as past."""
    steps, _, columns = weights.shape
    is_past = np.tri(steps, columns - 1, dtype=bool)[:, None]
    source, slots = weights[:, :, 0], weights[:, :, 1:]
    parts = [source, slots.sum(axis=2, where=is_past), slots.sum(axis=2, where=~is_past)]
    return np.stack(parts, axis=2).mean(axis=0, dtype=float)


def _counted(name: str, number: Any, count: int) -> int:
    if not isinstance(number, numbers.Integral) or not 1 <= int(number) <= count:
        raise UserError(f"There is no {name} {number!r}. Choose from 1 to {count}.")
    return int(number)
