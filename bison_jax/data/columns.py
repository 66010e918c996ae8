"""Finds the columns that a user gives by number, or by name in any case and spacing.

Throughout, `available` holds the names of the columns that the file has, in their order.
"""

import functools
import itertools
import re
from collections.abc import Collection, Iterable

from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError

# A file with this column is a sheet that `label` wrote, and needs no other but `source`.
CHECKED = "checked (put an x)"

_COLUMN_NUMBER = re.compile(r"\s*[0-9]{1,6}\s*")
_MAX_LISTED_NAMES = 30
_MAX_LISTED_NAME_LENGTH = 100  # enough for a whole path


@functools.lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Returns the name as it is compared: case-folded, singly spaced, with no byte order mark."""
    words = name.replace("\ufeff", "").casefold().split()
    return " ".join(words)


def requested_names(request: ReadRequest, available: Collection[str] = ()) -> list[str]:
    """Returns the names of the source's columns, and then those of the target's.

    Commas separate several names, and a number gives a column's position. Neither holds where a
    column is called just that.
    """
    if is_label_sheet(available):
        return ["source"]
    names = _split_names(request.source, available) + _split_names(request.target, available)
    if not _absent_names(names, available):
        return names
    by_number = dict(enumerate(available, 1))
    return [by_number.get(_column_number(name), name) for name in names]


def is_label_sheet(available: Collection[str]) -> bool:
    return CHECKED in map(normalize_name, available)


def source_count(request: ReadRequest, available: Collection[str] = ()) -> int:
    """Returns how many of the requested columns belong to the source."""
    return len(_split_names(request.source, available))


def are_numbers(request: ReadRequest) -> bool:
    """Returns whether all columns are requested by number."""
    return all(_column_number(name) for name in requested_names(request))


def missing(request: ReadRequest, available: Collection[str]) -> list[str]:
    """Returns the names of the requested columns that the file lacks."""
    return _absent_names(requested_names(request, available), available)


def require(
    request: ReadRequest,
    available: Collection[str],
    place: str,
    advice: str = "",
    offered: Collection[str] | None = None,
) -> None:
    """Refuses a file that lacks a requested column, or has two of one name among those it needs.

    The message for a missing column lists the `offered` names, or else all, and ends in `advice`.
    """
    if missing_names := missing(request, available):
        name = missing_names[0]
        role = "target" if name in _split_names(request.target, available) else "source"
        if role == "target" and request.has_fields:
            role = "fields"
        found = list_for_message(offered or available)
        raise UserError(
            f"{place}: no column {name!r}. Found: {found}. Name the {role} "
            f"column with --{role}, or with --config.data.{role} in training.{advice}"
        )
    normalized_names = [normalize_name(name) for name in available]
    for used_name in {*requested_names(request, available), "id"}:
        name = normalize_name(used_name)
        if normalized_names.count(name) > 1:
            raise UserError(f"{place}: two columns are named {name!r}. Rename one.")


def list_for_message(names: Iterable[str]) -> str:
    """Returns the first few names, shortened, quoted and joined by commas."""
    first_names = itertools.islice(names, _MAX_LISTED_NAMES)
    quoted = [repr(name[:_MAX_LISTED_NAME_LENGTH]) for name in first_names]
    return ", ".join(quoted) or "none"


def _split_names(given: str | None, available: Collection[str]) -> list[str]:
    """Splits the user's text at its commas, unless the whole of it is a column's name."""
    if given is None:
        return []
    if normalize_name(given) in map(normalize_name, available):
        return [given.strip()]
    return [name.strip() for name in given.split(",")]


def _absent_names(names: list[str], available: Collection[str]) -> list[str]:
    normalized_names = {normalize_name(name) for name in available}
    return [name for name in names if normalize_name(name) not in normalized_names]


def _column_number(name: str) -> int:
    """Returns the number that a name spells, or 0 if it spells none. Columns count from 1."""
    return int(name) if _COLUMN_NUMBER.fullmatch(name) else 0
