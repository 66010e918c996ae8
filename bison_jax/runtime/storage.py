"""Files that are replaced whole or not at all, and versioned JSON."""

import contextlib
import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from bison_jax.errors import RunError, UserError, first_line

PARTIAL = ".partial"


def cache_folder() -> Path:
    if sys.platform == "win32":
        return Path(os.environ["LOCALAPPDATA"], "bison_jax/bison_jax/Cache")
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or usual), "bison_jax")


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[epath.Path]:
    """Yields a path to write; the file or folder there becomes `path` once it is whole."""
    partial = path.parent / (path.name + PARTIAL)
    remove(partial)
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with open(file, "rb+") as written:
                os.fsync(written.fileno())
        partial.replace(path)
    finally:
        remove(partial)


def write_failure(what: str, error: BaseException) -> RunError:
    """Blames the disk only where the error does. TensorStore quotes the system in a ValueError."""
    no_room = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    is_full = any(os.strerror(code) in str(error) for code in no_room)
    cure = "Free some disk space" if is_full else "Mend the cause"
    return RunError(
        f"{what}: {type(error).__name__}: {first_line(error)[:300]}. "
        f"Earlier checkpoints are whole. {cure} and run the same command again."
    )


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def reachable(name: str) -> epath.Path:
    """The path on object storage, once that is known to answer."""
    try:
        epath.Path(name).exists()
    except Exception as error:  # a missing library, missing credentials, no network
        raise UserError(
            f"Cannot reach {name}: {first_line(error)}. Install bison_jax with its gcs extra, "
            "and check the bucket's name and your access to it."
        ) from error
    return epath.Path(name)


def members(folder: epath.Path) -> list[epath.Path]:
    """Without the empty objects that Cloud Storage's console leaves to stand for folders."""
    if not is_remote(folder):
        return list(folder.iterdir())
    # Such a folder lists itself: under no name, or as a member that does not exist.
    others = (path for path in folder.iterdir() if path != folder and path.exists())
    return [path for path in others if not path.is_dir() or members(path)]


def copy(source: epath.Path, destination: epath.Path) -> None:
    """One file, to or from any kind of storage."""
    make_folder(destination.parent)
    with source.open("rb") as reading, destination.open("wb") as writing:
        writing.write(b"")  # TensorFlow's files make no object until they are written to.
        shutil.copyfileobj(reading, writing, 2**24)


def make_folder(path: epath.Path) -> None:
    if not is_remote(path):  # Object storage has none.
        path.mkdir(parents=True, exist_ok=True)


def write_text(path: epath.Path, text: str) -> None:
    if is_remote(path):
        path.write_bytes(text.encode())  # An object appears whole, or not at all.
        return
    with replacing(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: epath.Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: epath.Path) -> dict[str, Any]:
    """The JSON object in a file of a model or workdir."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Restore the file.")
    return value


def remove(path: epath.Path) -> None:
    if path.is_dir():
        path.rmtree()
    elif path.exists():
        path.unlink()


def read_json_lines(path: epath.Path) -> list[dict[str, Any]]:
    """Of a file that a run wrote."""
    try:
        return list(map(json.loads, path.read_bytes().splitlines()))
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore the file.") from error
