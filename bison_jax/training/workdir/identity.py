"""A workdir's config.json, which ties it to one experiment for good."""

import dataclasses
import glob
import hashlib
import importlib.metadata
import json
import os
import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath
from flax.traverse_util import flatten_dict

from bison_jax import formats
from bison_jax.config import FREE_KEYS, Config, flatten, unset, values_of, with_values
from bison_jax.errors import UserError
from bison_jax.inference.model import Model
from bison_jax.models import tensor_files
from bison_jax.models.layers import Params
from bison_jax.runtime import LIBRARIES, VERSION, devices, storage
from bison_jax.tasks import TASKS
from bison_jax.training.judging.selection import name_of
from bison_jax.training.running.preparing import Begun, Prepared
from bison_jax.training.workdir.place import LOCK

_CONFIG = "config.json"
_SECTIONS = tuple(vars(Config()))
_TYPES: dict[str, type] = dict.fromkeys([*_SECTIONS, "data_fingerprint"], dict)
_TYPES |= {"from_data": list, "bucket_count": int, "directory": str, "began_in_format": int}


def config_of(workdir: epath.Path) -> Config:
    """As it was given to the run there."""
    if (saved := _read(workdir)) is None:
        raise UserError(f"{workdir} is not a workdir. Give the --workdir of a `bison-jax train`.")
    values = _values(saved) | _folders(saved) | unset(saved["from_data"])
    for key in ("data.train", "data.dev", "data.test"):
        if isinstance(path := values[key], str) and values["data.task"] != "tfds":
            values[key] = _found(path, saved.get("directory", ""), workdir)
    return with_values(Config(), values)


def begun_in(workdir: epath.Path) -> Begun:
    if (saved := _read(workdir)) is None:
        return Begun()
    values = _values(saved)
    worked_out = {key: values[key] for key in saved["from_data"]}
    # Which scores a task has may depend on what is installed.
    task = TASKS.get(values["data.task"])
    if task and saved.get("selection") not in (None, values["train.select"] or task.selection):
        worked_out["train.select"] = saved["selection"]
    return Begun(worked_out, saved["bucket_count"], saved["began_in_format"])


@dataclasses.dataclass(frozen=True)
class Identity:
    config: Config  # as the user gave it
    data: dict[str, str]  # each split's fingerprint

    def check(self, workdir: epath.Path) -> None:
        """Refuses a folder that holds anything but this very experiment. Writes nothing."""
        if not workdir.exists():
            return
        if not workdir.is_dir():
            raise UserError(f"The workdir {workdir} is a file. Give a folder.")
        if {path.name for path in storage.members(workdir)} <= {LOCK, _CONFIG + storage.PARTIAL}:
            return
        if (saved := _read(workdir)) is None:
            raise UserError(f"{workdir} is not empty and is not a workdir. Give another --workdir.")
        if not (changes := list(self._changes(saved))):
            return
        advice = "For a new run, give another --workdir."
        if any(
            change.startswith(("train.steps ", "train.epochs ", "train.minutes "))
            for change in changes
        ):
            advice += (
                " The learning rate falls to the end of a run, so a run cannot be made longer. To "
                f"train its model further, add --config.train.init_from={workdir} there."
            )
        resuming = shlex.join(["bison-jax", "train", "--workdir", str(workdir)])
        raise UserError(
            f"{workdir} holds another experiment: {'; '.join(changes)}. {advice} "
            f"To resume it as it began, run: {resuming}"
        )

    def check_backbone(self, workdir: epath.Path, model: Model, weights: str | None) -> None:
        if (saved := _read(workdir)) is None:
            return
        name = saved["train"]["init_from"] or saved["model"]["name"]
        if saved.get("backbone_fingerprint") != _backbone_fingerprint(model):
            raise UserError(
                f"The config or vocabulary of {name} has changed since the run in {workdir} began. "
                "Restore them, or give another --workdir."
            )
        if weights and saved.get("weights_fingerprint") not in (None, weights):
            raise UserError(
                f"The weights of {name} have changed since the run in {workdir} began. Restore "
                "them, or give another --workdir."
            )

    def write(self, workdir: epath.Path, run: Prepared, weights: str | None) -> None:
        """Records the run. The backbone's fingerprint is checked here, once it has been read."""
        self.check_backbone(workdir, run.model, weights)
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        given, values, before = values_of(self.config), values_of(run.config), begun_in(workdir)
        is_scored = "dev" in self.data and self.config.data.eval_limit != 0
        record = {
            "format_version": formats.VERSION,
            **dataclasses.asdict(run.config),
            "from_data": [
                key for key in given if given[key] != values[key] or key in before.values
            ],
            "bucket_count": run.batches.bucket_count,
            "began_in_format": run.version,
            "selection": name_of(run.config) if is_scored else None,
            "directory": os.getcwd(),
            "versions": {"bison_jax": VERSION, **versions},
            "platform": devices.platform(),
            "device_count": devices.all_device_count(),
            "data_fingerprint": self.data,
            "backbone_fingerprint": _backbone_fingerprint(run.model),
            "weights_fingerprint": weights or (_read(workdir) or {}).get("weights_fingerprint"),
        }
        storage.write_json(workdir / _CONFIG, record)

    def _changes(self, saved: dict[str, Any]) -> Iterator[str]:
        before, folders, worked_out = _values(saved), _folders(saved), unset(saved["from_data"])
        for key, value in values_of(self.config).items():
            is_from_data = key in worked_out and value == worked_out[key]
            is_same = value in (before[key], folders.get(key, before[key]))
            if not (is_same or is_from_data or key in FREE_KEYS):
                yield f"{key} was {before[key]!r} and is now {value!r}"
        for split in ("train", "dev", "test"):
            if saved["data_fingerprint"].get(split) != self.data.get(split):
                yield f"data.{split} has other examples"


def _read(workdir: epath.Path) -> dict[str, Any] | None:
    """In today's format. None where there is no run."""
    path = workdir / _CONFIG
    saved = storage.read_json(path) if path.exists() else {}
    if "format_version" not in saved:
        return None
    if all(isinstance(saved.get(key, kind()), kind) for key, kind in _TYPES.items()):
        saved = formats.todays_run(saved, path)
        if saved.keys() >= _TYPES.keys() - {"directory"}:
            keys = list(_values(saved))
            if set(keys) == set(values_of(Config())) and all(x in keys for x in saved["from_data"]):
                return saved
    raise UserError(f"{path} is damaged. Restore the file.")


def _values(saved: dict[str, Any]) -> dict[str, Any]:
    return flatten({section: saved[section] for section in _SECTIONS})


def _folders(saved: dict[str, Any]) -> dict[str, str]:
    """The local folders that the run named, as they are reached from another directory."""
    values, directory = _values(saved), saved.get("directory", os.getcwd())
    keys = (
        ()
        if directory == os.getcwd()
        else ("model.name", "train.init_from", "train.update", "data.name")
    )
    paths = {key: os.path.join(directory, str(values[key])) for key in keys if values[key]}
    return {key: path for key, path in paths.items() if os.path.isdir(path)}


def _found(path: str, directory: str, workdir: epath.Path) -> str:
    """From here, from where the run began, or in the workdir, where `fit` keeps its rows.

    Parallel files are named by their stem.
    """
    places = (path, os.path.join(directory, path), os.path.join(workdir, os.path.basename(path)))
    return next((place for place in places if glob.glob(f"{glob.escape(place)}*")), path)


def weights_fingerprint(params: Params) -> str:
    named = flatten_dict(params, sep=".")
    return tensor_files.checksum({name: np.ascontiguousarray(x) for name, x in named.items()})


def _backbone_fingerprint(model: Model) -> str:
    """Changes with the backbone's config and vocabulary."""
    tokenizer = model.codec.tokenizer
    described = [model.network.description, tokenizer.pieces(range(tokenizer.size))]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
