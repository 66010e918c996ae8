"""Files of predictions: ours (JSON Lines), plain lines, or ShARC's official JSON."""

from typing import Any, NamedTuple

from bison_jax.data import files, json_files
from bison_jax.errors import UserError


class Prediction(NamedTuple):
    output: str
    place: str  # where it stands in the file, for errors
    source: str | None = None
    id: object = None


class PredictionFile(NamedTuple):
    path: str
    predictions: list[Prediction]
    by_id: bool = False  # ShARC's official list may come in any order, and with gaps


def read(path: str, encoding: str | None = None) -> PredictionFile:
    """JSON is not in a code page, so the encoding is for plain lines."""
    extension = files.extension(path)
    text = files.read_text(path, None if "json" in extension else encoding)
    files.check_entries(text.count("\n"), "lines", path)
    lines = text.removesuffix("\n").split("\n") if text else []
    # The content decides before the name, since `generate > out.txt` is JSON Lines too.
    if extension in (".jsonl", ".ndjson") or (lines and json_files.is_object(lines[0])):
        records = json_files.parse_lines(lines, path)
        return PredictionFile(path, [_generated(row, place, path) for place, row in records])
    if extension == ".json":
        return PredictionFile(path, _official(json_files.parse(text, path), path), by_id=True)
    if extension in (".csv", ".tsv", ".parquet", ".xlsx"):
        raise UserError(
            f"{path} is a table. Give predictions as .jsonl, or as plain lines in .txt."
        )
    return PredictionFile(
        path, [_plain(line, f"line {n}", path) for n, line in enumerate(lines, 1)]
    )


def _plain(line: str, place: str, path: str) -> Prediction:
    return Prediction(files.checked_text(line, f"{path}, {place}"), place)


def _generated(record: dict[str, Any], place: str, path: str) -> Prediction:
    has_failed = "error" in record and record.get("output") is None  # It is scored as empty.
    output = "" if has_failed else json_files.text_field(record, "output", f"{path}, {place}")
    return Prediction(output, place, record.get("source"), record.get("id"))


def _official(entries: object, path: str) -> list[Prediction]:
    if not isinstance(entries, list):
        raise UserError(f"{path} must hold a JSON list of objects with utterance_id and answer.")
    predictions = []
    for number, entry in enumerate(entries, 1):
        place = f"entry {number}"
        answer = json_files.text_field(entry, "answer", f"{path}, {place}")
        entry_id = json_files.text_field(entry, "utterance_id", f"{path}, {place}")
        predictions.append(Prediction(answer, place, id=entry_id))
    return predictions
