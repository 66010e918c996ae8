"""Stores all that a run writes, in any of the places where a workdir can lie."""

import os

from bison_jax.errors import UserError
from bison_jax.training.workdir import mirror, place

# The first that `accepts` a workdir's name is taken.
PLACES: list[type[place.Place]] = [
    mirror.Bucket,
    mirror.Drive,
    place.Folder,
]


def place_of(workdir: str | os.PathLike[str]) -> place.Place:
    """Returns the place that stores a workdir of this name."""
    name = os.fspath(workdir)
    if "://" not in name:
        name = os.path.abspath(os.path.expanduser(name))  # Orbax needs absolute paths.
    for place_class in PLACES:
        if place_class.accepts(name):
            return place_class(name)
    raise UserError(f"The workdir {name} is of an unknown kind. Give a folder, or gs://...")
