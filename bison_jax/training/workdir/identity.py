"""A workdir's config.json holds the recipe of its run, and ties it to one experiment for good.

Its sections have the values that the run uses. `from_data` lists the keys among them that were
chosen, so that the config which the user gave can be recovered.
"""

import dataclasses
import glob
import hashlib
import importlib.metadata
import json
import os
import shlex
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
from bison_jax.runtime import LIBRARIES, VERSION, devices, hosts, storage
from bison_jax.tasks import TASKS
from bison_jax.training.choosing.recipe import Choice, Recipe, score_name
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.workdir.place import LOCK

_CONFIG = "config.json"
_SECTIONS = tuple(vars(Config()))
_REQUIRED_TYPES: dict[str, type] = {
    **dict.fromkeys(_SECTIONS, dict),
    "data_fingerprint": dict,
    "from_data": list,
    "bucket_count": int,
    "shape_delay": int,
    "began_in_format": int,
}
_OPTIONAL_TYPES: dict[str, type] = {"directory": str}
_FILE_KEYS = ("data.train", "data.dev", "data.test")
_FOLDER_KEYS = ("model.name", "train.init_from", "train.update", "data.name")
_LENGTH_KEYS = ("train.steps", "train.epochs", "train.minutes")


def config_of(workdir: epath.Path) -> Config:
    """Returns the config as it was given to the run there, with paths that work from here."""
    saved = _read(workdir)
    if saved is None:
        raise UserError(f"{workdir} is not a workdir. Give the --workdir of a `bison-jax train`.")
    values = _values(saved) | _folders_from_here(saved) | unset(saved["from_data"])
    if values["data.task"] != "tfds":  # There these keys name splits, and not files.
        for key in _FILE_KEYS:
            if isinstance(values[key], str):
                values[key] = _find_file(values[key], saved.get("directory", ""), workdir)
    return with_values(Config(), values)


@hosts.on_first
def used_config(workdir: epath.Path) -> Config:
    """Returns the config of the run there, with all that it chose."""
    recipe = saved_recipe(workdir, config_of(workdir))
    assert recipe
    return recipe.config


def saved_recipe(workdir: epath.Path, config: Config) -> Recipe | None:
    """Returns the recipe of the run there, which keeps its choices whatever the rules are by now.

    `config` is the one that resumes it, which may have other values for the free keys.
    """
    saved = _read(workdir)
    if saved is None:
        return None
    values = _values(saved)
    chosen = {key: values[key] for key in saved["from_data"]}
    # The score that a task picks its model by may depend on what is installed.
    selection = saved.get("selection")
    if selection not in (None, values["train.select"] or TASKS[config.data.task].selection):
        chosen["train.select"] = selection
    given = values_of(config)
    for key in chosen.keys() & FREE_KEYS:
        if given[key] is not None:
            chosen[key] = given[key]
    choice = Choice(chosen, "The run chose this when it began.")
    resolved = with_values(config, chosen)
    return Recipe(
        resolved, (choice,), saved["bucket_count"], saved["shape_delay"], saved["began_in_format"]
    )


@hosts.on_first
def data_fingerprint_of(workdir: epath.Path) -> dict[str, str]:
    """Returns each split's fingerprint, of the run there."""
    saved = _read(workdir)
    return saved["data_fingerprint"] if saved else {}


@hosts.on_first
def has_folds(workdir: epath.Path) -> bool:
    saved = _read(workdir)
    return bool(saved and saved["train"]["folds"])


@hosts.on_first
def _began_in_format(workdir: epath.Path) -> int:
    saved = _read(workdir)
    return saved["began_in_format"] if saved else formats.VERSION


def row_rules_of(workdir: epath.Path) -> formats.RowRules:
    """Returns the rules by which the run there, or else a new one, splits its rows."""
    return formats.row_rules(_began_in_format(workdir))


@dataclasses.dataclass(frozen=True)
class Identity:
    """Two runs are the same experiment if they have the same config and the same examples."""

    config: Config  # as the user gave it
    data: dict[str, str]  # each split's fingerprint

    def check(self, workdir: epath.Path) -> None:
        """Refuses a folder that holds anything but this very experiment. It writes nothing."""
        if not workdir.exists():
            return
        if not workdir.is_dir():
            raise UserError(f"The workdir {workdir} is a file. Give a folder.")
        names = {path.name for path in storage.list_folder(workdir)}
        if names <= {LOCK, _CONFIG + storage.PARTIAL}:
            return
        saved = _read(workdir)
        if saved is None:
            raise UserError(f"{workdir} is not empty and is not a workdir. Give another --workdir.")
        changes = self._changes(saved)
        if not changes:
            return
        advice = "For a new run, give another --workdir."
        if any(key in changes for key in _LENGTH_KEYS):
            advice += (
                " The learning rate falls to the end of a run, so a run cannot be made longer. To "
                f"train its model further, add --config.train.init_from={workdir} there."
            )
        listed = "; ".join(f"{key} {change}" for key, change in changes.items())
        resuming = shlex.join(["bison-jax", "train", "--workdir", str(workdir)])
        raise UserError(
            f"{workdir} holds another experiment: {listed}. {advice} "
            f"To resume it as it began, run: {resuming}"
        )

    def check_backbone(self, workdir: epath.Path, model: Model, weights: str | None) -> None:
        """Refuses an encoder that has changed since the run began. `weights` is a fingerprint."""
        saved = _read(workdir)
        if saved is None:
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
        chosen = run.recipe.chosen
        has_dev = "dev" in self.data and self.config.data.eval_limit != 0
        is_scored = has_dev or bool(run.config.train.folds)
        earlier = _read(workdir) or {}
        steps = run.config.train.steps or run.config.train.epochs * run.batches.steps_per_epoch
        record = {
            "format_version": formats.VERSION,
            **dataclasses.asdict(run.config),
            "from_data": [key for key in values_of(run.config) if key in chosen],
            "bucket_count": run.recipe.bucket_count,
            "shape_delay": run.recipe.shape_delay,
            "began_in_format": run.recipe.began_in_format,
            "selection": score_name(run.config) if is_scored else None,
            "planned_epochs": round(steps / run.batches.steps_per_epoch, 2),
            "model_labelled": run.model_labelled,
            "directory": os.getcwd(),
            "versions": {"bison_jax": VERSION, **versions},
            "platform": devices.platform(),
            "device_count": devices.all_device_count(),
            "data_fingerprint": self.data,
            "backbone_fingerprint": _backbone_fingerprint(run.model),
            "weights_fingerprint": weights or earlier.get("weights_fingerprint"),
        }
        storage.write_json(workdir / _CONFIG, record)

    def _changes(self, saved: dict[str, Any]) -> dict[str, str]:
        """Returns how this experiment differs from the saved one, by config key."""
        before = _values(saved)
        folders = _folders_from_here(saved)
        left_open = unset(saved["from_data"])
        changes = {}
        for key, value in values_of(self.config).items():
            is_same = value in (before[key], folders.get(key, before[key]))
            is_left_open_again = key in left_open and value == left_open[key]
            if not (is_same or is_left_open_again or key in FREE_KEYS):
                changes[key] = f"was {before[key]!r} and is now {value!r}"
        for split in ("train", "dev", "test"):
            if saved["data_fingerprint"].get(split) != self.data.get(split):
                changes[f"data.{split}"] = "has other examples"
        return changes


def _read(workdir: epath.Path) -> dict[str, Any] | None:
    """Returns a workdir's config.json in the current format, or None where there is no run."""
    path = workdir / _CONFIG
    saved = storage.read_json(path) if path.exists() else {}
    if "format_version" not in saved:
        return None
    damaged = UserError(f"{path} is damaged. Restore the file.")
    for key, kind in (_REQUIRED_TYPES | _OPTIONAL_TYPES).items():
        if key in saved and not isinstance(saved[key], kind):
            raise damaged
    saved = formats.upgrade_run(saved, path)
    if any(key not in saved for key in _REQUIRED_TYPES):
        raise damaged
    keys = list(_values(saved))
    if set(keys) != set(values_of(Config())) or any(key not in keys for key in saved["from_data"]):
        raise damaged
    return saved


def _values(saved: dict[str, Any]) -> dict[str, Any]:
    return flatten({section: saved[section] for section in _SECTIONS})


def _folders_from_here(saved: dict[str, Any]) -> dict[str, str]:
    """Returns the local folders that a run named, if it began in another working directory."""
    directory = saved.get("directory", os.getcwd())
    if directory == os.getcwd():
        return {}
    values = _values(saved)
    folders = {}
    for key in _FOLDER_KEYS:
        path = os.path.join(directory, str(values[key]))
        if values[key] and os.path.isdir(path):
            folders[key] = path
    return folders


def _find_file(path: str, directory: str, workdir: epath.Path) -> str:
    """Looks for a data file from where the run began, in its workdir, and from here."""
    from_there = path if directory == os.getcwd() else os.path.join(directory, path)
    in_workdir = os.path.join(workdir, os.path.basename(path))  # `fit` keeps its rows there.
    for candidate in (from_there, in_workdir):
        if glob.glob(f"{glob.escape(candidate)}*"):  # Parallel files are named by their stem.
            return candidate
    return path


def weights_fingerprint(params: Params) -> str:
    named = flatten_dict(params, sep=".")
    arrays = {name: np.ascontiguousarray(weight) for name, weight in named.items()}
    return tensor_files.checksum(arrays)


def _backbone_fingerprint(model: Model) -> str:
    """Hashes the backbone's config and its vocabulary."""
    tokenizer = model.codec.tokenizer
    described = [model.network.description, tokenizer.pieces(range(tokenizer.size))]
    return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()
