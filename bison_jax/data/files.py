"""Opening users' files as text, with errors that name the file and the line."""

import codecs
import contextlib
import io
import json
import os
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

from bison_jax.errors import UserError


@contextlib.contextmanager
def open_binary(path: str) -> Iterator[io.BufferedReader]:
    try:
        file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    with file:
        yield file


@contextlib.contextmanager
def as_text(file: io.BufferedReader, name: str) -> Iterator[TextIO]:
    """UTF-8, or UTF-16 where a byte-order mark says so. Every line ending reads as "\\n"."""
    is_utf16 = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig") as text:
        try:
            yield text
        except UnicodeError as error:
            line = f", line {_first_bad_line(file)}" if file.seekable() and not is_utf16 else ""
            raise UserError(f"{name}{line}: not UTF-8 text. Save the file as UTF-8.") from error


def _first_bad_line(file: io.BufferedReader) -> int:
    file.seek(0)
    lines = enumerate(file, 1)
    return next((n for n, line in lines if line.decode(errors="ignore").encode() != line), 1)


@contextlib.contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    with open_binary(path) as file, as_text(file, path) as text:
        yield text


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}, line {first_line + error.lineno - 1}: not valid JSON "
            f"({error.msg}, column {error.colno}). Mend that line."
        ) from error


def json_lines(path: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object of a JSON Lines file, with its line number."""
    with open_text(path) as lines:
        yield from parse_json_lines(lines, path)


def parse_json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            record = parse_json(line.rstrip(), name, number)
            if not isinstance(record, dict):
                raise UserError(f"{name}, line {number}: each line must hold one JSON object.")
            yield number, record


def text_field(record: Any, key: str, place: str) -> str:
    """The string under `key` in a JSON object."""
    if not isinstance(record, dict):
        raise UserError(f"{place}: expected a JSON object with the key {key!r}.")
    if key not in record:
        raise UserError(f"{place}: no key {key!r}. It has: {', '.join(record) or 'none'}.")
    if not isinstance(record[key], str):
        raise UserError(f"{place}: {key!r} must be text, not {json.dumps(record[key])[:60]}.")
    return checked_text(record[key], place)


def checked_text(text: str, place: str) -> str:
    """Refuses half a surrogate pair, which JSON can spell and no tokeniser takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: {text[error.start]!a} is not a whole Unicode character. Remove it."
        ) from error
    return text
