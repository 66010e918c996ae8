"""Defines a model's output, and how it is shown in JSON, in a terminal and in a notebook."""

import html
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from bison_jax.data.examples import Group, references
from bison_jax.inference.chances import Confidence

PLACEHOLDER_SIGN = "_"  # how a covered slot is printed

_MAX_SHOWN_IN_NOTEBOOK = 20  # generations of a list
_P_CORRECT_DIGITS = 3
_LOG_PROB_DIGITS = 4
# In a notebook, a token's background grows from the least opacity with its probability.
_MIN_OPACITY = 0.08
_OPACITY_RANGE = 0.42


@dataclass(frozen=True)
class Generation:
    """Holds one output for one source, with the order in which its tokens were uncovered."""

    source: str
    text: str
    token_ids: list[int]  # without the closing [SEP]
    order: list[int]  # the step, from 0, at which each token was uncovered; -1 for a template's
    truncated: bool  # true if the source was cut
    tokens: list[str] = field(default_factory=list, repr=False)  # as the vocabulary spells them
    # Each token's log-probability, in the step that uncovered it. The last digits vary with the
    # batch, so they are not compared.
    log_probs: list[float] = field(default_factory=list, repr=False, compare=False)
    sample: int = 0  # which of the source's samples, or of its best outputs, this is
    # The sum of the log-probabilities, including the closing token's. None if there is an error.
    score: float | None = field(default=0.0, repr=False, compare=False)
    finished: bool = True  # false if the output reached a limit before the model ended it
    # The chance that the text is exactly right, as held-out rows showed. None if it is unknown.
    p_correct: float | None = field(default=None, compare=False)
    error: str | None = None  # why there is no output; the text is then empty
    value: Any = field(default=None, repr=False, compare=False)  # the text parsed, if a record
    # If the source is unlike the training sources, this is true, and the chances are 0.
    unfamiliar: bool = field(default=False, compare=False)
    # For each top-level field of a record, the chance that it is right.
    p_fields: dict[str, float] | None = field(default=None, repr=False, compare=False)

    # The remaining fields are for the package itself.
    codes: list[int] = field(default_factory=list, repr=False, compare=False)  # tokens with forms
    piece_scores: list[float] = field(default_factory=list, repr=False, compare=False)
    field_scores: dict[str, float] | None = field(default=None, repr=False, compare=False)
    answered_by: str = field(default="model", repr=False, compare=False)  # or "fallback"
    passes: int = field(default=0, repr=False, compare=False)  # of the search, over all pieces
    piece_lengths: list[int] = field(default_factory=list, repr=False, compare=False)  # in tokens

    def __post_init__(self) -> None:
        if self.error:  # The sum over no tokens would be 0, which is the best score.
            object.__setattr__(self, "score", None)

    @property
    def pieces(self) -> int:
        """Returns how many pieces the source was read in."""
        return len(self.piece_scores)

    def with_chances(self, confidence: Confidence) -> "Generation":
        p_correct = confidence.p_correct(self.piece_scores, self.finished and not self.unfamiliar)
        p_fields = confidence.p_fields(self.field_scores, p_correct)
        return replace(self, p_correct=p_correct, p_fields=p_fields)

    def _repr_html_(self) -> str:
        note = ""
        if self.error:
            note = self.error
        elif not self.finished:
            note = "It is unfinished."
        elif self.unfamiliar:
            note = "The source is unlike those of training."
        cells = [
            _token_html(token, step, log_prob)
            for token, step, log_prob in zip(self.tokens, self.order, self.log_probs, strict=False)
        ]
        return (
            '<div class="tex2jax_ignore mathjax_ignore" style="margin:0.8em 0">'
            f'<div style="opacity:0.65;white-space:pre-wrap">{_escape(self.source)}</div>'
            '<div style="font-size:1.15em;margin:0.2em 0;white-space:pre-wrap">'
            f"{_escape(self.text)}</div>"
            f"<div>{_escape(note)}</div>"
            f"<div>{''.join(cells)}</div></div>"
        )


class Generations(list[Generation]):
    """This is a list that a notebook shows by showing its first members."""

    def _repr_html_(self) -> str:
        shown = self[:_MAX_SHOWN_IN_NOTEBOOK]
        parts = [generation._repr_html_() for generation in shown]
        if len(self) > len(shown):
            parts.append(f"<div>and {len(self) - len(shown)} more</div>")
        return "".join(parts)


def to_row(generation: Generation, controls: Mapping[str, Any], log_probs: bool) -> dict[str, Any]:
    """Returns the JSON object that `generate` and the server give for an output.

    The controls with which it was generated decide whether it has a `sample` and a `score`.
    """
    row: dict[str, Any] = {
        "source": generation.source,
        "output": generation.text,
        "token_ids": generation.token_ids,
        "order": generation.order,
        "truncated": generation.truncated,
        "finished": generation.finished,
        "p_correct": _rounded(generation.p_correct, _P_CORRECT_DIGITS),
        "unfamiliar": generation.unfamiliar,
    }
    if generation.error:
        row["output"] = None
        row["error"] = generation.error
    if generation.value is not None:
        row["value"] = generation.value
    if generation.p_fields is not None:
        chances = generation.p_fields.items()
        row["p_fields"] = {key: round(chance, _P_CORRECT_DIGITS) for key, chance in chances}

    samples = controls.get("samples", 1)
    best = controls.get("best", 1)
    if samples * best > 1:
        row["sample"] = generation.sample
    if log_probs:
        row["log_probs"] = [round(value, _LOG_PROB_DIGITS) for value in generation.log_probs]
    if log_probs or "beams" in controls or best > 1:
        row["score"] = _rounded(generation.score, _LOG_PROB_DIGITS)
    return row


def as_unfamiliar(row: dict[str, Any]) -> dict[str, Any]:
    """Returns a row of `to_row` as it is for an unfamiliar source."""
    row = row | {"unfamiliar": True}
    if row["p_correct"] is not None:
        row["p_correct"] = 0.0
    if "p_fields" in row:
        row["p_fields"] = dict.fromkeys(row["p_fields"], 0.0)
    return row


def _rounded(number: float | None, digits: int) -> float | None:
    return None if number is None else round(number, digits)


def to_json_line(row: dict[str, Any], row_id: object) -> str:
    """Returns the row as a line of JSON, which starts with its id if it has one."""
    if row_id is not None:
        row = {"id": row_id} | row
    return json.dumps(row, ensure_ascii=False) + "\n"


def json_lines_with_references(generations: list[Generation], groups: list[Group]) -> str:
    """Returns the JSON Lines of a scored split, in which each output has its references."""
    lines = []
    for generation, group in zip(generations, groups, strict=True):
        row = to_row(generation, controls={}, log_probs=False)
        row["references"] = references(group)
        lines.append(to_json_line(row, group[0].id))
    return "".join(lines)


def uncovering(tokens: list[str], order: list[int]) -> dict[int, str]:
    """Returns the output's slots as text, after each step that uncovered one of them.

    The tokens x, y and z with the order [2, 0, 2] give {0: "_ y _", 2: "x y z"}.
    """
    slots_by_step = {}
    for step in sorted(set(order)):
        slots = [
            token if token_step <= step else PLACEHOLDER_SIGN
            for token, token_step in zip(tokens, order, strict=True)
        ]
        slots_by_step[step] = " ".join(slots)
    return slots_by_step


def _token_html(token: str, step: int, log_prob: float) -> str:
    """Shows a token above its step and its probability, which also sets its shade."""
    if step < 0:  # The template gave this token.
        probability = 0.0
        caption = "given"
    else:
        probability = math.exp(log_prob)
        caption = f"step {step}, {probability:.0%}"
    opacity = _MIN_OPACITY + _OPACITY_RANGE * probability
    return (
        '<span style="display:inline-block;text-align:center;margin:1px;padding:1px 5px;'
        f'border-radius:3px;background:rgba(42,120,214,{opacity:.2f})">'
        f"{_escape(token)}<br><small>{caption}</small></span>"
    )


def _escape(text: str) -> str:
    # In an element of its own, a $ or \ cannot open a formula.
    escaped = html.escape(text)
    return escaped.replace("$", "<span>$</span>").replace("\\", "<span>\\</span>")
