"""Shows a number as a cell's format does."""

import re
from decimal import ROUND_HALF_UP, Decimal

from bison_jax.data.cells import sections
from bison_jax.data.cells.sections import UnsupportedFormatError

_SIGNIFICANT_DIGITS = 15  # Excel keeps no more.
_LEAST_PLAIN_EXPONENT = -9  # The format General shows a smaller number with its exponent.

# A placeholder shows a digit, or this where the number has none for it.
_PADDING = {"0": "0", "?": " ", "#": ""}
_PLACEHOLDER = re.compile("[0#?]")
_THOUSANDS_BOUNDARY = re.compile(r"(?<=\d)(?=(\d{3})+$)")

# This matches a symbol that stands for itself. Exponents and fractions need others.
_PLAIN = r'[^0-9A-Za-z#?.,/*"\[\x01]'
_GENERAL = re.compile(rf"(?P<before>{_PLAIN}*)general(?P<after>{_PLAIN}*)", re.IGNORECASE)
_NUMBER = re.compile(
    rf"""
    (?P<before>{_PLAIN}*)
    (?P<whole>
        [0#?]+(,[0#?]+)+              # in thousands, as in #,##0
      | ([0#?]({_PLAIN}*[0#?])*)?     # perhaps with text between its digits, as in 000-0000
    )
    ((?P<point>\.)(?P<fraction>[0#?]*))?
    (?P<commas>,*)                    # Each divides by a thousand.
    (?P<after>{_PLAIN}*)
    """,
    re.VERBOSE,
)


def display(value: float, number_format: str) -> str:
    section, sign = sections.for_number(value, "General" if number_format == "@" else number_format)
    percent_signs = section.symbols.count("%")
    general = _GENERAL.fullmatch(section.symbols)
    if general and not percent_signs:
        text = general["before"] + _as_general(abs(value)) + general["after"]
        return sign + section.with_literals(text)

    pattern = _NUMBER.fullmatch(section.symbols)
    if pattern is None or percent_signs > 1:
        raise UnsupportedFormatError
    fraction_pattern = pattern["fraction"] or ""
    if not (pattern["whole"] or fraction_pattern):
        if pattern["point"] or pattern["commas"]:
            raise UnsupportedFormatError
        return sign + section.with_literals(section.symbols)

    scaled = _significant(abs(value)).scaleb(2 * percent_signs - 3 * len(pattern["commas"]))
    last_place = Decimal(1).scaleb(-len(fraction_pattern))
    rounded = scaled.quantize(last_place, ROUND_HALF_UP)
    whole, _, fraction = f"{rounded:f}".partition(".")
    parts = [
        pattern["before"],
        _fill_whole(pattern["whole"] or "#", whole.lstrip("0")),
        pattern["point"] or "",
        _fill_fraction(fraction_pattern, fraction.rstrip("0")),
        pattern["after"],
    ]
    text = section.with_literals("".join(parts))
    return sign + text if rounded else text


def _significant(value: float) -> Decimal:
    return Decimal(f"{value:.{_SIGNIFICANT_DIGITS}g}")


def _as_general(value: float) -> str:
    if isinstance(value, int):
        return str(value)
    number = _significant(value)
    if _LEAST_PLAIN_EXPONENT <= number.adjusted() < _SIGNIFICANT_DIGITS:
        return f"{number:f}"
    return f"{number:E}"


def _fill_whole(pattern: str, digits: str) -> str:
    """Fills the placeholders from the right. The first also takes the digits that are left over."""
    placeholders = _PLACEHOLDER.findall(pattern)
    missing_count = max(len(placeholders) - len(digits), 0)
    shown = [_PADDING[placeholder] for placeholder in placeholders[:missing_count]]
    shown += digits
    first_count = len(shown) - len(placeholders) + 1
    remaining = iter(["".join(shown[:first_count]), *shown[first_count:]])
    text = _PLACEHOLDER.sub(lambda _: next(remaining), pattern.replace(",", ""))
    return _THOUSANDS_BOUNDARY.sub(",", text) if "," in pattern else text


def _fill_fraction(pattern: str, digits: str) -> str:
    return digits + "".join(_PADDING[placeholder] for placeholder in pattern[len(digits) :])
