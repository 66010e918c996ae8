"""A workbook's values as its sheet shows them."""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal

# Text in quotes, an escaped letter, a currency, something that takes no room, or one symbol.
_PART = re.compile(r'"([^"]*)"|\\(.)|\[\$([^\]-]*)[^\]]*\]|_.|\*.|\[[A-Za-z]{3,}\d*\]|(.)', re.S)
_DIGITS = re.compile(r"[#0][#0,]*(?<!,)(?:\.[#0]+)?")
_TIME = re.compile(r"am/pm|y+|m+|d+|h+|s+", re.IGNORECASE)
_LOCAL_FORMATS = ("mm-dd-yy", "m/d/yy h:mm")  # Each country shows these in its own way.


class Unclear(Exception):
    """What the sheet shows cannot be told."""


def shown(value: object, number_format: str) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (datetime.datetime, datetime.time)):
        return _time(value, number_format)
    if isinstance(value, (int, float)):
        return _number(value, number_format)
    # Excel spells a control character by its number. A CR is only half of a line's end.
    text = "" if value is None else str(value).replace("_x000D_", "")
    return re.sub(r"_x(00[01][0-9A-F]|005F)_", lambda found: chr(int(found[1], 16)), text)


def _symbols(number_format: str) -> tuple[str, list[str]]:
    """The format with a NUL for each piece of plain text, and those pieces."""
    parts = list(_PART.finditer(number_format))
    texts = [part[1] or part[2] or part[3] or "" for part in parts if part[4] is None]
    return "".join(part[4] or "\0" for part in parts), texts


def _filled(symbols: str, texts: list[str]) -> str:
    remaining = iter(texts)
    return re.sub("\0", lambda _: next(remaining), symbols).strip()


def _number(value: float, number_format: str) -> str:
    number = Decimal(f"{value:.15g}")  # Excel keeps no more digits.
    if number_format.lower() in ("general", "@"):
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    sections = number_format.split(";")
    own = 1 if number < 0 else 2 if number == 0 else 0
    symbols, texts = _symbols(sections[own if own < len(sections) else 0])
    sign = "-" if number < 0 and len(sections) == 1 else ""
    number, places = abs(number) * 100 ** symbols.count("%"), _DIGITS.findall(symbols)
    if re.search(r"[A-Za-z/\[]", symbols) or (len(places) > 1 and re.search("[#.,]", symbols)):
        raise Unclear
    if len(places) > 1:  # digits in groups, as in a telephone number
        count = symbols.count("0")
        digits = f"{number:0{count}.0f}"
        each = iter([digits[: 1 - count], *digits[1 - count :]])
        return sign + _filled(re.sub("0", lambda _: next(each), symbols), texts)
    whole, _, fraction = "".join(places).partition(".")
    rounded = number.quantize(Decimal(1).scaleb(-len(fraction)), ROUND_HALF_UP)
    before, _, after = format(rounded, ",f" if "," in whole else "f").partition(".")
    after = after.rstrip("0").ljust(fraction.count("0"), "0")
    digits = before.lstrip("0").zfill(whole.count("0")) + (f".{after}" if fraction else "")
    return sign + _filled(_DIGITS.sub(digits, symbols).replace("?", ""), texts)


def _time(value: datetime.datetime | datetime.time, number_format: str) -> str:
    if number_format in _LOCAL_FORMATS:
        return str(value).removesuffix(" 00:00:00")
    symbols, texts = _symbols(number_format.split(";")[0])
    if re.search(r"[A-Za-z0\[]", _TIME.sub("", symbols)):
        raise Unclear
    hour = "%I" if "am/pm" in symbols.lower() else "%H"
    kinds = {"y": ("%y", "%y", "%Y", "%Y"), "d": ("%d", "%d", "%a", "%A"), "a": ("%p",)}
    kinds |= {"m": ("%m", "%m", "%b", "%B"), "h": (hour,), "s": ("%S",)}

    def part(found: re.Match[str]) -> str:
        letters, choices = found[0].lower(), kinds[found[0][0].lower()]
        before, after = symbols[: found.start()].lower(), symbols[found.end() :].lower()
        if letters in ("m", "mm") and (re.search(r"h\W*$", before) or re.match(r"\W*s", after)):
            choices = ("%M",)
        text = value.strftime(choices[min(len(letters), len(choices)) - 1])
        return text.removeprefix("0") if len(letters) == 1 else text

    return _filled(_TIME.sub(part, symbols), texts)
