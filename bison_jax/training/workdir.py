"""Claiming a workdir: one process at a time, and one experiment for good."""

import contextlib
import dataclasses
import importlib.metadata
import os
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

import bison_jax
from bison_jax import parallel, storage
from bison_jax.config import Config, flatten
from bison_jax.errors import UserError

FORMAT_VERSION = 2
_CONFIG, _LOCK = "config.json", ".lock"
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "transformers", "numpy")
# These may differ on resume. The data is compared by its fingerprint, not by its paths.
_FREE_KEYS = {
    "data.train",
    "data.dev",
    "data.test",
    "train.accumulation",
    "train.eval_every",
    "train.rematerialize",
    "train.profile_steps",
    "train.drive_gigabytes",
    "train.log_every",
    "train.checkpoint_every",
    "train.checkpoint_minutes",
    "decode.batch_size",
    "decode.show",
}


def resolve(workdir: str | os.PathLike[str]) -> epath.Path:
    path = os.fspath(workdir)
    if storage.is_remote(path):
        return storage.reachable(path)
    if "://" in path:
        raise UserError(f"The workdir {path} is of an unknown kind. Give a folder, or gs://...")
    return epath.Path(os.path.abspath(os.path.expanduser(path)))  # Orbax needs absolute paths.


def check(workdir: epath.Path, config: Config, fingerprint: dict[str, str]) -> None:
    """Refuses a folder that holds anything but this very experiment. Writes nothing."""
    if not workdir.exists():
        return
    if not workdir.is_dir():
        raise UserError(f"The workdir {workdir} is a file. Give a folder.")
    if {path.name for path in workdir.iterdir()} <= {_LOCK, _CONFIG + storage.PARTIAL}:
        return
    saved = storage.read_json(workdir / _CONFIG) if (workdir / _CONFIG).exists() else {}
    if "format_version" not in saved:
        raise UserError(f"{workdir} is not empty and is not a workdir. Give another --workdir.")
    storage.check_version(saved, FORMAT_VERSION, workdir / _CONFIG)
    if changes := _changes(saved, config, fingerprint):
        raise UserError(
            f"{workdir} holds another experiment: {'; '.join(changes)}. "
            "Undo the change to resume it, or give another --workdir."
        )


@contextlib.contextmanager
def claimed(workdir: epath.Path, config: Config, fingerprint: dict[str, str]) -> Iterator[None]:
    """Holds the workdir. The lock is the operating system's, so it dies with the process."""
    check(workdir, config, fingerprint)
    lock = filelock.FileLock(workdir / _LOCK)
    try:
        workdir.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise UserError(
            f"Another process is training in {workdir}. Stop it, or give another --workdir."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write to {workdir}: {error.strerror}. Give another --workdir."
        ) from error
    try:
        check(workdir, config, fingerprint)  # Another process may have come and gone meanwhile.
        yield
    finally:
        lock.release()


def write_config(
    workdir: epath.Path, given: Config, config: Config, fingerprint: dict[str, str], backbone: str
) -> None:
    """Records the run. The backbone's fingerprint is checked here, once it has been read."""
    path = workdir / _CONFIG
    if path.exists() and storage.read_json(path).get("backbone_fingerprint") != backbone:
        raise UserError(
            f"The config or vocabulary of {config.train.init_from or config.model.name} has "
            f"changed since the run in {workdir} began. Restore them, or give another --workdir."
        )
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    resolved = flatten(dataclasses.asdict(config))
    record = {
        "format_version": FORMAT_VERSION,
        **dataclasses.asdict(config),
        "from_data": [k for k, v in flatten(dataclasses.asdict(given)).items() if v != resolved[k]],
        "versions": {"bison_jax": bison_jax.__version__, **versions},
        "platform": parallel.platform(),
        "device_count": parallel.all_device_count(),
        "data_fingerprint": fingerprint,
        "backbone_fingerprint": backbone,
    }
    storage.write_json(path, record)


def _changes(saved: dict[str, Any], config: Config, fingerprint: dict[str, str]) -> list[str]:
    base = dataclasses.asdict(Config())
    # A key that a later release added counts as having had its default.
    before = flatten(base) | flatten({section: saved.get(section, {}) for section in base})
    from_data = saved.get("from_data", [])
    changes = [
        f"{key} was {before[key]!r} and is now {value!r}"
        for key, value in flatten(dataclasses.asdict(config)).items()
        if key not in _FREE_KEYS
        and before[key] != value
        and not (value is None and key in from_data)
    ]
    saved_fingerprint = saved.get("data_fingerprint", {})
    return changes + [
        f"data.{split} has other examples"
        for split in ("train", "dev", "test")
        if saved_fingerprint.get(split) != fingerprint.get(split)
    ]
