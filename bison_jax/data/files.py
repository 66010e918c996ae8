"""Opening users' files as text: gzipped or not, in one encoding, and within limits."""

import contextlib
import functools
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from bison_jax.errors import UserError

FIELD_LIMIT = 1_000_000  # characters
LINE_LIMIT = 10_000_000
FILE_LIMIT = 8 * 2**30  # bytes, unpacked
WHOLE_FILE_LIMIT = 2**30  # for the formats that cannot be streamed
ENTRY_LIMIT = 10_000_000  # in such a file
_PACKING_LIMIT, _ALWAYS_UNPACKED = 200, 2**25  # Real text packs to a third, or a thirtieth.

_LINE_END_SAMPLE = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")  # what stands for a byte that the encoding lacks


def extension(path: str) -> str:
    """In lower case, and without ".gz"."""
    return Path(path.lower().removesuffix(".gz")).suffix


@contextlib.contextmanager
def open_binary(path: str, limit: int = FILE_LIMIT) -> Iterator[IO[bytes]]:
    """Unpacks gzip, which it knows by the content."""
    try:
        file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    with file:
        check_size(size := os.fstat(file.fileno()).st_size, limit, path)
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        if not file.seekable():
            raise UserError(f"{path} is a pipe of gzipped data. Unpack it first, with zcat.")
        try:
            unpacked = gzip.GzipFile(fileobj=file)
            reached = unpacked.seek(min(limit, _most_unpacked(size)) + 1)  # It stops at the end.
            check_unpacked(reached, size, limit, path)
            unpacked.rewind()
            yield io.BufferedReader(unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Pack it again.") from error


@contextlib.contextmanager
def open_text(path: str, encoding: str | None, limit: int = FILE_LIMIT) -> Iterator[TextIO]:
    with open_binary(path, limit) as file, as_text(file, path, encoding) as text:
        yield text


@contextlib.contextmanager
def as_text(file: IO[bytes], name: str, encoding: str | None) -> Iterator[TextIO]:
    """Read it with `lines` or `whole`, which refuse a wrong byte with its line."""
    buffered = io.BufferedReader(cast(io.RawIOBase, file), _LINE_END_SAMPLE)
    encoding = encoding or json.detect_encoding(buffered.peek()[:4])
    try:
        top = buffered.peek().decode(encoding, errors="ignore").rstrip("\r")
    except (LookupError, UnicodeError) as error:
        raise UserError(f"--encoding {encoding} is unknown. Give one such as cp1252.") from error
    # A CR on its own is part of a text, unless most lines end so.
    ends_in_cr = len(re.findall(r"\r(?![\r\n])", top)) > top.count("\n") or "\n" not in top
    newline = None if ends_in_cr else "\n"
    with io.TextIOWrapper(buffered, encoding, "surrogateescape", newline) as text:
        try:
            yield text
        except UnicodeError as error:
            raise _wrong_encoding(name, text) from error


def read_text(path: str, encoding: str | None) -> str:
    with open_text(path, encoding, WHOLE_FILE_LIMIT) as text:
        return whole(text, path)


def whole(text: TextIO, name: str) -> str:
    content = text.read().removeprefix("\ufeff")
    if wrong := _UNDECODED.search(content):
        number = content.count("\n", 0, wrong.start()) + 1
        raise _wrong_encoding(f"{name}, line {number}", text)
    return content.replace("\r\r\n", "\n").replace("\r\n", "\n")


def lines(text: TextIO, name: str) -> Iterator[str]:
    """Each ends in "\\n", or the last in nothing."""
    for number, line in enumerate(iter(functools.partial(text.readline, LINE_LIMIT + 1), ""), 1):
        if len(line) > LINE_LIMIT:
            raise UserError(
                f"{name}, line {number}: longer than the limit of {LINE_LIMIT:,} characters. "
                "Give each example a line of its own."
            )
        if _UNDECODED.search(line):
            raise _wrong_encoding(f"{name}, line {number}", text)
        line = line.removeprefix("\ufeff") if number == 1 else line
        yield line.rstrip("\r\n") + "\n" if line.endswith("\r\n") else line


def check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise UserError(f"{name} is larger than the limit of {limit / 2**30:g} GiB. Split it.")


def check_unpacked(size: int, packed_size: int, limit: int, name: str) -> None:
    check_size(size, limit, name)
    if size > _most_unpacked(packed_size):
        raise UserError(
            f"{name} unpacks to more than the limit of {_PACKING_LIMIT} times its size. "
            "If it is what you meant to give, give it unpacked."
        )


def _most_unpacked(packed_size: int) -> int:
    return max(_PACKING_LIMIT * packed_size, _ALWAYS_UNPACKED)


def check_entries(count: int, what: str, name: str) -> None:
    if count > ENTRY_LIMIT:
        raise UserError(f"{name} has more than the limit of {ENTRY_LIMIT:,} {what}. Split it.")


def checked_text(text: str, place: str) -> str:
    """Refuses what no tokeniser takes: a huge text, or half a surrogate pair, as JSON can spell."""
    if len(text) > FIELD_LIMIT:
        raise UserError(
            f"{place}: a text of {len(text):,} characters; the limit is {FIELD_LIMIT:,}. Cut it."
        )
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{place}: {text[error.start]!a} is not a whole Unicode character. Remove it."
        ) from error
    return text


def _wrong_encoding(place: str, text: TextIO) -> UserError:
    return UserError(
        f"{place}: not valid {text.encoding.removesuffix('-sig')}. Save the file as UTF-8, or name "
        "its encoding. For what Excel saves on Western Windows, add --encoding cp1252."
    )
