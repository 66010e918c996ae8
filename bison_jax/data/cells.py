"""Turns the value of a workbook's cell into the text that its sheet shows.

A cell's number format, such as `#,##0.00" kg"`, mixes symbols with literal text. The literals are
taken out first, then the symbols are replaced by the value, and last the literals are put back.
"""

import datetime
import re
from decimal import ROUND_HALF_UP, Decimal

_FORMAT_PART = re.compile(
    r"""
      "(?P<quoted>[^"]*)"
    | \\(?P<escaped>.)
    | \[\$(?P<currency>[^\]-]*)[^\]]*\]  # as in [$€-407], where 407 is a locale
    | _. | \*.                           # padding, which adds no text
    | \[[A-Za-z]{3,}\d*\]                # a colour, which adds no text
    | (?P<symbol>.)
    """,
    re.DOTALL | re.VERBOSE,
)
_LITERAL = "\0"  # stands among the symbols for a literal that was taken out

_DIGIT_GROUP = re.compile(r"[#0][#0,]*(?<!,)(?:\.[#0]+)?")  # as in #,##0.00
_UNSUPPORTED_NUMBER_SYMBOL = re.compile(r"[A-Za-z/\[]")  # of an exponent, fraction or condition
_SIGNIFICANT_DIGITS = 15  # Excel keeps no more.

_TIME_CODE = re.compile(r"am/pm|y+|m+|d+|h+|s+", re.IGNORECASE)
_UNSUPPORTED_TIME_SYMBOL = re.compile(r"[A-Za-z0\[]")
_LOCAL_DATE_FORMATS = ("mm-dd-yy", "m/d/yy h:mm")  # Each country shows these in its own way.
# These are strftime's directives for a code of one, two, three, and four or more letters.
_DATE_DIRECTIVES = {
    "y": ("%y", "%y", "%Y", "%Y"),
    "m": ("%m", "%m", "%b", "%B"),
    "d": ("%d", "%d", "%a", "%A"),
}

# Excel spells a control character, or an underscore that would start such a spelling, by its code.
_ESCAPED_CHARACTER = re.compile(r"_x(00[01][0-9A-F]|005F)_")
_ESCAPED_CR = "_x000D_"


class UnsupportedFormatError(Exception):
    """The cell has a number format whose display cannot be reproduced here."""


def display_text(value: object, number_format: str) -> str:
    """Returns the text that a sheet shows for a value in this format."""
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (datetime.datetime, datetime.time)):
        return _format_time(value, number_format)
    if isinstance(value, (int, float)):
        return _format_number(value, number_format)
    text = str(value).replace(_ESCAPED_CR, "")  # A CR is only half of a line's end.
    return _ESCAPED_CHARACTER.sub(lambda match: chr(int(match[1], 16)), text)


def _extract_literals(number_format: str) -> tuple[str, list[str]]:
    """Returns the format's symbols with `_LITERAL` in place of each literal, and the literals."""
    symbols = []
    literals = []
    for part in _FORMAT_PART.finditer(number_format):
        if part["symbol"] is None:
            symbols.append(_LITERAL)
            literals.append(part["quoted"] or part["escaped"] or part["currency"] or "")
        else:
            symbols.append(part["symbol"])
    return "".join(symbols), literals


def _restore_literals(text: str, literals: list[str]) -> str:
    return _replace_in_turn(text, _LITERAL, literals).strip()


def _replace_in_turn(text: str, character: str, replacements: list[str]) -> str:
    """Replaces each occurrence of the character by the next of the replacements."""
    remaining = iter(replacements)
    return re.sub(character, lambda _: next(remaining), text)


def _format_number(value: float, number_format: str) -> str:
    significant = f"{value:.{_SIGNIFICANT_DIGITS}g}"
    if number_format.lower() in ("general", "@"):
        return str(value) if isinstance(value, int) else significant

    number = Decimal(significant)
    sections = number_format.split(";")
    symbols, literals = _extract_literals(_section_for(number, sections))
    # A section for negative numbers shows the sign in its own way, such as by brackets.
    sign = "-" if number < 0 and len(sections) == 1 else ""
    magnitude = abs(number) * 100 ** symbols.count("%")

    if _UNSUPPORTED_NUMBER_SYMBOL.search(symbols):
        raise UnsupportedFormatError
    digit_groups = _DIGIT_GROUP.findall(symbols)
    if len(digit_groups) > 1:
        text = _spread_over_groups(magnitude, symbols)
    else:
        digits = _format_decimal(magnitude, digit_groups[0] if digit_groups else "")
        text = _DIGIT_GROUP.sub(digits, symbols).replace("?", "")
    return sign + _restore_literals(text, literals)


def _section_for(number: Decimal, sections: list[str]) -> str:
    """Returns the section that applies, of a format's "positive;negative;zero"."""
    if number < 0 and len(sections) > 1:
        return sections[1]
    if number == 0 and len(sections) > 2:
        return sections[2]
    return sections[0]


def _spread_over_groups(number: Decimal, symbols: str) -> str:
    """Fills a format of several groups of zeros: 5551234 in "000-0000" is "555-1234"."""
    if re.search("[#.,]", symbols):
        raise UnsupportedFormatError
    zero_count = symbols.count("0")
    digits = f"{number:0{zero_count}.0f}"
    # Each zero takes one digit, but the first also takes those for which there is no zero.
    first_length = len(digits) - (zero_count - 1)
    return _replace_in_turn(symbols, "0", [digits[:first_length], *digits[first_length:]])


def _format_decimal(number: Decimal, pattern: str) -> str:
    """Fills a pattern such as "#,##0.0#", where "0" always shows a digit and "#" only if needed."""
    whole_pattern, _, fraction_pattern = pattern.partition(".")
    last_place = Decimal(1).scaleb(-len(fraction_pattern))
    rounded = number.quantize(last_place, ROUND_HALF_UP)
    text = f"{rounded:,f}" if "," in whole_pattern else f"{rounded:f}"

    whole, _, fraction = text.partition(".")
    whole = whole.lstrip("0").zfill(whole_pattern.count("0"))
    if not fraction_pattern:
        return whole
    fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
    return f"{whole}.{fraction}"


def _format_time(value: datetime.datetime | datetime.time, number_format: str) -> str:
    if number_format in _LOCAL_DATE_FORMATS:
        return str(value).removesuffix(" 00:00:00")
    symbols, literals = _extract_literals(number_format.split(";")[0])
    if _UNSUPPORTED_TIME_SYMBOL.search(_TIME_CODE.sub("", symbols)):
        raise UnsupportedFormatError

    def fill(code: re.Match[str]) -> str:
        text = value.strftime(_directive_for(code, symbols))
        # A code of one letter shows no leading zero.
        return text.removeprefix("0") if len(code[0]) == 1 else text

    return _restore_literals(_TIME_CODE.sub(fill, symbols), literals)


def _directive_for(code: re.Match[str], symbols: str) -> str:
    """Returns strftime's directive for a code such as "yyyy", which was matched in `symbols`."""
    letters = code[0].lower()
    if letters == "am/pm":
        return "%p"
    if letters.startswith("h"):
        return "%I" if "am/pm" in symbols.lower() else "%H"
    if letters.startswith("s"):
        return "%S"
    if letters in ("m", "mm"):
        # These mean the minutes after an hour or before seconds, and the month anywhere else.
        follows_hour = re.search(r"h\W*$", symbols[: code.start()].lower())
        precedes_seconds = re.match(r"\W*s", symbols[code.end() :].lower())
        if follows_hour or precedes_seconds:
            return "%M"
    directives = _DATE_DIRECTIVES[letters[0]]
    return directives[min(len(letters), len(directives)) - 1]
