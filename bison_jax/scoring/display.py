"""Lays out scores for a terminal."""

import json

from bison_jax.runtime.log import printable
from bison_jax.scoring import records
from bison_jax.scoring.tally import Scores


def as_json(results: dict[str, Scores]) -> str:
    """Returns each split's scores as JSON, with one line for each key, however deep its value."""
    splits = []
    for split, scores in results.items():
        lines = [f"    {json.dumps(key)}: {json.dumps(value)}" for key, value in scores.items()]
        body = ",\n".join(lines)
        splits.append(f'\n  "{split}": {{\n{body}\n  }}')
    return "{" + ",".join(splits) + "\n}"


def as_text(scores: Scores) -> str:
    """Returns a table of the scores beside their baselines, and below it any details and notes."""
    paragraphs = [_score_table(scores)]

    shortcuts = scores.get("shortcuts", {})
    if "model_accuracy_where_wrong" in shortcuts:
        count = shortcuts["wrong_rows"]
        accuracy = shortcuts["model_accuracy_where_wrong"]
        paragraphs.append(
            f"On the {count} rows where the shortcuts fail, accuracy is {accuracy:.2f}."
        )

    if confusion := scores.get("confusion"):
        paragraphs.append(_confusion_table(confusion))

    if fields := scores.get("fields"):
        rows = [[printable(key), _format_cell(share)] for key, share in fields.items()]
        paragraphs.append(_format_table([["field", "right"], *rows]))
    if mistakes := scores.get("mistakes"):
        paragraphs.append("\n".join(printable(records.as_words(each)) for each in mistakes))

    notes = [f"{name}  {value}" for name, value in scores.items() if isinstance(value, str)]
    if notes:
        paragraphs.append("\n".join(notes))
    return "\n\n".join(paragraphs)


def _score_table(scores: Scores) -> str:
    """Returns a row for each score that is a number, and a column for each comparison there is."""
    lookup = scores.get("lookup", {})
    difference = scores.get("difference", {})
    possible_columns = {
        "score": scores,
        "95% interval": scores.get("intervals"),
        "novel part": scores.get("novel"),
        "lookup": lookup,
        "its novel part": lookup.get("novel"),
        "copy": scores.get("copy"),
        "shortcuts": scores.get("shortcuts"),
        "less the other": difference,
        "its interval": difference.get("intervals"),
    }
    columns = {title: column for title, column in possible_columns.items() if column}
    rows = [["", *columns]]
    for name, value in scores.items():
        if isinstance(value, (int, float)):
            cells = [_format_cell(column.get(name)) for column in columns.values()]
            rows.append([name, *cells])
    return _format_table(rows)


def _confusion_table(confusion: dict[str, dict[str, int]]) -> str:
    rows = [["gold \\ given", *confusion]]
    for gold_class, counts in confusion.items():
        cells = [str(count) for count in counts.values()]
        rows.append([gold_class, *cells])
    return _format_table(rows)


def _format_cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, list):  # an interval
        return " to ".join(_format_cell(bound) for bound in value)
    if isinstance(value, float):
        return f"{value:.2f}"
    return str(value)


def _format_table(rows: list[list[str]]) -> str:
    """Aligns the first column to the left, and the others to the right."""
    name_width, *widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for name, *cells in rows:
        padded = [cell.rjust(width) for cell, width in zip(cells, widths, strict=True)]
        lines.append("  ".join([name.ljust(name_width), *padded]).rstrip())
    return "\n".join(lines)
