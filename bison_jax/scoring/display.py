"""Scores laid out for a terminal."""

import json
from collections.abc import Iterator

from bison_jax.scoring.tally import Scores


def as_json(results: dict[str, Scores]) -> str:
    """With a line for each key of a split, however deep its value."""

    def lines(scores: Scores) -> str:
        return ",\n".join(f"    {json.dumps(key)}: {json.dumps(x)}" for key, x in scores.items())

    splits = (f'\n  "{split}": {{\n{lines(scores)}\n  }}' for split, scores in results.items())
    return "{" + ",".join(splits) + "\n}"


def as_text(scores: Scores) -> str:
    difference = scores.get("difference", {})
    columns = {
        "score": scores,
        "95% interval": scores.get("intervals"),
        "novel part": scores.get("novel"),
        "lookup": scores.get("lookup"),
        "its novel part": scores.get("lookup", {}).get("novel"),
        "copy": scores.get("copy"),
        "shortcuts": scores.get("shortcuts"),
        "less the other": difference,
        "its interval": difference.get("intervals"),
    }
    shown = {title: column for title, column in columns.items() if column}
    rows = [["", *shown]] + [
        [name, *(_cell(column.get(name)) for column in shown.values())]
        for name, value in scores.items()
        if isinstance(value, (int, float))
    ]
    lines = list(_aligned(rows))
    if "model_accuracy_where_wrong" in (shortcuts := scores.get("shortcuts", {})):
        count, accuracy = shortcuts["wrong_rows"], shortcuts["model_accuracy_where_wrong"]
        lines += ["", f"On the {count} rows where the shortcuts fail, accuracy is {accuracy:.2f}."]
    if confusion := scores.get("confusion"):
        counts = [[gold, *map(str, given.values())] for gold, given in confusion.items()]
        lines += ["", *_aligned([["gold \\ given", *confusion], *counts])]
    if notes := [f"{name}  {value}" for name, value in scores.items() if isinstance(value, str)]:
        lines += ["", *notes]
    return "\n".join(lines)


def _cell(value: object) -> str:
    if isinstance(value, list):
        return " to ".join(map(_cell, value))
    return "" if value is None else f"{value:.2f}" if isinstance(value, float) else str(value)


def _aligned(rows: list[list[str]]) -> Iterator[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
