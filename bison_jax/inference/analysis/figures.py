"""The pictures. They use no pyplot, so they need no screen and leave no global state."""

import io
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib.figure
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from bison_jax.inference.generation import Generation
from bison_jax.runtime.log import printable

_PAST, _FUTURE = "#2a6fb0", "#e08214"  # told apart in grey, and by the colour-blind
_AS_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A user's $ stays a $.
_TOKENS_A_ROW = 14


class Figure(matplotlib.figure.Figure):
    """A notebook shows it without any set-up."""

    def _repr_png_(self) -> bytes:
        content = io.BytesIO()
        self.savefig(content, format="png", dpi=110)
        return content.getvalue()


def head_bars(future_shares: np.ndarray, layer: int) -> Figure:
    """The paper's figures 3 and 4, from each head's percentage [heads] on the future."""
    heads = np.arange(1, len(future_shares) + 1)
    figure = Figure((max(4.2, 1.4 + 0.42 * len(heads)), 3), layout="constrained")
    axes = figure.subplots()
    for side, shares, colour, label in (
        (-1, 100 - future_shares, _PAST, "past: written tokens and the slot itself"),
        (1, future_shares, _FUTURE, "future: later placeholders"),
    ):
        bars = axes.bar(heads + side * 0.2, shares, 0.38, color=colour, label=label)
        axes.bar_label(bars, fmt="%.0f", fontsize=7, padding=1)
    axes.set(xticks=heads, xlabel=f"head of layer {layer}", ylim=(0, 105))
    axes.set_ylabel("% of the attention on slots")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper left", frameon=False, fontsize=9)
    return figure


def heat_map(weights: np.ndarray, tokens: Sequence[str], source: str, caption: str) -> Figure:
    """The paper's figures 2, 5 and 6, from weights [steps, 1 + T] and each step's token."""
    size = len(tokens)
    slots = weights[:, 1:]
    shares = 100 * slots / np.maximum(slots.sum(axis=1, keepdims=True), 1e-30)
    side = max(0.28 * size, 2.4)
    figure = Figure((side + 2.9, side + 1.9), layout="constrained")
    axes, beyond = figure.subplots(1, 2, width_ratios=(size, 1), sharey=True)
    rest = shares[:, size:].sum(axis=1, keepdims=True)
    highest = max(shares[:, :size].max(), rest.max())
    style: dict[str, Any] = {"cmap": "Blues", "vmin": 0, "vmax": highest}
    image = axes.imshow(shares[:, :size], aspect="auto", **style)
    beyond.imshow(rest, aspect="auto", **style)
    labels = list(map(printable, tokens))
    axes.set_xticks(range(size), labels, rotation=90, fontsize=9, **_AS_TEXT)
    axes.set_yticks(range(size), labels, fontsize=9, **_AS_TEXT)
    beyond.set_xticks([0], ["all later"], rotation=90, fontsize=9, style="italic")
    beyond.tick_params(left=False)
    for step in range(size):
        axes.add_patch(Rectangle((step - 0.5, step - 0.5), 1, 1, fill=False, color=_FUTURE))
    axes.set_xlabel("slot attended to; right of the boxes, still a placeholder", fontsize=9)
    axes.set_ylabel("token being written", fontsize=9)
    figure.colorbar(image, ax=beyond, fraction=1, pad=0.3).set_label(caption, fontsize=9)
    _title(figure, source)
    return figure


def source_map(
    weights: Sequence[Sequence[float]], source: Sequence[str], tokens: Sequence[str], caption: str
) -> Figure:
    """From weights [output tokens, source tokens]."""
    shares = 100 * np.array(weights or [[0.0] * len(source)])
    size = (min(2.6 + 0.15 * len(source), 100), max(1.5 + 0.19 * len(shares), 3.2))
    figure = Figure(size, layout="constrained")
    axes = figure.subplots()
    image = axes.imshow(shares, aspect="auto", cmap="Blues", vmin=0, vmax=100)
    labels = list(map(printable, source))
    axes.set_xticks(range(len(source)), labels, rotation=90, fontsize=8, **_AS_TEXT)
    labels = list(map(printable, tokens or ["(empty)"]))
    axes.set_yticks(range(len(shares)), labels, fontsize=9, **_AS_TEXT)
    axes.set(xlabel="source", ylabel="output")
    figure.colorbar(image, fraction=0.2 / size[0], pad=0.1 / size[0]).set_label(caption, fontsize=8)
    return figure


def orders(generations: Mapping[str, Generation]) -> Figure:
    """A strip of tokens for each strategy, numbered and shaded by the step that uncovered them."""
    rows = [max(1, -(-len(each.tokens) // _TOKENS_A_ROW)) for each in generations.values()]
    figure = Figure((9, 0.7 + 0.42 * sum(rows) + 0.32 * len(rows)), layout="constrained")
    panels = figure.subplots(len(rows), height_ratios=rows, squeeze=False)[:, 0]
    for axes, count, (name, generation) in zip(panels, rows, generations.items(), strict=True):
        axes.set(xlim=(0, _TOKENS_A_ROW), ylim=(count, 0))
        axes.set_title(name, loc="left", fontsize=9, fontweight="bold", pad=3, **_AS_TEXT)
        axes.axis("off")
        _strip(axes, generation)
    _title(figure, next(iter(generations.values())).source)
    return figure


def _strip(axes: Axes, generation: Generation) -> None:
    if not generation.tokens:
        axes.text(0, 0.5, "(empty)", va="center", fontsize=9, style="italic")
    first, last = min(generation.order, default=0), max(generation.order, default=0)
    for place, (token, step) in enumerate(zip(generation.tokens, generation.order, strict=True)):
        row, column = divmod(place, _TOKENS_A_ROW)
        earliness = 1 - (step - first) / max(last - first, 1)
        shade = (_PAST, 0.07 + 0.5 * earliness)
        axes.add_patch(Rectangle((column + 0.03, row + 0.04), 0.94, 0.92, facecolor=shade))
        size = min(9, 74 / max(len(token), 1))
        middle: dict[str, Any] = {"ha": "center", "va": "center", **_AS_TEXT}
        axes.text(column + 0.5, row + 0.36, printable(token), fontsize=size, **middle)
        axes.text(column + 0.5, row + 0.76, str(step + 1), fontsize=7, color="0.25", **middle)


def _title(figure: Figure, source: str) -> None:
    width = int(14 * figure.get_figwidth())
    lines = textwrap.wrap(printable(" ".join(source.split())), width, max_lines=2, placeholder=" …")
    figure.suptitle("\n".join(lines), fontsize=9, color="0.25", **_AS_TEXT)
