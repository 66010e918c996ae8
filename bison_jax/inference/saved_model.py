"""A model on disk: a Hugging Face folder, plus bison.json and spelling.json."""

import dataclasses
import json
import os
from typing import Any, NamedTuple

import safetensors
from etils import epath

from bison_jax.errors import UserError
from bison_jax.inference.model import Model
from bison_jax.inference.spec import CONFIG_KEYS, ModelSpec, Settings, check_setting, read_spec
from bison_jax.models import hub, tensor_files, weights
from bison_jax.models.layers import Params
from bison_jax.runtime import devices, storage
from bison_jax.text.spelling import Spelling

FORMAT_VERSION = 2
SETTINGS_FILE = "bison.json"
_SPELLING_FILE = "spelling.json"
_ADDED_IN_VERSION_2 = {"kind": "bison", "keep_source": "auto"}  # and spelling.json


class SavedModel(NamedTuple):
    folder: epath.Path  # a local one
    settings: Settings

    def spelling(self) -> Spelling:
        if storage.read_json(self.folder / SETTINGS_FILE)["format_version"] == 1:
            return Spelling()
        path = self.folder / _SPELLING_FILE
        try:
            return Spelling(**storage.read_json(path))
        except TypeError as error:
            raise UserError(f"{path} is damaged. Restore the file.") from error

    def spec(self) -> ModelSpec:
        return read_spec(self.folder, self.settings, self.settings.model, self.spelling())

    def load(self) -> Model:
        devices.enable_compilation_cache()
        spec = self.spec()
        return Model(spec, devices.replicate(spec.network.load_params(self.folder)))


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
    saved = _ADDED_IN_VERSION_2 | storage.read_json(path)
    storage.check_version(saved, FORMAT_VERSION, path)
    values: dict[str, Any] = {field: saved.get(field) for field in CONFIG_KEYS}
    for field, key in CONFIG_KEYS.items():
        # A config may leave the lengths unset, and a model may not.
        value = 0 if values[field] is None and field.endswith("_length") else values[field]
        check_setting(key, value, name=f"{field} in {path}")
    return SavedModel(hub.local_folder(name, with_weights=True), Settings(**values))


def save_model(folder: epath.Path, spec: ModelSpec, params: Params, step: int) -> None:
    """Writes a run's model. A reader sees the old one or the new one, never a mixture."""
    metadata, network = {"step": str(step)}, spec.network
    if (folder / SETTINGS_FILE).exists():
        # No folder can be swapped in one move; but within a run only the weights need to be.
        with storage.replacing(folder / tensor_files.SAFETENSORS) as partial:
            weights.save(params, network.naming, partial, metadata)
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
        weights.save(params, network.naming, partial / tensor_files.SAFETENSORS, metadata)


def save_settings(folder: epath.Path, spec: ModelSpec) -> None:
    storage.write_text(folder / _SPELLING_FILE, json.dumps(vars(spec.spelling)))
    saved = {"format_version": FORMAT_VERSION, **dataclasses.asdict(spec.settings)}
    storage.write_json(folder / SETTINGS_FILE, saved)


def is_whole(folder: epath.Path) -> bool:
    """Whether no file of a run's model is missing or cut short."""
    try:
        find_model(folder).spec()
        return saved_step(folder) is not None
    except (UserError, safetensors.SafetensorError):
        return False


def saved_step(folder: epath.Path) -> int | None:
    """The training step that the weights in a run's model folder come from."""
    file = folder / tensor_files.SAFETENSORS
    step = tensor_files.saved_metadata(file).get("step") if file.exists() else None
    return None if step is None else int(step)
