"""A model on disk: a Hugging Face folder, plus the files that BiSon adds."""

import contextlib
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax.decoding import guessing
from bison_jax.errors import UserError
from bison_jax.inference.journal import Journal
from bison_jax.inference.model import Model
from bison_jax.inference.spec import CONFIG_KEYS, ModelSpec, Settings, check_setting, read_spec
from bison_jax.models import hub
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, storage
from bison_jax.text.spelling import Spelling

FORMAT_VERSION = 3
SETTINGS_FILE = "bison.json"
_SPELLING_FILE = "spelling.json"
_VOCABULARY_FILE = "vocabulary.json"
_GUIDE_FILE = "guide.json"
_ADDED_IN_VERSION_2 = {"kind": "bison", "keep_source": "auto"}  # and spelling.json
_ADDED_IN_VERSION_3 = {"pointer": False, "vocabulary": "all", "exact_text": False}


class SavedModel(NamedTuple):
    folder: epath.Path  # a local one
    settings: Settings

    def spelling(self) -> Spelling:
        if storage.read_json(self.folder / SETTINGS_FILE)["format_version"] == 1:
            return Spelling()
        path = self.folder / _SPELLING_FILE
        with contextlib.suppress(TypeError):
            if (spelling := Spelling(**storage.read_json(path))).is_well_formed():
                return spelling
        raise UserError(f"{path} is damaged. Restore the file.")

    def spec(self) -> ModelSpec:
        spec = read_spec(self.folder, self.settings, self.settings.model, self.spelling())
        spec = dataclasses.replace(spec, guide=self._guide(spec.network.config.vocab_size))
        lengths = self.settings.max_source_length, self.settings.max_target_length
        if max(lengths) > spec.network.config.positions:
            raise UserError(
                f"{self.folder / SETTINGS_FILE} has lengths that the model cannot read."
            )
        if self.settings.vocabulary == "all":
            return spec
        path, size = self.folder / _VOCABULARY_FILE, spec.network.config.vocab_size
        ids = storage.read_json(path).get("ids")
        if not (isinstance(ids, list) and ids and all(_is_id(each, size) for each in ids)):
            raise UserError(f"{path} is damaged. Restore the file.")
        return spec.with_vocabulary(tuple(sorted(set(ids))))

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for path in sorted(Path(self.folder).iterdir()):
            if path.suffix in (".json", ".safetensors"):
                with path.open("rb") as file:
                    digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def _guide(self, vocab_size: int) -> guessing.Entries:
        """A model writes the same without one, only more slowly."""
        path = self.folder / _GUIDE_FILE
        if not path.exists():
            return guessing.NO_ENTRIES
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            entries = np.array(storage.read_json(path).get("entries"), np.int32).reshape(-1, 3)
            if ((entries[:, 1] >= guessing.LOWEST) & (entries[:, 1] < vocab_size)).all():
                return entries
        raise UserError(f"{path} is damaged. Restore the file, or delete it.")

    def load(self, journal: Journal | None = None) -> Model:
        return Model(*self.parts(), journal)

    def parts(self) -> tuple[ModelSpec, Params]:
        """With the weights on the devices."""
        devices.enable_compilation_cache()
        spec = self.spec()
        return spec, devices.replicate(spec.network.load_params(self.folder))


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
    saved = _ADDED_IN_VERSION_2 | _ADDED_IN_VERSION_3 | storage.read_json(path)
    storage.check_version(saved, FORMAT_VERSION, path)
    values: dict[str, Any] = {field: saved.get(field) for field in CONFIG_KEYS}
    for field, key in CONFIG_KEYS.items():
        # A config may leave the lengths unset, and a model may not.
        value = 0 if values[field] is None and field.endswith("_length") else values[field]
        check_setting(key, value, name=f"{field} in {path}")
    return SavedModel(hub.local_folder(name, with_weights=True), Settings(**values))


def save_model(folder: epath.Path, spec: ModelSpec, params: Params, step: int) -> None:
    """Writes a run's model. A reader sees the old one or the new one, never a mixture."""
    network = spec.network
    if (folder / SETTINGS_FILE).exists():
        # No folder can be swapped in one move; but within a run only the weights need to be.
        network.save_params(params, folder, step)
        return
    if folder.exists():
        folder.rmtree()
    description = network.saved_description(spec.description) | {"dtype": "float32"}
    description.pop("torch_dtype", None)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        storage.write_json(partial / "config.json", description)
        save_settings(partial, spec)
        spec.tokenizer.save(partial)
        network.save_params(params, partial, step)


def save_settings(folder: epath.Path, spec: ModelSpec) -> None:
    storage.write_text(folder / _SPELLING_FILE, json.dumps(vars(spec.spelling)))
    if spec.settings.vocabulary != "all":
        ids = spec.vocabulary or range(spec.network.config.vocab_size)
        storage.write_text(folder / _VOCABULARY_FILE, json.dumps({"ids": list(ids)}))
    if len(spec.guide):
        storage.write_text(folder / _GUIDE_FILE, json.dumps({"entries": spec.guide.tolist()}))
    saved = {"format_version": FORMAT_VERSION, **dataclasses.asdict(spec.settings)}
    storage.write_json(folder / SETTINGS_FILE, saved)


def is_whole(folder: epath.Path) -> bool:
    """Whether no file of a run's model is missing or damaged."""
    try:
        saved = find_model(folder)
        saved.spec().network.load_params(saved.folder)
    except UserError:
        return False
    return True
