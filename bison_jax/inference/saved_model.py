"""On disk, a model is a Hugging Face folder with some files of its own."""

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
from bison_jax.inference.chances import Confidence
from bison_jax.inference.model import Model
from bison_jax.models import added_weights, hub
from bison_jax.runtime import devices, storage
from bison_jax.settings import CONFIG_KEYS, Settings
from bison_jax.text.codes import token_of

_VOCABULARY_FILE = "vocabulary.json"
_GUIDE_FILE = "guide.json"
_CALIBRATION_FILE = "calibration.json"
_STATISTICS_KEY = "habits"  # in bison.json
_MAX_DEV_EXAMPLES = 1000
# A config may leave these unset, and a model may not.
_REQUIRED_SETTINGS = ("max_source_length", "max_target_length", "layout", "cut", "marks")


class SavedModel(NamedTuple):
    """This is a model whose settings have been read and checked, and that can be loaded."""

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
            confidence=confidence_in(self.folder),
        )

    def dev_examples(self) -> tuple[list[Group], list[str]]:
        """Returns some dev examples of its run, and its outputs. Only a workdir has them."""
        path = self.folder.parent / formats.predictions_file("dev")
        if self.folder.name != "model" or not path.exists():
            return [], []
        rows = storage.read_json_lines(path)
        stride = max(math.ceil(len(rows) / _MAX_DEV_EXAMPLES), 1)
        groups = []
        outputs = []
        for row in rows[::stride]:
            groups.append([Example(row["source"], reference) for reference in row["references"]])
            outputs.append(row["output"] or "")
        return groups, outputs

    def fingerprint(self) -> str:
        """Hashes all the files that the model's outputs depend on."""
        digest = hashlib.sha256()
        for path in sorted(Path(self.folder).iterdir()):
            if path.suffix in (".json", ".safetensors"):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _vocabulary(self, vocab_size: int) -> list[int]:
        path = self.folder / _VOCABULARY_FILE
        ids = storage.read_json(path).get("ids")
        if isinstance(ids, list) and ids and all(_is_index(token, vocab_size) for token in ids):
            return ids
        raise UserError(f"{path} is damaged. Restore the file.")

    def _guide(self, vocab_size: int) -> guessing.Entries:
        """Reads the guide for drafts. Without one, a model writes the same, only more slowly."""
        path = self.folder / _GUIDE_FILE
        if not path.exists():
            return guessing.NO_ENTRIES
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            entries = np.array(storage.read_json(path).get("entries"), np.int32).reshape(-1, 3)
            guesses = entries[:, 1]
            if (guesses >= guessing.LOWEST_GUESS).all() and (token_of(guesses) < vocab_size).all():
                return entries
        raise UserError(f"{path} is damaged. Restore the file, or delete it.")


def confidence_in(folder: epath.Path) -> Confidence:
    path = folder / _CALIBRATION_FILE
    saved = storage.read_json(path) if path.exists() else {}
    with contextlib.suppress(LookupError, TypeError, ValueError):
        confidence = Confidence.from_json(saved)
        numbers = [number for part in confidence if part for number in part]
        if all(np.isfinite(number).all() for number in numbers):
            return confidence
    raise UserError(f"{path} is damaged. Restore the file, or delete it.")


def _is_index(value: object, size: int) -> bool:
    return isinstance(value, int) and 0 <= value < size


def find_model(name: str | os.PathLike[str]) -> SavedModel:
    """Finds a model by its folder, its workdir or its hub name.

    A remote one is fetched at each call, so keep the result.
    """
    name = os.fspath(name)
    if storage.is_remote(name):
        folder = storage.reachable_path(name)
    else:
        folder = hub.local_folder(name, with_weights=False)
    if (folder / "model" / SETTINGS_FILE).exists():
        return find_model(folder / "model")
    path = folder / SETTINGS_FILE
    if not path.exists():
        raise UserError(
            f"{name} has no {SETTINGS_FILE} or model/{SETTINGS_FILE}, so it is not a trained BiSon "
            "model. Run `bison-jax train`, or let it finish, and give its workdir."
        )
    saved = formats.read_settings(folder)
    settings = _checked_settings(saved, path)
    local = hub.local_folder(name, with_weights=True, extra_files=("*.json", added_weights.PATTERN))
    return SavedModel(local, settings, _checked_statistics(saved.get(_STATISTICS_KEY), path))


def _checked_settings(saved: dict[str, Any], path: epath.Path) -> Settings:
    values: dict[str, Any] = {field: saved.get(field) for field in CONFIG_KEYS}
    for field, key in CONFIG_KEYS.items():
        value = values[field]
        if value is None and field in _REQUIRED_SETTINGS:
            value = 0  # None would pass the check, and this fails it for each of them.
        check_setting(key, value, name=f"{field} in {path}")
    return Settings(**values)


def _checked_statistics(saved: Any, path: epath.Path) -> DataStatistics:
    with contextlib.suppress(TypeError):
        statistics = DataStatistics(**saved)
        numbers = dataclasses.asdict(statistics)
        alphabet = numbers.pop("alphabet")
        json_keys = numbers.pop("json_keys")
        if json_keys is not None:
            statistics = dataclasses.replace(statistics, json_keys=tuple(json_keys))
        if isinstance(alphabet, str) and all(_is_index(x, 2**31) for x in numbers.values()):
            return statistics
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
    """Writes all of a model but its weights, its tokeniser and its encoder's config."""
    model.codec.save(folder)
    if model.settings.vocabulary == "targets":
        ids = model.codec.vocabulary or range(model.codec.size)
        storage.write_text(folder / _VOCABULARY_FILE, json.dumps({"ids": list(ids)}))
    storage.write_text(folder / _CALIBRATION_FILE, json.dumps(model.confidence.as_json()))
    if len(model.guide):
        storage.write_text(folder / _GUIDE_FILE, json.dumps({"entries": model.guide.tolist()}))
    saved = {"format_version": formats.VERSION, **dataclasses.asdict(model.settings)}
    saved[_STATISTICS_KEY] = dataclasses.asdict(model.codec.statistics)
    storage.write_json(folder / SETTINGS_FILE, saved)


def is_whole(folder: epath.Path) -> bool:
    """Tells whether no file of a run's model is missing or damaged."""
    try:
        saved = find_model(folder)
        saved.without_weights().network.load_params(saved.folder)
    except UserError:
        return False
    return True
