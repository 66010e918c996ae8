"""`bison_jax.fit`: a run on rows that may be in memory."""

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
from bison_jax.data.examples import Request
from bison_jax.errors import UserError
from bison_jax.runtime import hosts, log, storage
from bison_jax.training import run, updating
from bison_jax.training.judging import report
from bison_jax.training.workdir import place_of

_log = logging.getLogger(__name__)
Path = str | os.PathLike[str]


@log.to_standard_error()
def train(
    given: Mapping[str, Any],  # by split
    named: Mapping[str, str | None],  # the columns, by their keys
    minutes: float,
    workdir: Path | None,
    update: Path | None,
    started: float,
) -> Path:
    """Gives the workdir. Rows from memory are kept there, to resume the run or to update it."""
    check_value("train.minutes", minutes, name="minutes")
    config = updating.config_for(os.fspath(update)) if update else Config()
    config = with_values(config, {key: x for key, x in named.items() if x is not None})
    config.train.minutes, request = (
        minutes,
        Request("train", config.data.source, config.data.target),
    )
    digest, written = hashlib.sha256(repr(config).encode()), list[epath.Path]()
    with tempfile.TemporaryDirectory(prefix="bison-") as folder:
        for split, rows in given.items():
            if isinstance(rows, (str, os.PathLike)):
                digest.update(repr(list(pairs.read(os.fspath(rows), request))).encode())
            elif rows is not None:
                written.append(path := epath.Path(folder, f"{split}_rows.jsonl"))
                lines = "".join(_lines(rows, "pairs" if split == "train" else split, request))
                digest.update(lines.encode())
                storage.write_text(path, lines)
                rows = path
            setattr(config.data, split, rows)
        workdir = workdir or f"runs/fit-{digest.hexdigest()[:8]}"
        try:
            results = run.train(config, workdir, started=started)
        finally:
            if written and hosts.index() == 0:
                _keep(written, place_of(workdir).path)
    if hosts.index() == 0:
        _log.info("%s", report.text(workdir, results))
    return workdir


def _keep(files: list[epath.Path], workdir: epath.Path) -> None:
    """Only if the run there is on these files, and so is nobody else's."""
    record = workdir / "config.json"
    for file in files:
        if record.exists() and json.dumps(os.fspath(file)) in record.read_text():
            storage.copy(file, workdir / file.name)


def _lines(rows: Any, name: str, request: Request) -> Iterator[str]:
    """As JSON Lines, which are then read like any file."""
    if hasattr(rows, "iterrows"):  # None stands for a DataFrame's many kinds of empty cell.
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    rows = rows.iter_rows(named=True) if hasattr(rows, "iter_rows") else rows
    if isinstance(rows, (Mapping, bytes)) or not isinstance(rows, Iterable):
        raise UserError(
            f"{name} must be a path, a list of pairs, a DataFrame or a Dataset, not "
            f"{type(rows).__name__}. Of a DatasetDict, give one split, and to cut a Dataset, use "
            "its method select."
        )
    features = getattr(rows, "features", None) or {}
    classes = {key: x.names for key, x in features.items() if hasattr(x, "names")}
    wanted = columns.wanted(request)
    keys = set(map(columns.folded, wanted))
    for number, row in enumerate(rows):
        is_listed = isinstance(row, (list, tuple, np.ndarray)) and len(row) == len(wanted)
        if not (is_listed or isinstance(row, Mapping)):
            raise UserError(f"{name}[{number}] is {row!r:.60}. Give a pair of texts, or a dict.")
        record = dict(zip(wanted, row, strict=True) if is_listed else row)
        record |= {key: _class_name(x, classes[key]) for key, x in record.items() if key in classes}
        used = {key: x for key, x in record.items() if columns.folded(str(key)) in {*keys, "id"}}
        is_whole = keys <= {columns.folded(str(key)) for key in used}
        yield json.dumps(used if is_whole else record, default=_plain) + "\n"


def _class_name(label: Any, names: list[str]) -> Any:
    """A Dataset holds a class as its number, and -1 for none."""
    label = label.tolist() if hasattr(label, "tolist") else label
    return [*names, None][label] if isinstance(label, int) else label


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value.tolist() if hasattr(value, "tolist") else str(value)
