"""Reads files of predictions: the JSON Lines of `generate`, plain lines, or ShARC's JSON."""

from typing import NamedTuple

from bison_jax.data import files, json_files
from bison_jax.data.examples import Record
from bison_jax.errors import UserError
from bison_jax.records.values import parse_record

_JSON_LINES_EXTENSIONS = (".jsonl", ".ndjson")
_TABLE_EXTENSIONS = (".csv", ".tsv", ".parquet", ".xlsx")


class PredictionEntry(NamedTuple):
    """Holds one output of a file, with whatever the file says about its example."""

    output: str
    place: str  # where it stands in the file, for errors
    source: str | None = None
    id: object = None
    error: str | None = None  # why the output is empty, if the model failed on its source


class PredictionFile(NamedTuple):
    path: str
    predictions: list[PredictionEntry]
    by_id: bool = False  # ShARC's official list may come in any order, and with gaps.


def read(path: str, gold_record: object = None) -> PredictionFile:
    """Reads the outputs. Where the gold is records, such as this one, so may the lines be."""
    extension = files.extension(path)
    text = _read_unicode(path)
    files.check_entry_count(text.count("\n"), "lines", path)
    lines = text.removesuffix("\n").split("\n") if text else []

    if gold_record is not None and lines and _is_bare_record(lines, gold_record):
        return PredictionFile(path, _from_plain_lines(lines, path))
    # The content decides before the name, since `generate > out.txt` is JSON Lines too.
    if extension in _JSON_LINES_EXTENSIONS or (lines and json_files.is_object(lines[0])):
        records = json_files.parse_lines(lines, path)
        predictions = [_from_generated_record(record, place, path) for place, record in records]
        return PredictionFile(path, predictions)
    if extension == ".json":
        predictions = _from_sharc_json(json_files.parse(text, path), path)
        return PredictionFile(path, predictions, by_id=True)
    if extension in _TABLE_EXTENSIONS:
        raise UserError(
            f"{path} is a table. Give predictions as .jsonl, or as plain lines in .txt."
        )
    return PredictionFile(path, _from_plain_lines(lines, path))


def _is_bare_record(lines: list[str], gold_record: object) -> bool:
    """Tells whether the lines are records themselves, and not rows that hold an output."""
    first = next(filter(None, map(parse_record, lines)), None)
    if not isinstance(first, dict):
        return isinstance(first, list)
    gold_keys = gold_record if isinstance(gold_record, dict) else {}
    is_a_row = any(key in first and key not in gold_keys for key in ("output", "source"))
    return not is_a_row


def _read_unicode(path: str) -> str:
    """Returns the file's text. A program wrote it, so it is not in the gold's code page."""
    with files.open_text(path, None, files.WHOLE_FILE_LIMIT) as stream:
        try:
            return files.read_all(stream, path)
        except UserError as error:  # Its advice would be to name the encoding.
            raise UserError(
                f"{path} is not UTF-8. Save it as UTF-8, since --encoding is not for predictions."
            ) from error


def _from_plain_lines(lines: list[str], path: str) -> list[PredictionEntry]:
    predictions = []
    for number, line in enumerate(lines, 1):
        place = f"line {number}"
        output = files.checked_text(line, f"{path}, {place}")
        predictions.append(PredictionEntry(output, place))
    return predictions


def _from_generated_record(record: Record, place: str, path: str) -> PredictionEntry:
    error = None
    if "error" in record and record.get("output") is None:
        output = ""  # A source that failed is scored as an empty output.
        error = str(record["error"])
    else:
        output = json_files.text_field(record, "output", f"{path}, {place}")
    return PredictionEntry(output, place, record.get("source"), record.get("id"), error)


def _from_sharc_json(entries: object, path: str) -> list[PredictionEntry]:
    if not isinstance(entries, list):
        raise UserError(f"{path} must hold a JSON list of objects with utterance_id and answer.")
    predictions = []
    for number, entry in enumerate(entries, 1):
        place = f"entry {number}"
        answer = json_files.text_field(entry, "answer", f"{path}, {place}")
        entry_id = json_files.text_field(entry, "utterance_id", f"{path}, {place}")
        predictions.append(PredictionEntry(answer, place, id=entry_id))
    return predictions
