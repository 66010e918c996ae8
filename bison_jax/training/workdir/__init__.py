"""All that a run stores, and the places where it can lie."""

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
    name = os.fspath(workdir)
    if "://" not in name:
        name = os.path.abspath(os.path.expanduser(name))  # Orbax needs absolute paths.
    for kind in PLACES:
        if kind.accepts(name):
            return kind(name)
    raise UserError(f"The workdir {name} is of an unknown kind. Give a folder, or gs://...")
