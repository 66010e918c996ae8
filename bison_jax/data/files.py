"""Opening users' files as text: gzipped or not, in the usual encodings, and within limits."""

import codecs
import contextlib
import functools
import gzip
import io
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO

from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

FIELD_LIMIT = 1_000_000  # characters
LINE_LIMIT = 10_000_000
FILE_LIMIT = 8 * 2**30  # bytes, unpacked
WHOLE_FILE_LIMIT = 2**30  # for the formats that cannot be streamed

_CHUNK = 2**20
_UNDECODED = re.compile("[\udc80-\udcff]")  # what "surrogateescape" makes of a byte
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")
# Western text has no such run of accented letters; Cyrillic, Greek and CJK code pages do.
_NOT_WESTERN = re.compile("[\udcc0-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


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
        check_size(os.fstat(file.fileno()).st_size, limit, path)
        if file.peek(2)[:2] != b"\x1f\x8b":
            yield file
            return
        if not file.seekable():
            raise UserError(f"{path} is a pipe of gzipped data. Unpack it first, with zcat.")
        try:
            yield io.BufferedReader(gzip.GzipFile(fileobj=file))
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Pack it again.") from error


@contextlib.contextmanager
def open_text(path: str, limit: int = FILE_LIMIT) -> Iterator[TextIO]:
    with open_binary(path, limit) as file, as_text(file, path, limit) as text:
        yield text


@contextlib.contextmanager
def as_text(file: IO[bytes], name: str, limit: int) -> Iterator[TextIO]:
    """Every line ending reads as "\\n". A pipe cannot be looked over first, so it must be UTF-8."""
    encoding = _encoding(file, name, limit) if file.seekable() else "utf-8-sig"
    with io.TextIOWrapper(file, encoding) as text:
        try:
            yield text
        except UnicodeError as error:
            raise UserError(f"{name} is not valid {encoding}. Save it as UTF-8.") from error


def read_text(path: str) -> str:
    with open_text(path, WHOLE_FILE_LIMIT) as text:
        return text.read()


def lines(text: TextIO, name: str) -> Iterator[str]:
    """With their endings."""
    for number, line in enumerate(iter(functools.partial(text.readline, LINE_LIMIT + 1), ""), 1):
        if len(line) > LINE_LIMIT:
            raise UserError(
                f"{name}, line {number}: longer than the limit of {LINE_LIMIT:,} characters. "
                "Give each example a line of its own."
            )
        yield line


def check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise UserError(f"{name} is larger than the limit of {limit / 2**30:g} GiB. Split it.")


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


def _encoding(file: IO[bytes], name: str, limit: int) -> str:
    """Reads all of the file, since its first accent may stand in the last line."""
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
    line, first_bad_line, good, bad, is_western = 1, 0, 0, 0, True
    while chunk := file.read(_CHUNK):
        check_size(file.tell(), limit, name)
        if is_utf16:
            continue
        if b"\0" in chunk:
            raise UserError(
                f"{name} is not text, or is UTF-16 without a byte-order mark. Save it as UTF-8."
            )
        text = decoder.decode(chunk, final=len(chunk) < _CHUNK)
        if not text.isascii():
            good += len(_DECODED.findall(text))
            if fault := _UNDECODED.search(text):
                first_bad_line = first_bad_line or line + text.count("\n", 0, fault.start())
                bad += len(_UNDECODED.findall(text))
                is_western &= not _NOT_WESTERN.search(text)
        line += text.count("\n")
    file.seek(0)
    if not bad:
        return "utf-16" if is_utf16 else "utf-8-sig"
    # Windows-1252 spells valid UTF-8 only by rare chance. More than that is a mixture.
    if not is_western or 50 * good > bad:
        raise UserError(
            f"{name}, line {first_bad_line}: not UTF-8, and the file as a whole is not "
            "Windows-1252 either. Save it as UTF-8."
        )
    _log.warning("%s, line %d: not UTF-8. The file is read as Windows-1252.", name, first_bad_line)
    return "cp1252"
