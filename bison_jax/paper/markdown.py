"""The tables as Markdown, from whatever has been measured so far."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from bison_jax.paper.runs import Run
from bison_jax.paper.tables import OFFICIAL_TEST, Row, Table

Measured = Callable[[Run, str], dict[str, Any] | None]  # a run's result for a measure, if done

_LEGEND = (
    "Each cell is ours, as mean ± standard deviation where there are several seeds. *(In brackets: "
    "quoted from the paper.)* A dot stands for what is not measured yet. For DailyDialog, B-1 to "
    "B-4 are the separate n-gram precisions."
)
_NOTES = {
    "2": "This needs `sharc_test.json` in the data folder.",
    "3": "Beside the lookup stand the paper's figures for IR, another retrieval method.",
    "sweep": "Quoted from the paper: on dev the Gaussian with mean 0.5 and deviation 0.6 is best, "
    "3.4 B-4 above the best Bernoulli, 0.7.",
}


def render(heading: str, tables: Sequence[Table], measured: Measured) -> str:
    lines = [f"# {heading}", "", _LEGEND]
    for table in tables:
        name = "Sweep" if table.number == "sweep" else f"Table {table.number}"
        lines += ["", f"## {name}: {table.title}", ""]
        lines += [_line(["", *table.columns]), "|" + "---|" * (len(table.columns) + 1)]
        lines += [_line(list(_cells(table, row, measured))) for row in table.rows]
        lines += ["", _NOTES[table.number]] if table.number in _NOTES else []
    return "\n".join(lines) + "\n"


def _cells(table: Table, row: Row, measured: Measured) -> Iterator[str]:
    results = [result for run in row.runs if (result := measured(run, row.measure))]
    is_partial = 0 < len(results) < len(row.runs) and row.measure != OFFICIAL_TEST
    yield f"{row.label} ({len(results)} of {len(row.runs)} seeds)" if is_partial else row.label
    for place, path in enumerate(table.columns.values()):
        keys = (*row.within, *path.split("."))
        values = [_at(result, keys) for result in results]
        quoted = f" *({row.quoted[place]})*" if place < len(row.quoted) else ""
        yield _summary([value for value in values if value is not None]) + quoted


def _at(result: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        result = (result or {}).get(key)
    return result


def _summary(values: list[Any]) -> str:
    if not values:
        return "·"
    if isinstance(values[0], dict):
        return f"{values[0]['mean']:.1f} ± {values[0]['std']:.1f}"
    digits = 0 if isinstance(values[0], int) else 1
    spread = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.{digits}f}{spread}"


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
