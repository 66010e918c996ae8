"""A workdir's config.json, which ties it to one experiment for good."""

import copy
import dataclasses
import importlib.metadata
import logging
from collections.abc import Iterator
from typing import Any

from etils import epath

from bison_jax.config import FREE_KEYS, Config, assign, flatten, is_as_shipped
from bison_jax.data.shapes import FEWEST_BUCKETS
from bison_jax.errors import UserError
from bison_jax.runtime import LIBRARIES, VERSION, devices, storage
from bison_jax.training.workdir.place import LOCK

_log = logging.getLogger(__name__)
FORMAT_VERSION = 3
_CONFIG = "config.json"
# What `pairs` had before format 3, where it has something else now.
_EARLIER_DEFAULTS = {
    "model.block_size": 8,
    "model.pointer": False,
    "model.vocabulary": "all",
    "placeholders.strategy": "gaussian",
    "model.dropout": None,
    "train.batch_size": 32,
    "train.learning_rate": 1e-4,
    "train.select": None,
    "data.exact_text": False,
}
_LATER_VALUES = {
    "model.pointer": True,
    "model.vocabulary": "targets",
    "placeholders.strategy": "auto",
    "data.exact_text": True,
}


def _read(workdir: epath.Path) -> dict[str, Any]:
    path = workdir / _CONFIG
    saved = storage.read_json(path) if path.exists() else {}
    kinds: dict[str, type] = dict.fromkeys([*vars(Config()), "data_fingerprint"], dict)
    kinds |= {"from_data": list, "bucket_count": int}
    if "format_version" in saved:
        storage.check_version(saved, FORMAT_VERSION, path)
        if not all(isinstance(saved.get(key, kind()), kind) for key, kind in kinds.items()):
            raise UserError(f"{path} is damaged. Restore the file.")
    return saved


def earlier_defaults(workdir: epath.Path) -> dict[str, Any]:
    """Those that the run in a workdir has, if it uses nothing that came with format 3."""
    saved = _read(workdir)
    values = _saved_values(saved) if "format_version" in saved else _LATER_VALUES
    if any(values[key] == x for key, x in _LATER_VALUES.items()):
        return {}
    return {key: x for key, x in _EARLIER_DEFAULTS.items() if values[key] == x}


def saved_bucket_count(workdir: epath.Path) -> int:
    """The buckets decide which examples share a batch, so a run keeps those that it began with."""
    return int(_read(workdir).get("bucket_count", FEWEST_BUCKETS))


def config_of(workdir: epath.Path) -> Config:
    """As it was given to the run there."""
    saved, config = _read(workdir), Config()
    if "data_fingerprint" not in saved:
        raise UserError(f"{workdir} is not a workdir. Give the --workdir of a `bison-jax train`.")
    for key, value in _saved_values(saved).items():
        assign(config, key, None if key in saved.get("from_data", []) else value)
    return config


def began_with(workdir: epath.Path, config: Config) -> bool:
    """Whether there is a run with these settings, on whatever data."""
    saved = _read(workdir)
    same_data = Identity(config, saved.get("data_fingerprint", {}))
    return "format_version" in saved and not any(same_data._changes(saved))


def _saved_values(saved: dict[str, Any]) -> dict[str, Any]:
    """A key that a later release added counts as having had its default."""
    base = dataclasses.asdict(Config())
    return flatten(base) | flatten({section: saved.get(section, {}) for section in base})


def with_defaults(config: Config, defaults: dict[str, Any]) -> Config:
    """The command that began a run resumes it, whatever a shipped config says by now."""
    config, given = copy.deepcopy(config), flatten(dataclasses.asdict(config))
    kept = {key: x for key, x in defaults.items() if is_as_shipped(config, key) and given[key] != x}
    for key, value in kept.items():
        assign(config, key, value)
    if kept:
        listed = ", ".join(f"{key}={value}" for key, value in kept.items())
        _log.warning("This run keeps %s. For today's defaults, give another --workdir.", listed)
    return config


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
        saved = _read(workdir)
        if "format_version" not in saved:
            raise UserError(f"{workdir} is not empty and is not a workdir. Give another --workdir.")
        if changes := list(self._changes(saved)):
            is_longer = any(x.startswith(("train.steps ", "train.epochs ")) for x in changes)
            further = (
                " The learning rate falls to the end of a run, so a run cannot be made longer. To "
                f"train its model further, add --config.train.init_from={workdir} there."
            )
            raise UserError(
                f"{workdir} holds another experiment: {'; '.join(changes)}. "
                f"Undo the change to resume it, or give another --workdir.{further * is_longer}"
            )

    def check_backbone(self, workdir: epath.Path, backbone: str) -> None:
        path, name = workdir / _CONFIG, self.config.train.init_from or self.config.model.name
        if path.exists() and storage.read_json(path).get("backbone_fingerprint") != backbone:
            raise UserError(
                f"The config or vocabulary of {name} has changed since the run in {workdir} began. "
                "Restore them, or give another --workdir."
            )

    def write(self, workdir: epath.Path, resolved: Config, backbone: str, buckets: int) -> None:
        """Records the run. The backbone's fingerprint is checked here, once it has been read."""
        self.check_backbone(workdir, backbone)
        versions = {name: importlib.metadata.version(name) for name in LIBRARIES}
        given, values = (flatten(dataclasses.asdict(each)) for each in (self.config, resolved))
        record = {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(resolved),
            "from_data": [key for key in given if given[key] != values[key]],
            "bucket_count": buckets,
            "versions": {"bison_jax": VERSION, **versions},
            "platform": devices.platform(),
            "device_count": devices.all_device_count(),
            "data_fingerprint": self.data,
            "backbone_fingerprint": backbone,
        }
        storage.write_json(workdir / _CONFIG, record)

    def _changes(self, saved: dict[str, Any]) -> Iterator[str]:
        before = _saved_values(saved)
        for key, value in flatten(dataclasses.asdict(self.config)).items():
            is_from_data = value is None and key in saved.get("from_data", [])
            if before[key] != value and not (key in FREE_KEYS or is_from_data):
                yield f"{key} was {before[key]!r} and is now {value!r}"
        for split in ("train", "dev", "test"):
            if saved.get("data_fingerprint", {}).get(split) != self.data.get(split):
                yield f"data.{split} has other examples"
