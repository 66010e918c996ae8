"""Finding the columns that a user names, whatever their case and spacing, or numbers."""

import functools
import re
from collections.abc import Collection, Iterable

from bison_jax.data.examples import Request
from bison_jax.errors import UserError


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").casefold().split())


def number_of(name: str) -> int:
    """From 1, or 0 for a name that is no number."""
    return int(name) if re.fullmatch(r"\s*[0-9]{1,6}\s*", name) else 0


def wanted(request: Request, found: Collection[str] = ()) -> list[str]:
    """The source's columns, and then the target's.

    Commas separate several names, and a number is a place, unless a column is called just that.
    """
    names = _names(request.source, found) + _names(request.target, found)
    if set(map(folded, found)).issuperset(map(folded, names)):
        return names
    by_number = dict(enumerate(found, 1))
    return [by_number.get(number_of(name), name) for name in names]


def source_count(request: Request, found: Collection[str] = ()) -> int:
    return len(_names(request.source, found))


def _names(given: str | None, found: Collection[str]) -> list[str]:
    if given is None:
        return []
    is_one = folded(given) in map(folded, found)
    return [name.strip() for name in ([given] if is_one else given.split(","))]


def are_numbers(request: Request) -> bool:
    return all(map(number_of, wanted(request)))


def missing(request: Request, found: Collection[str]) -> list[str]:
    known = set(map(folded, found))
    return [name for name in wanted(request, found) if folded(name) not in known]


def require(request: Request, found: Collection[str], place: str, advice: str = "") -> None:
    for name in missing(request, found):
        role = "target" if name in _names(request.target, found) else "source"
        raise UserError(
            f"{place}: no column {name!r}. Found: {listed(found)}. Name the {role} column "
            f"with --{role}, or with --config.data.{role} in training.{advice}"
        )
    for name in map(folded, {*wanted(request, found), "id"}):
        if list(map(folded, found)).count(name) > 1:
            raise UserError(f"{place}: two columns are named {name!r}. Rename one.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
