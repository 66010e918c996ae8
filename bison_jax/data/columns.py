"""Finding the columns that a user names, whatever their case and spacing."""

import functools
from collections.abc import Collection, Iterable

from bison_jax.data.examples import Request
from bison_jax.errors import UserError


@functools.lru_cache(maxsize=1024)
def folded(name: str) -> str:
    return " ".join(name.replace("\ufeff", "").casefold().split())


def of_source(request: Request, found: Collection[str]) -> list[str]:
    """Commas separate several names, unless a column is called just that."""
    if folded(request.source) in map(folded, found):
        return [request.source]
    return [name.strip() for name in request.source.split(",")]


def missing(request: Request, found: Collection[str]) -> list[tuple[str, str]]:
    """The role and name of each wanted column that is not among those found."""
    wanted = [("source", name) for name in of_source(request, found)]
    wanted += [] if request.target is None else [("target", request.target)]
    known = set(map(folded, found))
    return [(role, name) for role, name in wanted if folded(name) not in known]


def require(request: Request, found: Collection[str], place: str) -> None:
    for role, name in missing(request, found):
        raise UserError(
            f"{place}: no column {name!r}. Found: {listed(found)}. Name the {role} column "
            f"with --{role}, or with --config.data.{role} in training."
        )
    wanted = {*of_source(request, found), request.target or request.source, "id"}
    for name in map(folded, wanted):
        if list(map(folded, found)).count(name) > 1:
            raise UserError(f"{place}: two columns are named {name!r}. Rename one.")


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:40]) for name in list(names)[:30]) or "none"
