"""A model on disk: a Hugging Face folder, plus bison.json and spelling.json."""

import dataclasses
import json
import os
from typing import Any

import safetensors
from etils import epath

from bison_jax import networks, parallel, storage
from bison_jax.blueprint import CONFIG_KEYS, Blueprint, Settings, read_backbone
from bison_jax.config import check_value
from bison_jax.errors import UserError
from bison_jax.generator import Model
from bison_jax.models import hub, weights
from bison_jax.models.layers import Params
from bison_jax.text.spelling import Spelling

FORMAT_VERSION = 2
SETTINGS_FILE = "bison.json"
_SPELLING_FILE = "spelling.json"
_ADDED_IN_VERSION_2 = {"kind": "bison", "keep_source": "auto"}  # and spelling.json


def load_model(name: str) -> Model:
    folder, settings = find_model(name)
    parallel.enable_compilation_cache()
    blueprint = Blueprint(read_backbone(folder, settings), settings, read_spelling(folder))
    params = networks.load_params(blueprint.backbone.network, folder)
    return Model(blueprint, parallel.replicate(params))


def find_model(name: str) -> tuple[epath.Path, Settings]:
    """The local folder and the settings of a model, given as folder, workdir or hub name."""
    if storage.is_remote(name) and (storage.reachable(name) / "model" / SETTINGS_FILE).exists():
        name = f"{name.rstrip('/')}/model"
    folder = hub.local_folder(name, with_weights=False)
    if (folder / "model" / SETTINGS_FILE).exists():
        return find_model(os.fspath(folder / "model"))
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
        check_value(key, value, name=f"{field} in {path}")
    return hub.local_folder(name, with_weights=True), Settings(**values)


def read_spelling(folder: epath.Path) -> Spelling:
    if storage.read_json(folder / SETTINGS_FILE)["format_version"] == 1:
        return Spelling()
    path = folder / _SPELLING_FILE
    try:
        return Spelling(**storage.read_json(path))
    except TypeError as error:
        raise UserError(f"{path} is damaged. Restore the file.") from error


def save_model(folder: epath.Path, blueprint: Blueprint, params: Params, step: int) -> None:
    """Writes a run's model. A reader sees the old one or the new one, never a mixture."""
    metadata, network = {"step": str(step)}, blueprint.backbone.network
    if (folder / SETTINGS_FILE).exists():
        # No folder can be swapped in one move; but within a run only the weights need to be.
        with storage.replacing(folder / weights.SAFETENSORS) as partial:
            weights.save(params, network.naming, partial, metadata)
        return
    if folder.exists():
        folder.rmtree()
    description = network.saved_description(blueprint.backbone.description) | {"dtype": "float32"}
    description.pop("torch_dtype", None)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        storage.write_json(partial / "config.json", description)
        save_settings(partial, blueprint)
        blueprint.backbone.tokenizer.save(partial)
        weights.save(params, network.naming, partial / weights.SAFETENSORS, metadata)


def save_settings(folder: epath.Path, blueprint: Blueprint) -> None:
    storage.write_text(folder / _SPELLING_FILE, json.dumps(vars(blueprint.spelling)))
    saved = {"format_version": FORMAT_VERSION, **dataclasses.asdict(blueprint.settings)}
    storage.write_json(folder / SETTINGS_FILE, saved)


def is_whole(folder: epath.Path) -> bool:
    """Whether no file of a run's model is missing or cut short."""
    try:
        read_backbone(*find_model(os.fspath(folder)))
        read_spelling(folder)
        return saved_step(folder) is not None
    except (UserError, safetensors.SafetensorError):
        return False


def saved_step(folder: epath.Path) -> int | None:
    """The training step that the weights in a run's model folder come from."""
    file = folder / weights.SAFETENSORS
    step = weights.saved_metadata(file).get("step") if file.exists() else None
    return None if step is None else int(step)
