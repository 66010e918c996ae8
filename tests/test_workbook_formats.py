"""A workbook's cell reads as its sheet shows it, or is refused."""

import datetime

import openpyxl
import pytest
from openpyxl.styles.numbers import BUILTIN_FORMATS

from bison_jax.data import pairs
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError

DAY = datetime.datetime(2026, 3, 4, 15, 7, 9)
DURATION = datetime.timedelta(days=1, hours=2, minutes=3)
ACCOUNTING = BUILTIN_FORMATS[44]


@pytest.fixture
def read(tmp_path):
    def read_cell(value, number_format):
        book = openpyxl.Workbook()
        book.active.append(["source", "target"])
        book.active.append(["a", value])
        cell = book.active["B2"]
        if isinstance(number_format, int):
            cell.number_format = "General"
            cell._style.numFmtId = number_format
        else:
            cell.number_format = number_format
        book.save(tmp_path / "a.xlsx")
        (row,) = pairs.read(str(tmp_path / "a.xlsx"), ReadRequest())
        return row.target

    return read_cell


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (0.5, ".00", ".50"),
        (12.5, ".00", "12.50"),
        (1234567, "#,##0,", "1,235"),
        (1234567, '0.0,,"M"', "1.2M"),
        (5, "?", "5"),
        (1.5, '0.0?"kg"', "1.5 kg"),
        (5, "0,000", "0,005"),
        (-0.004, "0.00", "0.00"),
        (-1, "0.00;@", "-1.00"),
        (-1, '"a;b"0', "-a;b1"),
        (2125551234, "(###) ###-####", "(212) 555-1234"),
        (-1234.5, ACCOUNTING, "$(1,234.50)"),
        (0, ACCOUNTING, "$-"),
        (" a ", ACCOUNTING, " a "),
        (2.5, 'General" kg"', "2.5 kg"),
        (0.00001, "General", "0.00001"),
        (-7, "@", "-7"),
        ("ann", '@"@example.org"', "ann@example.org"),
        (DURATION, "[h]:mm:ss", "26:03:00"),
        (-DURATION, "[h]:mm", "-26:03"),
        (DURATION, "[mm]:ss", "1563:00"),
        (datetime.time(0, 1, 2, 340_000), BUILTIN_FORMATS[47], "01:02.3"),
        (datetime.time(0, 59, 59, 900_000), "h:mm:ss", "1:00:00"),
        (DAY, "[$-809]dddd d mmmm", "Wednesday 4 March"),
        (DAY, "mmmmm", "M"),
        (DAY, "hh:mm:ss mm/dd", "15:07:09 03/04"),
        (DAY, "[$-407]dd.mm.yyyy", "04.03.2026"),
        (DAY, BUILTIN_FORMATS[14], "2026-03-04"),
        (DAY, "[$-F800]dddd\\,\\ mmmm\\ dd\\,\\ yyyy", "2026-03-04"),
    ],
)
def test_a_cell_reads_as_it_is_shown(read, value, number_format, text):
    assert read(value, number_format) == text


@pytest.mark.parametrize(
    ("value", "number_format"),
    [
        (DAY, "[$-407]d. mmmm yyyy"),
        (DAY, "[$-de-DE]ddd"),
        (DAY, "[$-412]AM/PM h:mm"),
        (DAY, "[$-1070000]d/m/yyyy"),  # the Buddhist calendar
        (46085, 31),  # a Japanese date
        (datetime.time(1, 2), "d h:mm"),
        (-5, "[>100]0;0.00"),
        (5, "[DBNum1]0"),
        (5, "*00"),
        (5, "0.00E+00"),
    ],
)
def test_a_format_that_cannot_be_followed_is_refused(read, value, number_format):
    with pytest.raises(UserError, match=r"B2 has .* format.*Save the sheet as CSV"):
        read(value, number_format)
