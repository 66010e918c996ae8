"""Writes the tables as Markdown, from whatever has been measured so far."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

from bison_jax.paper.runs import Run
from bison_jax.paper.tables import OFFICIAL_TEST, Row, Table

# Gives a run's result for a measure, or None if that has not been measured yet.
ResultReader = Callable[[Run, str], dict[str, Any] | None]

_NOT_MEASURED = "·"
_LEGEND = (
    "Each cell is ours, as mean ± standard deviation where there are several seeds. *(In brackets: "
    "quoted from the paper.)* A dot stands for what is not measured yet. For DailyDialog, B-1 to "
    "B-4 are the separate n-gram precisions."
)
_NOTE_BY_TABLE = {
    "2": "This needs `sharc_test.json` in the data folder.",
    "3": "Beside the lookup stand the paper's figures for IR, another retrieval method.",
    "sweep": "Quoted from the paper: on dev the Gaussian with mean 0.5 and deviation 0.6 is best, "
    "3.4 B-4 above the best Bernoulli, 0.7.",
}


def render(heading: str, tables: Sequence[Table], read_result: ResultReader) -> str:
    lines = [f"# {heading}", "", _LEGEND]
    for table in tables:
        name = "Sweep" if table.number == "sweep" else f"Table {table.number}"
        lines += ["", f"## {name}: {table.title}", ""]
        headings = ["", *table.columns]
        lines.append(_table_line(headings))
        lines.append("|" + "---|" * len(headings))
        for row in table.rows:
            lines.append(_table_line(_row_cells(table, row, read_result)))
        if table.number in _NOTE_BY_TABLE:
            lines += ["", _NOTE_BY_TABLE[table.number]]
    return "\n".join(lines) + "\n"


def _row_cells(table: Table, row: Row, read_result: ResultReader) -> list[str]:
    results = []
    for run in row.runs:
        result = read_result(run, row.measure)
        if result:
            results.append(result)

    label = row.label
    # Only the best seed takes the official test, so that row is complete with one result.
    if 0 < len(results) < len(row.runs) and row.measure != OFFICIAL_TEST:
        label += f" ({len(results)} of {len(row.runs)} seeds)"

    cells = [label]
    for column, score_path in enumerate(table.columns.values()):
        keys = (*row.key_prefix, *score_path.split("."))
        values = [_look_up(result, keys) for result in results]
        cell = _format_values([value for value in values if value is not None])
        if column < len(row.quoted):
            cell += f" *({row.quoted[column]})*"
        cells.append(cell)
    return cells


def _look_up(result: dict[str, Any], keys: Sequence[str]) -> Any:
    """Follows the keys into nested dictionaries, and returns None if one is missing."""
    value: Any = result
    for key in keys:
        if not value:
            return None
        value = value.get(key)
    return value


def _format_values(values: list[Any]) -> str:
    """Writes the mean of the seeds' values, with their deviation if there are several."""
    if not values:
        return _NOT_MEASURED
    first = values[0]
    if isinstance(first, dict):  # Attention brings its own mean and deviation, over the heads.
        return f"{first['mean']:.1f} ± {first['std']:.1f}"
    digits = 0 if isinstance(first, int) else 1
    text = f"{statistics.fmean(values):.{digits}f}"
    if len(values) > 1:
        text += f" ± {statistics.stdev(values):.{digits}f}"
    return text


def _table_line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
