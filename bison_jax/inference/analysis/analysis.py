"""An analysis measures a model's attention over some sources, and draws figures of it."""

import functools
import numbers
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.inference.probing import Probe
from bison_jax.runtime import log

if TYPE_CHECKING:
    from bison_jax.inference.analysis.figures import Figure

PARTS = ("source", "past", "future")


class Analysis:
    """Get one from `Model.analyze`. Layers, heads and examples are counted from 1."""

    def __init__(
        self,
        probe: Probe,
        generations: Iterable[Generation],  # from left to right
        layer: int | None,
        generate_by_strategy: Callable[[str], dict[str, Generation]],
    ) -> None:
        self._probe = probe
        self._config = probe.network.config
        self._generate_by_strategy = generate_by_strategy
        self.has_slots = probe.network.has_placeholders
        self.has_source_map = probe.codec.settings.pointer or probe.network.attends_to_source
        if not (self.has_slots or self.has_source_map):
            raise UserError("This baseline has no placeholders to look at. Give BiSon or an rnn.")
        self._layer = self._config.layers
        if layer is not None:
            self._layer = _checked_number("layer", layer, self._config.layers)
        self.generations = list(generations)
        if not self.generations:
            raise UserError("There is nothing to analyse. Give at least one source.")

    @functools.cached_property
    def _shares_by_head(self) -> dict[str, np.ndarray]:
        """Returns each part's share of every head's attention, in percent."""
        example_numbers = range(1, len(self.generations) + 1)
        examples = log.progress(example_numbers, "attention", leave=False, delay=1)
        means = np.mean([by_part(self._weights(number)) for number in examples], axis=0)
        source, past, future = means.T
        on_slots = np.maximum(past + future, 1e-30)
        return {
            "source": 100 * source,
            "past": 100 * past,
            "future": 100 * future,
            "past_renormalised": 100 * past / on_slots,
            "future_renormalised": 100 * future / on_slots,
        }

    def table(self) -> dict[str, Any]:
        """Returns the paper's Table 7: each part's mean and deviation over heads, in percent."""
        table: dict[str, Any] = {"examples": len(self.generations), "layer": self._layer}
        for part, shares in self._shares_by_head.items():
            table[part] = {
                "mean": round(float(shares.mean()), 2),
                "std": round(float(shares.std()), 2),
                "heads": [round(share, 2) for share in shares.tolist()],
            }
        return table

    def attention(self, example: int = 1, head: int | None = None) -> dict[str, Any]:
        """Returns a row of `weights` for each step: on the source, and then on each slot.

        The default head is the one that looks furthest ahead.
        """
        if head is None:
            head = int(self._shares_by_head["future_renormalised"].argmax()) + 1
        all_heads = self._weights(example)
        weights = all_heads[:, _checked_number("head", head, self._config.heads) - 1]
        generation = self._generation(example)
        tokenizer = self._probe.codec.tokenizer
        tokens = generation.tokens + tokenizer.labels([tokenizer.special.sep])
        return {
            "example": example,
            "layer": self._layer,
            "head": head,
            "source": generation.source,
            "tokens": tokens[: len(weights)],
            "weights": weights.tolist(),
        }

    def head_bars(self) -> "Figure":
        """Draws how far each head looks ahead."""
        return _figures().head_bars(self._shares_by_head["future_renormalised"], self._layer)

    def heat_map(self, example: int = 1, head: int | None = None) -> "Figure":
        """Draws one head's attention at each step of an example."""
        rows = self.attention(example, head)
        weights = np.array(rows["weights"])
        caption = f"% of attention on slots (layer {self._layer}, head {rows['head']})"
        return _figures().heat_map(weights, rows["tokens"], rows["source"], caption)

    def source_weights(self, example: int = 1) -> dict[str, Any]:
        """Returns a row of `weights` for each output token, over the source's tokens.

        For an rnn they are its attention. With a pointer they are each position's share in the
        token's probability, so a row adds up to the part that was copied.
        """
        if not self.has_source_map:
            raise UserError("This model has no pointer, and so no map of the source.")
        codec = self._probe.codec
        generation = self._generation(example)
        (source,) = codec.encode_sources([generation.source])
        return {
            "example": example,
            "source_tokens": codec.tokenizer.labels(source.ids),
            "tokens": generation.tokens,
            "weights": self._probe.source_weights(generation).tolist(),
        }

    def source_map(self, example: int = 1) -> "Figure":
        """Draws where in the source each token of an example came from."""
        rows = self.source_weights(example)
        caption = "% of the token that was copied from here" if self.has_slots else "% of attention"
        source_tokens = rows["source_tokens"]
        return _figures().source_map(rows["weights"], source_tokens, rows["tokens"], caption)

    def orders(self, example: int = 1) -> "Figure":
        """Draws what each strategy writes, and in which order."""
        source = self._generation(example).source
        return _figures().orders(self._generate_by_strategy(source))

    def _generation(self, example: int) -> Generation:
        return self.generations[_checked_number("example", example, len(self.generations)) - 1]

    def _weights(self, example: int) -> Float[np.ndarray, "steps heads columns"]:
        """Returns the attention on all of the source in the first column, and then on each slot."""
        if not self.has_slots:
            raise UserError("An rnn has no placeholders to look at. Use `source_map` for it.")
        weights = self._probe.attention(self._generation(example), self._layer - 1)
        slot_count = self._probe.slot_count(len(weights))
        on_source = weights[:, :, :-slot_count].sum(axis=2, keepdims=True)
        on_slots = weights[:, :, -slot_count:]
        return np.concatenate([on_source, on_slots], axis=2)


def by_part(weights: Float[np.ndarray, "steps heads columns"]) -> Float[np.ndarray, "heads 3"]:
    """Returns the mean over the steps for each of PARTS. The current slot counts as past."""
    steps, _, columns = weights.shape
    is_past = np.tri(steps, columns - 1, dtype=bool)[:, None]
    source = weights[:, :, 0]
    past = weights[:, :, 1:].sum(axis=2, where=is_past)
    future = weights[:, :, 1:].sum(axis=2, where=~is_past)
    return np.stack([source, past, future], axis=2).mean(axis=0, dtype=float)


def _figures() -> ModuleType:
    """Imports the figures when one is wanted, since Matplotlib takes a second."""
    from bison_jax.inference.analysis import figures

    return figures


def _checked_number(name: str, number: Any, count: int) -> int:
    if not isinstance(number, numbers.Integral) or not 1 <= int(number) <= count:
        raise UserError(f"There is no {name} {number!r}. Choose from 1 to {count}.")
    return int(number)
