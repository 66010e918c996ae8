"""Opens a user's file as text: gzipped or not, in one encoding, and within limits.

Throughout, `name` and `place` are what an error calls the file, or a spot in it.
"""

import codecs
import contextlib
import functools
import gzip
import io
import json
import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, TextIO, cast

from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

FIELD_LIMIT = 1_000_000  # characters
LINE_LIMIT = 10_000_000  # characters
FILE_LIMIT = 8 * 2**30  # bytes, unpacked
WHOLE_FILE_LIMIT = 2**30  # bytes, for the formats that cannot be streamed
ENTRY_LIMIT = 10_000_000  # lines, or JSON objects and lists, in a file of such a format

_MAX_COMPRESSION_RATIO = 200  # Real text packs to a third of its size, or a thirtieth.
_ALWAYS_UNPACKED_BYTES = 2**25  # Up to this size any ratio is accepted.
_GZIP_MAGIC = b"\x1f\x8b"

_LINE_END_SAMPLE_BYTES = 2**20  # The start of a file tells how its lines end.
_LONE_CR = re.compile(r"\r(?![\r\n])")
_BYTE_ORDER_MARK = "\ufeff"
# The error handler "surrogateescape" puts one of these for each byte that it cannot decode.
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def extension(path: str) -> str:
    """Returns the path's extension in lower case, ignoring a final ".gz"."""
    return Path(path.lower().removesuffix(".gz")).suffix


def is_file(path: str) -> bool:
    return os.path.isfile(os.path.expanduser(path))


@contextlib.contextmanager
def open_binary(path: str, limit: int = FILE_LIMIT) -> Iterator[IO[bytes]]:
    """Opens a file of at most `limit` bytes. It unpacks gzip, which it detects by the content."""
    try:
        file = open(os.path.expanduser(path), "rb")  # noqa: SIM115
    except OSError as error:
        raise UserError(f"Cannot open {path}: {error.strerror}. Check the path.") from error
    with file:
        size = os.fstat(file.fileno()).st_size
        _check_size(size, limit, path)
        if not file.peek(len(_GZIP_MAGIC)).startswith(_GZIP_MAGIC):
            yield file
            return
        if not file.seekable():
            raise UserError(f"{path} is a pipe of gzipped data. Unpack it first, with zcat.")
        try:
            unpacked = gzip.GzipFile(fileobj=file)
            # A seek stops at the end of the data, so it measures the size up to just past a limit.
            allowed_size = min(limit, _max_unpacked_size(size))
            unpacked_size = unpacked.seek(allowed_size + 1)
            check_unpacked_size(unpacked_size, size, limit, path)
            unpacked.rewind()
            yield io.BufferedReader(unpacked)
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{path} is a damaged gzip file ({error}). Pack it again.") from error


@contextlib.contextmanager
def open_text(path: str, encoding: str | None, limit: int = FILE_LIMIT) -> Iterator[TextIO]:
    """Opens a file as `open_binary` does, and decodes it as `as_text` does."""
    with open_binary(path, limit) as file, as_text(file, path, encoding) as stream:
        yield stream


@contextlib.contextmanager
def as_text(file: IO[bytes], name: str, encoding: str | None) -> Iterator[TextIO]:
    """Decodes a binary file. Without an encoding, it detects UTF-8, UTF-16 or UTF-32.

    Read the stream with `read_lines` or `read_all`, which refuse a wrong byte and name its line.
    """
    buffered = io.BufferedReader(cast(io.RawIOBase, file), _LINE_END_SAMPLE_BYTES)
    start = buffered.peek()
    detected = json.detect_encoding(start[:4])  # Its rules need four bytes.
    encoding = encoding or detected
    try:
        codec_name = codecs.lookup(encoding).name
        sample = start.decode(encoding, errors="ignore")
    except (LookupError, UnicodeError) as error:
        raise UserError(f"--encoding {encoding} is unknown. Give one such as cp1252.") from error
    # One --encoding serves all files of a command, though only some may be in a code page.
    is_code_page = not codec_name.startswith("utf")
    if is_code_page and _is_plainly_unicode(start):
        _log.info("%s is in %s, so it is not read as %s.", name, detected, encoding)
        encoding = detected
        sample = start.decode(encoding, errors="ignore")
    # With None, any of CR, LF and CRLF ends a line.
    newline = None if _may_end_lines_with_cr(sample) else "\n"
    with io.TextIOWrapper(buffered, encoding, errors="surrogateescape", newline=newline) as stream:
        try:
            yield stream
        except UnicodeError as error:
            raise _wrong_encoding_error(name, stream) from error


def read_text(path: str, encoding: str | None) -> str:
    with open_text(path, encoding, WHOLE_FILE_LIMIT) as stream:
        return read_all(stream, path)


def read_all(stream: TextIO, name: str) -> str:
    """Returns the whole text, with LF as the end of each line."""
    text = stream.read().removeprefix(_BYTE_ORDER_MARK)
    if undecoded := _UNDECODED_BYTE.search(text):
        line_number = text.count("\n", 0, undecoded.start()) + 1
        raise _wrong_encoding_error(f"{name}, line {line_number}", stream)
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n")


def read_lines(stream: TextIO, name: str) -> Iterator[str]:
    """Yields the lines. Each ends in LF, but the last may have no end."""
    read_line = functools.partial(stream.readline, LINE_LIMIT + 1)
    for number, line in enumerate(iter(read_line, ""), 1):
        if len(line) > LINE_LIMIT:
            raise UserError(
                f"{name}, line {number}: longer than the limit of {LINE_LIMIT:,} characters. "
                "Give each example a line of its own."
            )
        if _UNDECODED_BYTE.search(line):
            raise _wrong_encoding_error(f"{name}, line {number}", stream)
        if number == 1:
            line = line.removeprefix(_BYTE_ORDER_MARK)
        if line.endswith("\r\n"):
            line = line.rstrip("\r\n") + "\n"
        yield line


def check_unpacked_size(size: int, packed_size: int, limit: int, name: str) -> None:
    """Refuses a packed file that unpacks to more than `limit`, or to far more than text does."""
    _check_size(size, limit, name)
    if size > _max_unpacked_size(packed_size):
        raise UserError(
            f"{name} unpacks to more than the limit of {_MAX_COMPRESSION_RATIO} times its size. "
            "If it is what you meant to give, give it unpacked."
        )


def check_entry_count(count: int, kind: str, name: str) -> None:
    """Refuses a file with too many entries. `kind` says what they are, such as "lines"."""
    if count > ENTRY_LIMIT:
        raise UserError(f"{name} has more than the limit of {ENTRY_LIMIT:,} {kind}. Split it.")


def checked_text(text: str, place: str) -> str:
    """Returns the text, unless no tokeniser would take it.

    It refuses a huge text, and half of a surrogate pair, which JSON can spell.
    """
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


def _is_plainly_unicode(start: bytes) -> bool:
    """Tells whether a file starts with a byte order mark, or as UTF-8 that is not all ASCII."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    try:
        return not codecs.getincrementaldecoder("utf-8")().decode(start).isascii()
    except UnicodeDecodeError:
        return False


def _may_end_lines_with_cr(sample: str) -> bool:
    """Returns whether a CR on its own ends a line. It is text, unless most lines end so."""
    sample = sample.rstrip("\r")  # The sample may stop in the middle of a CRLF.
    lf_count = sample.count("\n")
    return lf_count == 0 or len(_LONE_CR.findall(sample)) > lf_count


def _check_size(size: int, limit: int, name: str) -> None:
    if size > limit:
        raise UserError(f"{name} is larger than the limit of {limit / 2**30:g} GiB. Split it.")


def _max_unpacked_size(packed_size: int) -> int:
    return max(_MAX_COMPRESSION_RATIO * packed_size, _ALWAYS_UNPACKED_BYTES)


def _wrong_encoding_error(place: str, stream: TextIO) -> UserError:
    encoding = stream.encoding.removesuffix("-sig")
    return UserError(
        f"{place}: not valid {encoding}. Save the file as UTF-8, or name its encoding. "
        "For what Excel saves on Western Windows, add --encoding cp1252."
    )
