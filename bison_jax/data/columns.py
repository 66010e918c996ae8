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
    known, by_number = set(map(folded, found)), dict(enumerate(found, 1))
    names = [request.source] if folded(request.source) in known else request.source.split(",")
    names += [] if request.target is None else [request.target]
    if known.issuperset(map(folded, names)):
        return [name.strip() for name in names]
    return [by_number.get(number_of(name), name.strip()) for name in names]


def are_numbers(request: Request) -> bool:
    return all(map(number_of, wanted(request)))


def missing(request: Request, found: Collection[str]) -> list[str]:
    known = set(map(folded, found))
    return [name for name in wanted(request, found) if folded(name) not in known]


def require(request: Request, found: Collection[str], place: str, advice: str = "") -> None:
    for name in missing(request, found):
        role = "target" if name == (request.target or "").strip() else "source"
        raise UserError(
            f"{place}: no column {name!r}. Found: {listed(found)}. Name the {role} column "
            f"with --{role}, or with --config.data.{role} in training.{advice}"
        )
    for name in map(folded, {*wanted(request, found), "id"}):
        if list(map(folded, found)).count(name) > 1:
            raise UserError(f"{place}: two columns are named {name!r}. Rename one.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
