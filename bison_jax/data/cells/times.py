"""Shows a date, a time of day or a duration as a cell's format does."""

import datetime
import re
from collections.abc import Mapping

from bison_jax.data.cells import sections
from bison_jax.data.cells.sections import Section, UnsupportedFormatError

_CODE = re.compile(r"am/pm|\[(h+|m+|s+)\]|y+|m+|d+|h+|s+|(?<=[s\]])\.0{1,3}", re.IGNORECASE)
_UNKNOWN_SYMBOL = re.compile(r'[0-9A-Za-z#?%*"\[\x01]')
_MINUTES = "n"  # A format has "m" for both minutes and months, so the former are renamed.

# Each country shows these in its own way, so they are read as ISO 8601 has them.
_ISO_DATE = "yyyy-mm-dd"
_ISO_TIME = "hh:mm:ss"
_ISO_BY_LOCAL_FORMAT = {"mm-dd-yy": _ISO_DATE, "m/d/yy h:mm": f"{_ISO_DATE} hh:mm"}
_ISO_BY_SYSTEM_LOCALE = {
    "f800": _ISO_DATE,
    "x-sysdate": _ISO_DATE,
    "f400": _ISO_TIME,
    "x-systime": _ISO_TIME,
}

# The names are spelled out here, since those of strftime change with the process's locale.
_MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_ENGLISH_LOCALE = re.compile(r"|[0-9a-f]*[048c]09|en(-.*)?")  # or none at all

_MIDNIGHT = datetime.datetime(2000, 1, 1)  # Any day would do.


def display_moment(value: datetime.date | datetime.time, number_format: str) -> str:
    if isinstance(value, datetime.time):
        moment = datetime.datetime.combine(_MIDNIGHT, value)
    elif isinstance(value, datetime.datetime):
        moment = value
    else:
        moment = datetime.datetime.combine(value, datetime.time())
    is_zero = value == datetime.time()
    section, _ = sections.for_number(0 if is_zero else 1, number_format)
    iso = _ISO_BY_LOCAL_FORMAT.get(number_format) or _ISO_BY_SYSTEM_LOCALE.get(section.locale)
    if iso:
        section = Section(iso, literals=(), locale="")

    codes = _codes(section)
    moment = _MIDNIGHT + _rounded(moment - _MIDNIGHT, codes)
    texts = _clock_texts(moment, has_twelve_hours="am/pm" in codes)
    if _ENGLISH_LOCALE.fullmatch(section.locale):
        texts["am/pm"] = "AM" if moment.hour < 12 else "PM"
    if not isinstance(value, datetime.time):
        texts |= _date_texts(moment, section.locale)
    return _fill(section, codes, texts)


def display_duration(value: datetime.timedelta, number_format: str) -> str:
    section, sign = sections.for_number(value.total_seconds(), number_format)
    codes = _codes(section)
    duration = _rounded(abs(value), codes)
    texts = _clock_texts(_MIDNIGHT + duration, has_twelve_hours=False)
    for letter, seconds in (("h", 3600), ("m", 60), ("s", 1)):
        total = duration // datetime.timedelta(seconds=seconds)
        texts[f"[{letter}]"] = str(total)
        texts[f"[{letter}{letter}]"] = f"{total:02}"
    return sign + _fill(section, codes, texts)


def _codes(section: Section) -> list[str]:
    """Returns the section's codes, such as "yyyy", in order and in lower case."""
    codes = [match[0].lower() for match in _CODE.finditer(section.symbols)]
    letters = ["", *(code.lstrip("[")[0] for code in codes), ""]
    for index, code in enumerate(codes):
        before = letters[index]
        after = letters[index + 2]
        follows_seconds = before == "s" and "h" not in letters
        if code in ("m", "mm") and (before == "h" or after == "s" or follows_seconds):
            codes[index] = _MINUTES * len(code)
    return codes


def _rounded(duration: datetime.timedelta, codes: list[str]) -> datetime.timedelta:
    """Rounds to a second, or to the part of one that the codes show. Larger units are cut off."""
    decimals = max((code.count("0") for code in codes), default=0)
    unit = datetime.timedelta(seconds=1) / 10**decimals
    return (duration + unit / 2) // unit * unit


def _clock_texts(moment: datetime.datetime, has_twelve_hours: bool) -> dict[str, str]:
    hour = (moment.hour % 12 or 12) if has_twelve_hours else moment.hour
    texts = {}
    for letter, number in (("h", hour), (_MINUTES, moment.minute), ("s", moment.second)):
        texts[letter] = str(number)
        texts[letter * 2] = f"{number:02}"
    for code in (".0", ".00", ".000"):
        texts[code] = f".{moment.microsecond:06}"[: len(code)]
    return texts


def _date_texts(date: datetime.date, locale: str) -> dict[str, str]:
    texts = {
        "yy": f"{date.year % 100:02}",
        "yyyy": f"{date.year:04}",
        "m": str(date.month),
        "mm": f"{date.month:02}",
        "d": str(date.day),
        "dd": f"{date.day:02}",
    }
    texts["y"] = texts["yy"]
    texts["yyy"] = texts["yyyy"]
    if _ENGLISH_LOCALE.fullmatch(locale):
        month = _MONTHS[date.month - 1]
        weekday = _WEEKDAYS[date.weekday()]
        texts |= {"mmm": month[:3], "mmmm": month, "mmmmm": month[0]}
        texts |= {"ddd": weekday[:3], "dddd": weekday}
    return texts


def _fill(section: Section, codes: list[str], texts: Mapping[str, str]) -> str:
    """Replaces each code by its text, and refuses a section with a code that has none."""
    other_symbols = _CODE.sub("", section.symbols)
    if _UNKNOWN_SYMBOL.search(other_symbols) or any(code not in texts for code in codes):
        raise UnsupportedFormatError
    remaining = iter(codes)
    return section.with_literals(_CODE.sub(lambda _: texts[next(remaining)], section.symbols))
