"""Makes a folder that a user asked for, among files that are not this package's to touch."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from bison_jax.errors import UserError
from bison_jax.runtime import storage


@contextlib.contextmanager
def making(folder: epath.Path) -> Iterator[epath.Path]:
    """Yields a path to make a folder at. Once that is whole, `folder` gets its files.

    A `folder` that exists is filled and never replaced, since it may be a mount, or a shell's
    current folder.
    """
    target = Path(os.path.realpath(folder))
    parent = target if target.exists() else target.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix="unfinished-", dir=parent)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Name another folder.") from error
    with scratch:
        made = Path(scratch.name, "folder")
        with storage.replacing(epath.Path(made)) as partial:
            yield partial
        if not target.exists():
            made.rename(target)
            return
        names = os.listdir(made)
        if any(os.path.lexists(target / name) for name in names):
            raise UserError(f"Another program has written to {folder}. Name another folder.")
        for name in names:
            (made / name).rename(target / name)
