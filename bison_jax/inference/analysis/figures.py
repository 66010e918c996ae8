"""Draws the figures of an analysis.

It does not use pyplot, so it needs no screen and leaves no global state. The sizes of figures are
in inches: a margin for the labels, plus some room for each head, token or row.
"""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from bison_jax.inference.generation import Generation
from bison_jax.runtime.log import printable

# These two can be told apart in grey, and by the colour-blind.
_BLUE = "#2a6fb0"
_ORANGE = "#e08214"
_DARK_GREY = "0.25"

_PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A user's $ stays a $.
_NOTEBOOK_DOTS_PER_INCH = 110
_TITLE_CHARACTERS_PER_INCH = 14
_BAR_WIDTH = 0.38  # as a share of the distance between two heads
_BAR_OFFSET = 0.2  # of each of a head's two bars from its tick
_MIN_DIVISOR = 1e-30
_MAX_WIDTH_INCHES = 100
_TOKENS_PER_ROW = 14
_MAX_FONT_SIZE_TIMES_LENGTH = 74  # A longer token gets a smaller font, so that it fits its cell.


class Figure(matplotlib.figure.Figure):
    """This is a Matplotlib figure that a notebook shows without any set-up."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png", dpi=_NOTEBOOK_DOTS_PER_INCH)
        return content.getvalue()


def head_bars(future_shares: np.ndarray, layer: int) -> Figure:
    """Draws the paper's figures 3 and 4: how each head divides its attention on the slots.

    `future_shares` [heads] are the percentages that go to later placeholders.
    """
    heads = np.arange(1, len(future_shares) + 1)
    width = max(4.2, 1.4 + 0.42 * len(heads))
    figure = Figure((width, 3), layout="constrained")
    axes = figure.subplots()

    def draw_bars(positions: np.ndarray, shares: np.ndarray, colour: str, label: str) -> None:
        bars = axes.bar(positions, shares, _BAR_WIDTH, color=colour, label=label)
        axes.bar_label(bars, fmt="%.0f", fontsize=7, padding=1)

    past_shares = 100 - future_shares
    draw_bars(heads - _BAR_OFFSET, past_shares, _BLUE, "past: written tokens and the slot itself")
    draw_bars(heads + _BAR_OFFSET, future_shares, _ORANGE, "future: later placeholders")
    axes.set(xticks=heads, xlabel=f"head of layer {layer}", ylim=(0, 105))
    axes.set_ylabel("% of the attention on slots")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", frameon=False, fontsize=9)
    return figure


def heat_map(weights: np.ndarray, tokens: Sequence[str], source: str, caption: str) -> Figure:
    """Draws the paper's figures 2, 5 and 6: which slots a head attends to in each step.

    `weights` [steps, 1 + T] hold the attention on the whole source, and then on each slot. `tokens`
    has the token that each step wrote.
    """
    steps = len(tokens)
    slot_weights = weights[:, 1:]
    shares = 100 * slot_weights / np.maximum(slot_weights.sum(axis=1, keepdims=True), _MIN_DIVISOR)
    # The output's slots make a square, and all later slots are summed in one column beside it.
    output_shares = shares[:, :steps]
    later_shares = shares[:, steps:].sum(axis=1, keepdims=True)

    side = max(0.28 * steps, 2.4)
    figure = Figure((side + 2.9, side + 1.9), layout="constrained")
    axes, later_axes = figure.subplots(1, 2, width_ratios=(steps, 1), sharey=True)
    highest_share = max(output_shares.max(), later_shares.max())
    style: dict[str, Any] = {"aspect": "auto", "cmap": "Blues", "vmin": 0, "vmax": highest_share}
    image = axes.imshow(output_shares, **style)
    later_axes.imshow(later_shares, **style)

    labels = _tick_labels(tokens)
    axes.set_xticks(range(steps), labels, rotation=90, fontsize=9, **_PLAIN_TEXT)
    axes.set_yticks(range(steps), labels, fontsize=9, **_PLAIN_TEXT)
    later_axes.set_xticks([0], ["all later"], rotation=90, fontsize=9, style="italic")
    later_axes.tick_params(left=False)
    for step in range(steps):  # A box marks the slot that the step writes.
        axes.add_patch(Rectangle((step - 0.5, step - 0.5), 1, 1, fill=False, color=_ORANGE))
    axes.set_xlabel("slot attended to; right of the boxes, still a placeholder", fontsize=9)
    axes.set_ylabel("token being written", fontsize=9)
    colour_bar = figure.colorbar(image, ax=later_axes, fraction=1, pad=0.3)
    colour_bar.set_label(caption, fontsize=9)
    _set_title(figure, source)
    return figure


def source_map(
    weights: Sequence[Sequence[float]], source: Sequence[str], tokens: Sequence[str], caption: str
) -> Figure:
    """Draws what each output token drew on, from `weights` [output tokens, source tokens]."""
    # An empty output is drawn as one blank row.
    weights = weights or [[0.0] * len(source)]
    tokens = tokens or ["(empty)"]
    shares = 100 * np.array(weights)

    width = min(2.6 + 0.15 * len(source), _MAX_WIDTH_INCHES)
    height = max(1.5 + 0.19 * len(shares), 3.2)
    figure = Figure((width, height), layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=100)
    source_labels = _tick_labels(source)
    axes.set_xticks(range(len(source)), source_labels, rotation=90, fontsize=8, **_PLAIN_TEXT)
    axes.set_yticks(range(len(shares)), _tick_labels(tokens), fontsize=9, **_PLAIN_TEXT)
    axes.set(xlabel="source", ylabel="output")
    # Dividing by the width keeps the colour bar equally thick in every figure.
    colour_bar = figure.colorbar(image, fraction=0.2 / width, pad=0.1 / width)
    colour_bar.set_label(caption, fontsize=8)
    return figure


def orders(generations: Mapping[str, Generation]) -> Figure:
    """Draws each strategy's tokens, numbered and shaded by the step that uncovered them."""
    row_counts = [_row_count(generation) for generation in generations.values()]
    height = 0.7 + 0.42 * sum(row_counts) + 0.32 * len(generations)
    figure = Figure((9, height), layout="constrained")
    panels = figure.subplots(len(generations), height_ratios=row_counts, squeeze=False)[:, 0]
    for axes, (strategy, generation) in zip(panels, generations.items(), strict=True):
        axes.set(xlim=(0, _TOKENS_PER_ROW), ylim=(_row_count(generation), 0))
        axes.set_title(strategy, loc="left", fontsize=9, fontweight="bold", pad=3, **_PLAIN_TEXT)
        axes.axis("off")
        _draw_token_cells(axes, generation)
    first_generation = next(iter(generations.values()))
    _set_title(figure, first_generation.source)
    return figure


def _row_count(generation: Generation) -> int:
    return max(1, math.ceil(len(generation.tokens) / _TOKENS_PER_ROW))


def _draw_token_cells(axes: Axes, generation: Generation) -> None:
    """Draws a cell of size 1 × 1 for each token. The earlier its step, the darker it is."""
    if not generation.tokens:
        axes.text(0, 0.5, "(empty)", va="center", fontsize=9, style="italic")
    first_step = min(generation.order, default=0)
    last_step = max(generation.order, default=0)
    centred: dict[str, Any] = {"ha": "center", "va": "center", **_PLAIN_TEXT}
    for index, (token, step) in enumerate(zip(generation.tokens, generation.order, strict=True)):
        row, column = divmod(index, _TOKENS_PER_ROW)
        earliness = 1 - (step - first_step) / max(last_step - first_step, 1)
        opacity = 0.07 + 0.5 * earliness
        corner = (column + 0.03, row + 0.04)  # This leaves a thin gap around the cell.
        axes.add_patch(Rectangle(corner, 0.94, 0.92, facecolor=(_BLUE, opacity)))
        font_size = min(9, _MAX_FONT_SIZE_TIMES_LENGTH / max(len(token), 1))
        axes.text(column + 0.5, row + 0.36, printable(token), fontsize=font_size, **centred)
        axes.text(column + 0.5, row + 0.76, str(step + 1), fontsize=7, color=_DARK_GREY, **centred)


def _tick_labels(tokens: Sequence[str]) -> list[str]:
    return [printable(token) for token in tokens]


def _set_title(figure: Figure, source: str) -> None:
    """Puts the start of the source above the figure, in at most two lines."""
    line_width = int(_TITLE_CHARACTERS_PER_INCH * figure.get_figwidth())
    text = printable(" ".join(source.split()))
    lines = textwrap.wrap(text, line_width, max_lines=2, placeholder=" …")
    figure.suptitle("\n".join(lines), fontsize=9, color=_DARK_GREY, **_PLAIN_TEXT)
