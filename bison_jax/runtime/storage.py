"""Reads and writes files, on disk or on object storage. A file is replaced whole or not at all."""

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

PARTIAL = ".partial"  # the suffix of a file or folder that is still being written

_NO_ROOM_ERROR_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_MAX_QUOTED_ERROR_CHARACTERS = 300
_COPY_BUFFER_BYTES = 2**24


def cache_folder() -> Path:
    """Returns this package's folder in the user's cache."""
    if sys.platform == "win32":
        return Path(os.environ["LOCALAPPDATA"], "bison_jax/bison_jax/Cache")
    default_root = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    root = os.environ.get("XDG_CACHE_HOME") or default_root
    return Path(os.path.expanduser(root), "bison_jax")


def is_remote(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith("gs://")


def reachable_path(name: str) -> epath.Path:
    """Returns a path on object storage, after checking that the storage answers."""
    try:
        path = epath.Path(name)
        path.exists()
    except Exception as error:  # a missing library, missing credentials, no network
        raise UserError(
            f"Cannot reach {name}: {first_line(error)}. Install bison_jax with its gcs extra, "
            "and check the bucket's name and your access to it."
        ) from error
    return path


def list_folder(folder: epath.Path) -> list[epath.Path]:
    """Lists a folder, without the empty objects that Cloud Storage's console makes for folders."""
    if not is_remote(folder):
        return list(folder.iterdir())
    paths = []
    for path in folder.iterdir():
        # Such a folder lists itself: under no name, or as a member that does not exist.
        if path == folder or not path.exists():
            continue
        is_empty_folder = path.is_dir() and not list_folder(path)
        if not is_empty_folder:
            paths.append(path)
    return paths


def make_folder(path: epath.Path) -> None:
    if not is_remote(path):  # Object storage has no folders.
        path.mkdir(parents=True, exist_ok=True)


def remove(path: epath.Path) -> None:
    """Removes a file or a whole folder, if it exists."""
    if path.is_dir():
        path.rmtree()
    elif path.exists():
        path.unlink()


def copy(source: epath.Path, destination: epath.Path) -> None:
    """Copies one file, to or from any kind of storage."""
    make_folder(destination.parent)
    with source.open("rb") as reader, destination.open("wb") as writer:
        writer.write(b"")  # TensorFlow's files make no object until they are written to.
        shutil.copyfileobj(reader, writer, _COPY_BUFFER_BYTES)


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[epath.Path]:
    """Yields a path to write; the file or folder there becomes `path` once it is whole."""
    partial = path.parent / (path.name + PARTIAL)
    remove(partial)
    try:
        yield partial
        _flush_to_disk(partial)
        partial.replace(path)
    finally:
        remove(partial)


def _flush_to_disk(path: epath.Path) -> None:
    files = list(path.iterdir()) if path.is_dir() else [path]
    for file in files:
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())


def write_text(path: epath.Path, text: str) -> None:
    if is_remote(path):
        path.write_bytes(text.encode())  # An object appears whole, or not at all.
        return
    with replacing(path) as partial:
        partial.write_bytes(text.encode())


def write_json(path: epath.Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_failure(summary: str, error: BaseException) -> RunError:
    """Returns the error to raise for a failed write. It blames the disk only if `error` does."""
    # The text is searched, since TensorStore quotes the system's message in a ValueError.
    is_disk_full = any(os.strerror(code) in str(error) for code in _NO_ROOM_ERROR_CODES)
    advice = "Free some disk space" if is_disk_full else "Mend the cause"
    reason = first_line(error)[:_MAX_QUOTED_ERROR_CHARACTERS]
    return RunError(
        f"{summary}: {type(error).__name__}: {reason}. "
        f"Earlier checkpoints are whole. {advice} and run the same command again."
    )


def read_json(path: epath.Path) -> dict[str, Any]:
    """Returns the JSON object in a file of a model or workdir."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from error
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Restore the file.")
    return value


def read_json_lines(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the JSON object on each line of a file that a run wrote."""
    try:
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    except ValueError as error:
        raise UserError(f"{path} is damaged. Restore the file.") from error


@contextlib.contextmanager
def write_lock(path: Path, flag: str) -> Iterator[None]:
    """Keeps other writers out. The lock is the operating system's, so it dies with the process."""
    import filelock

    lock = filelock.FileLock(f"{path}{PARTIAL}.lock", timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout as error:
        raise UserError(f"Another process is writing {path}. Choose another {flag}.") from error
    try:
        yield
    finally:
        # Once released, the file may be another writer's lock, so it is removed while it is held.
        # Windows forbids that, and there the release itself removes it.
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
