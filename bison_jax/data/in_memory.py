"""Turns rows in memory, such as a DataFrame's or a Dataset's, into the JSON Lines of a file."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bison_jax.data import chats, columns, side_columns
from bison_jax.data.examples import ReadRequest, Record
from bison_jax.errors import UserError

_LARGEST_EXACT_FLOAT = 2**53  # A larger whole number has lost its last digits.
_PANDAS_TYPES_OF_A_GAP = ("NAType", "NaTType")


def to_json_lines(rows: Any, argument_name: str, request: ReadRequest) -> str:
    """Returns a line for each row. Errors call the rows by the name of `fit`'s argument."""
    wanted_columns = columns.requested_names(request)
    # A Dataset's features tell which columns hold classes. A DataFrame may have such a column.
    features = None if _is_pandas(rows) else getattr(rows, "features", None)
    records = []
    for index, row in enumerate(_as_iterable(rows, argument_name)):
        record = _as_record(row, wanted_columns, f"{argument_name}[{index}]")
        record = _without_unused_columns(record, wanted_columns)
        records.append(_plain(record, features))

    for column in {column for record in records for column in record}:
        cells = [record.get(column) for record in records]
        # A DataFrame's column stays one of floats when the rows with its gaps are dropped.
        may_have_had_gaps = None in cells or _is_pandas(rows)
        if may_have_had_gaps and all(cell is None or _is_whole_float(cell) for cell in cells):
            _restore_whole_numbers(records, column)
    return "".join(json.dumps(record, default=str) + "\n" for record in records)


def _is_pandas(rows: Any) -> bool:
    return hasattr(rows, "iterrows")


def _as_iterable(rows: Any, argument_name: str) -> Iterable[Any]:
    """Returns what yields the rows one by one, which a DataFrame itself does not."""
    if _is_pandas(rows):
        arrays = [cells.array for _, cells in rows.items()]  # These keep each cell's own type.
        return (dict(zip(rows.columns, row, strict=True)) for row in zip(*arrays, strict=True))
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True)
    if isinstance(rows, (Mapping, bytes)) or not isinstance(rows, Iterable):
        raise UserError(
            f"{argument_name} must be a path, a list of pairs, a DataFrame or a Dataset, not "
            f"{type(rows).__name__}. Of a DatasetDict, give one split, and to cut a Dataset, use "
            "its method select."
        )
    return rows


def _as_record(row: Any, wanted_columns: list[str], place: str) -> Record:
    if chats.is_chat(row):
        return {"messages": row}
    if isinstance(row, (list, tuple, np.ndarray)) and len(row) == len(wanted_columns):
        return dict(zip(wanted_columns, row, strict=True))
    if isinstance(row, Mapping):
        return {str(column): cell for column, cell in row.items()}
    raise UserError(f"{place} is {row!r:.60}. Give a pair of texts, or a dict.")


def _without_unused_columns(record: Record, wanted_columns: list[str]) -> Record:
    """Returns the wanted and the side columns, or the whole record if it lacks a wanted one."""
    wanted = {columns.normalize_name(column) for column in wanted_columns}
    used = {}
    missing = set(wanted)
    for column, value in record.items():
        name = columns.normalize_name(column)
        if name in wanted or side_columns.is_read(column):
            used[column] = value
            missing.discard(name)
    return record if missing else used


def _plain(value: Any, feature: Any) -> Any:
    """Returns a value in Python's own types, with None for a gap and the name for a class."""
    if isinstance(value, np.floating):
        value = float(str(value))  # A float32's 0.1 would otherwise become 0.10000000149011612.
    elif hasattr(value, "tolist"):
        value = value.tolist()
    feature = _member_feature(feature)

    if isinstance(value, (list, tuple)):
        return [_plain(member, feature) for member in value]
    if isinstance(value, Mapping):
        features = feature if isinstance(feature, Mapping) else {}
        return {key: _plain(member, features.get(key)) for key, member in value.items()}
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    is_nan = isinstance(value, float) and np.isnan(value)
    if is_nan or type(value).__name__ in _PANDAS_TYPES_OF_A_GAP:
        return None
    if hasattr(feature, "names") and isinstance(value, (int, float)):
        # A Dataset holds a class as its number, and a negative one for none.
        return feature.names[int(value)] if value >= 0 else None
    return value


def _member_feature(feature: Any) -> Any:
    """Returns what describes the members of a list, or the feature itself if it is not a list's."""
    if isinstance(feature, list):
        return _member_feature(feature[0])
    if hasattr(feature, "feature"):
        return _member_feature(feature.feature)
    return feature


def _is_whole_float(value: Any) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT


def _restore_whole_numbers(records: list[Record], column: str) -> None:
    """Undoes what pandas does to a column of whole numbers with a gap: it makes 7.0 of 7."""
    for record in records:
        if record.get(column) is not None:
            record[column] = int(record[column])
