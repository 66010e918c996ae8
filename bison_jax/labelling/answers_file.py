"""A file of JSON Lines gets each of a teacher's answers as it comes, so none is paid for twice."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path

from bison_jax.data import json_files
from bison_jax.data.label_files import LABELLED_BY, SOURCE, TARGET
from bison_jax.errors import UserError
from bison_jax.runtime import storage

_log = logging.getLogger(__name__)

_ONLY_FOR_THE_OWNER = 0o600
_START_OF_A_ROW = json.dumps({SOURCE: ""}).encode()[:-2]


class AnswersFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.rows: dict[str, dict[str, str | None]] = {}  # by their sources
        if path.exists():
            self._read()

    def add(self, source: str, target: str | None, labelled_by: str) -> None:
        row = {SOURCE: source, TARGET: target, LABELLED_BY: labelled_by}
        self.path.touch(_ONLY_FOR_THE_OWNER)
        with self.path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(json.dumps(row, ensure_ascii=False) + "\n")
        self.rows[source] = row

    def _read(self) -> None:
        content = self.path.read_bytes()
        whole_lines, _, last_line = content.rpartition(b"\n")
        is_cut = not json_files.is_object(last_line.decode(errors="replace"))
        is_cut &= bool(last_line) and _START_OF_A_ROW.startswith(last_line[: len(_START_OF_A_ROW)])
        text = (whole_lines if is_cut else content).decode("utf-8-sig", errors="replace")
        for place, row in json_files.parse_lines(text.split("\n"), str(self.path)):
            if not (isinstance(row.get(SOURCE), str) and LABELLED_BY in row):
                raise UserError(
                    f"{self.path}, {place}: this is no teacher's row, and the file would be added "
                    "to. Choose another name."
                )
            self.rows[row[SOURCE]] = row

        if is_cut:
            _log.warning("The last line of %s was cut off, and is removed.", self.path)
            os.truncate(self.path, len(content) - len(last_line))
        elif last_line:
            with self.path.open("ab") as file:
                file.write(b"\n")


@contextlib.contextmanager
def opened(name: str, flag: str) -> Iterator[AnswersFile]:
    """Opens the file for this process alone. That it can be written shows before any is asked."""
    path = Path(name).expanduser()
    if path.suffix.lower() != ".jsonl" or path.is_dir():
        raise UserError(f"{flag} gets each answer as it comes, so it must be a .jsonl file.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with storage.write_lock(path, flag):
        answers = AnswersFile(path)
        if path.exists():
            path.open("a").close()
        yield answers
