"""Implements `bison_jax.fit`, which trains on rows that may be in memory.

Such rows are written to files of JSON Lines, which the run then reads like any other file.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from bison_jax.config import Config, check_value, with_values
from bison_jax.data import columns, pairs
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError
from bison_jax.runtime import hosts, log, storage
from bison_jax.training import run, updating
from bison_jax.training.judging import report
from bison_jax.training.workdir import place_of

_log = logging.getLogger(__name__)
PathName = str | os.PathLike[str]


@log.to_standard_error()
def train(
    rows_by_split: Mapping[str, Any],  # For each split: a path, rows in memory, or None.
    column_names: Mapping[str, str | None],  # by their config keys, such as "data.source"
    minutes: float,
    workdir: PathName | None,
    update: PathName | None,
    started: float,  # the monotonic time from which the minutes count
) -> PathName:
    """Trains a model, logs the report on it, and returns the workdir.

    Rows from memory are kept in the workdir, so that the run can be resumed or updated.
    """
    config = _make_config(column_names, minutes, update)
    request = ReadRequest("train", config.data.source, config.data.target)
    # The default workdir is named for the config and the rows, so that the same call resumes.
    digest = hashlib.sha256(repr(config).encode())
    row_files: list[epath.Path] = []

    with tempfile.TemporaryDirectory(prefix="bison-") as folder:
        for split, rows in rows_by_split.items():
            if rows is None:
                path = None
            elif isinstance(rows, (str, os.PathLike)):
                path = rows
                examples = list(pairs.read(os.fspath(path), request))
                digest.update(repr(examples).encode())
            else:
                path = epath.Path(folder, f"{split}_rows.jsonl")
                argument_name = "pairs" if split == "train" else split
                text = "".join(_json_lines(rows, argument_name, request))
                digest.update(text.encode())
                storage.write_text(path, text)
                row_files.append(path)
            setattr(config.data, split, path)

        workdir = workdir or f"runs/fit-{digest.hexdigest()[:8]}"
        try:
            results = run.train(config, workdir, started=started)
        finally:
            if row_files and hosts.index() == 0:
                _copy_to_workdir(row_files, place_of(workdir).path)

    if hosts.index() == 0:
        _log.info("%s", report.text(workdir, results))
    return workdir


def _make_config(
    column_names: Mapping[str, str | None], minutes: float, update: PathName | None
) -> Config:
    check_value("train.minutes", minutes, name="minutes")
    config = updating.config_for(os.fspath(update)) if update else Config()
    given_names = {key: name for key, name in column_names.items() if name is not None}
    config = with_values(config, given_names)
    config.train.minutes = minutes
    return config


def _copy_to_workdir(files: list[epath.Path], workdir: epath.Path) -> None:
    """Copies the files that the workdir's config names, so that another run's workdir gets none."""
    config_file = workdir / "config.json"
    for file in files:
        quoted_path = json.dumps(os.fspath(file))
        if config_file.exists() and quoted_path in config_file.read_text():
            storage.copy(file, workdir / file.name)


def _json_lines(rows: Any, argument_name: str, request: ReadRequest) -> Iterator[str]:
    """Yields a line for each row. Errors call the rows by the name of `fit`'s argument."""
    rows = _as_iterable(rows, argument_name)
    class_names = _class_names_by_column(rows)
    wanted_columns = columns.requested_names(request)
    folded_columns = {columns.normalize_name(column) for column in wanted_columns}

    for index, row in enumerate(rows):
        if isinstance(row, (list, tuple, np.ndarray)) and len(row) == len(wanted_columns):
            record = dict(zip(wanted_columns, row, strict=True))
        elif isinstance(row, Mapping):
            record = dict(row)
        else:
            raise UserError(
                f"{argument_name}[{index}] is {row!r:.60}. Give a pair of texts, or a dict."
            )
        for column, names in class_names.items():
            if column in record:
                record[column] = _class_name(record[column], names)
        record = _without_unused_columns(record, folded_columns)
        yield json.dumps(record, default=_as_json_value) + "\n"


def _as_iterable(rows: Any, argument_name: str) -> Iterable[Any]:
    """Returns what yields the rows one by one, which a DataFrame itself does not."""
    if hasattr(rows, "iterrows"):  # pandas
        # None stands for its many kinds of empty cell.
        return rows.astype(object).where(rows.notna(), None).to_dict("records")
    if hasattr(rows, "iter_rows"):  # Polars
        return rows.iter_rows(named=True)
    if isinstance(rows, (Mapping, bytes)) or not isinstance(rows, Iterable):
        raise UserError(
            f"{argument_name} must be a path, a list of pairs, a DataFrame or a Dataset, not "
            f"{type(rows).__name__}. Of a DatasetDict, give one split, and to cut a Dataset, use "
            "its method select."
        )
    return rows


def _class_names_by_column(rows: Iterable[Any]) -> dict[str, list[str]]:
    """Returns the names of the classes, for each column of a Dataset that holds classes."""
    features = getattr(rows, "features", None) or {}
    return {
        column: feature.names for column, feature in features.items() if hasattr(feature, "names")
    }


def _class_name(label: Any, names: list[str]) -> Any:
    """Returns the name of a class. A Dataset holds a class as its number, and -1 for none."""
    if hasattr(label, "tolist"):
        label = label.tolist()
    if not isinstance(label, int):
        return label
    names_then_none = [*names, None]
    return names_then_none[label]


def _without_unused_columns(record: dict[Any, Any], folded_columns: set[str]) -> dict[Any, Any]:
    """Returns the wanted columns and the id, or the whole record if it lacks a wanted column."""
    used = {}
    missing = set(folded_columns)
    for column, value in record.items():
        folded = columns.normalize_name(str(column))
        if folded in folded_columns or folded == "id":
            used[column] = value
            missing.discard(folded)
    return record if missing else used


def _as_json_value(value: Any) -> Any:
    """Converts a cell that the json module cannot write."""
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    if hasattr(value, "tolist"):
        return value.tolist()
    return str(value)
