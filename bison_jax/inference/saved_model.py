"""A model on disk: a Hugging Face folder, plus the files that BiSon adds."""

import contextlib
import dataclasses
import hashlib
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax import formats
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.config import ModelConfig
from bison_jax.data.examples import Example, Group
from bison_jax.decoding import guessing
from bison_jax.errors import UserError
from bison_jax.formats import SETTINGS_FILE
from bison_jax.inference.assembly import assemble, check_setting
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.model import Model
from bison_jax.models import added_weights, hub
from bison_jax.runtime import devices, storage
from bison_jax.settings import CONFIG_KEYS, Settings
from bison_jax.text.codes import token_of

_VOCABULARY_FILE = "vocabulary.json"
_GUIDE_FILE = "guide.json"
_CALIBRATION_FILE = "calibration.json"
_MOST_DEV_EXAMPLES = 1000


class SavedModel(NamedTuple):
    folder: epath.Path  # a local one
    settings: Settings
    statistics: DataStatistics

    def load(self) -> Model:
        devices.enable_compilation_cache()
        model = self.without_weights()
        return model.with_params(model.network.load_params(self.folder))

    def without_weights(self) -> Model:
        model = assemble(self.folder, self.settings, ModelConfig(), is_trained=True)
        codec = dataclasses.replace(model.codec, statistics=self.statistics)
        if codec.settings.vocabulary == "targets":
            codec = codec.with_vocabulary(self._vocabulary(codec.size))
        return dataclasses.replace(
            model.with_codec(codec),
            guide=self._guide(codec.size),
            calibration=calibration_in(self.folder),
        )

    def dev_examples(self) -> tuple[list[Group], list[str]]:
        """Some of its run's, and what it wrote for them. There are none outside its workdir."""
        path = self.folder.parent / formats.predictions_file("dev")
        if self.folder.name != "model" or not path.exists():
            return [], []
        rows = storage.read_json_lines(path)
        rows = rows[:: math.ceil(len(rows) / _MOST_DEV_EXAMPLES) or 1]
        groups = [[Example(row["source"], text) for text in row["references"]] for row in rows]
        return groups, [row["output"] or "" for row in rows]

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(Path(self.folder).iterdir()):
            if path.suffix in (".json", ".safetensors"):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _vocabulary(self, vocab_size: int) -> list[int]:
        ids = storage.read_json(path := self.folder / _VOCABULARY_FILE).get("ids")
        if not (isinstance(ids, list) and ids and all(_is_id(each, vocab_size) for each in ids)):
            raise UserError(f"{path} is damaged. Restore the file.")
        return ids

    def _guide(self, vocab_size: int) -> guessing.Entries:
        """A model writes the same without one, only more slowly."""
        path = self.folder / _GUIDE_FILE
        if not path.exists():
            return guessing.NO_ENTRIES
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            entries = np.array(storage.read_json(path).get("entries"), np.int32).reshape(-1, 3)
            if ((entries[:, 1] >= guessing.LOWEST) & (token_of(entries[:, 1]) < vocab_size)).all():
                return entries
        raise UserError(f"{path} is damaged. Restore the file, or delete it.")


def calibration_in(folder: epath.Path) -> Calibration | None:
    path = folder / _CALIBRATION_FILE
    if not (saved := storage.read_json(path) if path.exists() else {}):
        return None
    with contextlib.suppress(TypeError):
        if all(map(math.isfinite, saved.values())):
            return Calibration(**saved)
    raise UserError(f"{path} is damaged. Restore the file, or delete it.")


def _is_id(value: object, vocab_size: int) -> bool:
    return isinstance(value, int) and 0 <= value < vocab_size


def find_model(name: str | os.PathLike[str]) -> SavedModel:
    """Of a folder, workdir or hub name. A remote one is fetched each time, so keep the result."""
    name = os.fspath(name)
    is_remote = storage.is_remote(name)
    folder = storage.reachable(name) if is_remote else hub.local_folder(name, with_weights=False)
    if (folder / "model" / SETTINGS_FILE).exists():
        return find_model(folder / "model")
    path = folder / SETTINGS_FILE
    if not path.exists():
        raise UserError(
            f"{name} has no {SETTINGS_FILE} or model/{SETTINGS_FILE}, so it is not a trained BiSon "
            "model. Run `bison-jax train`, or let it finish, and give its workdir."
        )
    saved = formats.read_settings(folder)
    values: dict[str, Any] = {field: saved.get(field) for field in CONFIG_KEYS}
    for field, key in CONFIG_KEYS.items():
        # A config may leave these unset, and a model may not.
        is_needed = field.endswith("_length") or field in ("layout", "cut", "marks")
        value = 0 if values[field] is None and is_needed else values[field]
        check_setting(key, value, name=f"{field} in {path}")
    whole = hub.local_folder(name, with_weights=True, more=("*.json", added_weights.PATTERN))
    return SavedModel(whole, Settings(**values), _statistics(saved.get("habits"), path))


def _statistics(saved: Any, path: epath.Path) -> DataStatistics:
    with contextlib.suppress(TypeError):
        statistics = DataStatistics(**saved)
        *numbers, keys = dataclasses.astuple(statistics)
        if all(isinstance(x, int) and 0 <= x < 2**31 for x in numbers):
            return dataclasses.replace(statistics, json_keys=keys if keys is None else tuple(keys))
    raise UserError(f"{path} is damaged. Restore the file.")


def save_model(folder: epath.Path, model: Model, step: int) -> None:
    """Writes a run's model. A reader sees the old one or the new one, never a mixture."""
    if (folder / SETTINGS_FILE).exists():
        # No folder can be swapped in one move; but within a run only the weights differ.
        save_settings(folder, model)
        model.network.save_params(model.params, folder, step)
        return
    if folder.exists():
        folder.rmtree()
    description = model.network.saved_description() | {"dtype": "float32"}
    description.pop("torch_dtype", None)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        storage.write_json(partial / "config.json", description)
        save_settings(partial, model)
        model.codec.tokenizer.save(partial)
        model.network.save_params(model.params, partial, step)


def save_settings(folder: epath.Path, model: Model) -> None:
    model.codec.save(folder)
    if model.settings.vocabulary == "targets":
        ids = model.codec.vocabulary or range(model.codec.size)
        storage.write_text(folder / _VOCABULARY_FILE, json.dumps({"ids": list(ids)}))
    calibration = model.calibration._asdict() if model.calibration else {}
    storage.write_json(folder / _CALIBRATION_FILE, calibration)
    if len(model.guide):
        storage.write_text(folder / _GUIDE_FILE, json.dumps({"entries": model.guide.tolist()}))
    saved = {"format_version": formats.VERSION, **dataclasses.asdict(model.settings)}
    saved["habits"] = dataclasses.asdict(model.codec.statistics)
    storage.write_json(folder / SETTINGS_FILE, saved)


def is_whole(folder: epath.Path) -> bool:
    """Whether no file of a run's model is missing or damaged."""
    try:
        saved = find_model(folder)
        saved.without_weights().network.load_params(saved.folder)
    except UserError:
        return False
    return True
