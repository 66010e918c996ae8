"""Implements `bison_jax.fit`, which trains on rows that may be in memory.

Such rows are written to files of JSON Lines, which the run then reads like any other file.
"""

import hashlib
import json
import logging
import os
import tempfile
from collections.abc import Mapping
from typing import Any

from etils import epath

from bison_jax.config import Config, check_value, with_values
from bison_jax.data import in_memory, pairs
from bison_jax.data.examples import ReadRequest
from bison_jax.runtime import hosts, log, storage
from bison_jax.training import run, updating
from bison_jax.training.judging import report
from bison_jax.training.workdir import place_of

_log = logging.getLogger(__name__)
PathName = str | os.PathLike[str]


@log.to_standard_error()
def train(
    rows_by_split: Mapping[str, Any],  # For each split: a path, rows in memory, or None.
    values: Mapping[str, object],  # by their config keys, such as "data.source"
    minutes: float,
    workdir: PathName | None,
    update: PathName | None,
    started: float,  # the monotonic time from which the minutes count
) -> PathName:
    """Trains a model, logs the report on it, and returns the workdir.

    Rows from memory are kept in the workdir, so that the run can be resumed or updated.
    """
    config = _make_config(values, minutes, update)
    request = ReadRequest("train", config.data.source)
    request = request.with_targets(config.data.target, config.data.fields, config.data.lists)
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
                text = in_memory.to_json_lines(rows, argument_name, request)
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


def _make_config(values: Mapping[str, object], minutes: float, update: PathName | None) -> Config:
    check_value("train.minutes", minutes, name="minutes")
    config = updating.config_for(os.fspath(update)) if update else Config()
    given_values = {key: value for key, value in values.items() if value is not None}
    config = with_values(config, given_values)
    config.train.minutes = minutes
    return config


def _copy_to_workdir(files: list[epath.Path], workdir: epath.Path) -> None:
    """Copies the files that the workdir's config names, so that another run's workdir gets none."""
    config_file = workdir / "config.json"
    for file in files:
        quoted_path = json.dumps(os.fspath(file))
        if config_file.exists() and quoted_path in config_file.read_text():
            storage.copy(file, workdir / file.name)
