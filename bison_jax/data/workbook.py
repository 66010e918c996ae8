"""An Excel workbook, read as the CSV file that its sheet would be saved as."""

import csv
import datetime
import io
import itertools
import logging
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from bison_jax.data import columns, files, tables
from bison_jax.data.examples import Records, Request
from bison_jax.errors import UserError, first_line
from bison_jax.runtime.imports import needed

_log = logging.getLogger(__name__)


def read(path: str, request: Request) -> Records:
    openpyxl = needed("openpyxl", path)
    with files.open_binary(path, files.WHOLE_FILE_LIMIT) as file:
        packed = file.read()
    try:
        size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(packed)).infolist())
        files.check_unpacked(size, len(packed), files.WHOLE_FILE_LIMIT, path)
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(io.BytesIO(packed), read_only=True, data_only=True)
        fitting = [sheet for sheet in book.worksheets if _has_columns(sheet, request)]
        sheet = (fitting or book.worksheets)[0]
        if len(fitting) > 1:
            _log.warning("Of the sheets of %s, only %r is read.", path, sheet.title)
        yield from tables.parse(_lines(sheet), path, request)
    except (UserError, MemoryError):
        raise
    except Exception as error:  # The zip, XML and workbook readers each raise their own.
        raise UserError(
            f"{path} is not a whole Excel workbook ({first_line(error)}). Save it again."
        ) from error


def _has_columns(sheet: Any, request: Request) -> bool:
    top = list(itertools.islice(_lines(sheet), tables.HEADER_SEARCH))
    header = tables.find_header(top, request)
    return header is not None and not columns.missing(request, header.names)


def _lines(sheet: Any) -> Iterator[str]:
    """One for each row, even if it holds line breaks."""
    sheet.reset_dimensions()  # Some programs state them wrongly.
    rows = sheet.iter_rows(values_only=True)
    top = list(itertools.islice(rows, tables.HEADER_SEARCH))
    width = max(map(len, top), default=0)
    for row in itertools.chain(top, rows):
        line, cells = io.StringIO(), [*map(_text, row), *[""] * (width - len(row))]
        csv.writer(line, quoting=csv.QUOTE_ALL, lineterminator="\n").writerow(cells)
        yield line.getvalue()


def _text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # Excel shows no more digits.
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value).replace("_x000D_", "")  # Excel's spelling of a CR
