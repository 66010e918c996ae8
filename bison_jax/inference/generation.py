"""One output, and how it shows itself in a terminal and in a notebook."""

import html
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bison_jax.data.examples import Group, references

_PLACEHOLDER = "_"
_SHOWN = 20  # generations of a list, in a notebook


@dataclass(frozen=True)
class Generation:
    source: str
    text: str
    token_ids: list[int]  # without the closing [SEP]
    order: list[int]  # the step, from 0, at which each token was uncovered; -1 for a template's
    truncated: bool  # the source was cut
    tokens: list[str] = field(default_factory=list, repr=False)  # as the vocabulary spells them
    # The model's, in that step. Their last digits vary with the batch, so they are not compared.
    log_probs: list[float] = field(default_factory=list, repr=False, compare=False)
    sample: int = 0  # which of the source's samples, or of its best outputs, this is
    # The sum of the log-probabilities, with the closing token's.
    score: float = field(default=0.0, repr=False, compare=False)
    finished: bool = True  # false if the output reached a limit before the model ended it
    # The chance that it is exactly right, as dev showed. None where that could not be told.
    p_correct: float | None = field(default=None, compare=False)
    error: str | None = None  # why there is no output; the text is then empty
    # What follows is for the package itself.
    codes: list[int] = field(default_factory=list, repr=False, compare=False)  # with their forms
    pieces: int = field(default=1, repr=False, compare=False)  # that the source was read in

    def _repr_html_(self) -> str:
        cells = map(_cell, self.tokens, self.order, self.log_probs)
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="margin:0.8em 0">'
            f'<div style="opacity:0.65;white-space:pre-wrap">{_escaped(self.source)}</div>'
            f'<div style="font-size:1.15em;margin:0.2em 0;white-space:pre-wrap">'
            f"{_escaped(self.text)}</div>"
            f"<div>{_escaped(self.error or ('' if self.finished else 'It is unfinished.'))}</div>"
            f"<div>{''.join(cells)}</div></div>"
        )


class Generations(list[Generation]):
    """A list that a notebook shows as its members show themselves."""

    def _repr_html_(self) -> str:
        rest = f"<div>and {len(self) - _SHOWN} more</div>" if len(self) > _SHOWN else ""
        return "".join(generation._repr_html_() for generation in self[:_SHOWN]) + rest


def to_row(generation: Generation, controls: Mapping[str, Any], log_probs: bool) -> dict[str, Any]:
    """With the fields that these controls add."""
    samples, best = controls.get("samples", 1), controls.get("best", 1)
    row: dict[str, Any] = {
        "source": generation.source,
        "output": generation.text,
        "token_ids": generation.token_ids,
        "order": generation.order,
        "truncated": generation.truncated,
        "finished": generation.finished,
        "p_correct": None if generation.p_correct is None else round(generation.p_correct, 3),
    }
    if generation.error:
        return row | {"output": None, "error": generation.error}
    if samples * best > 1:
        row["sample"] = generation.sample
    if log_probs:
        row["log_probs"] = [round(value, 4) for value in generation.log_probs]
    if log_probs or "beams" in controls or best > 1:
        row["score"] = round(generation.score, 4)
    return row


def to_line(row: dict[str, Any], row_id: object) -> str:
    return json.dumps(row if row_id is None else {"id": row_id} | row, ensure_ascii=False) + "\n"


def with_references(generations: list[Generation], groups: list[Group]) -> str:
    """The JSON Lines of a scored split."""
    return "".join(
        to_line(to_row(generation, {}, False) | {"references": references(group)}, group[0].id)
        for generation, group in zip(generations, groups, strict=True)
    )


def uncovering(tokens: list[str], order: list[int]) -> dict[int, str]:
    """The output's slots after each step that uncovered one of them."""
    return {
        step: " ".join(
            token if uncovered <= step else _PLACEHOLDER
            for token, uncovered in zip(tokens, order, strict=True)
        )
        for step in sorted(set(order))
    }


def _cell(token: str, step: int, log_prob: float) -> str:
    """A token above its step and its probability, which also sets its shade."""
    probability = 0.0 if step < 0 else math.exp(log_prob)
    return (
        '<span style="display:inline-block;text-align:center;margin:1px;padding:1px 5px;'
        f'border-radius:3px;background:rgba(42,120,214,{0.08 + 0.42 * probability:.2f})">'
        f"{_escaped(token)}<br><small>"
        f"{'given' if step < 0 else f'step {step}, {probability:.0%}'}</small></span>"
    )


def _escaped(text: str) -> str:
    # In an element of its own, a $ or \ cannot open a formula.
    escaped = html.escape(text)
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
