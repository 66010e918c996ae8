"""A model on disk: a Hugging Face folder, plus bison.json."""

import dataclasses
import hashlib
import json
import os
from typing import Any, NamedTuple

from etils import epath

from bison_jax import parallel, storage
from bison_jax.config import check_value
from bison_jax.errors import UserError
from bison_jax.generator import CONFIG_KEYS, Model, Settings
from bison_jax.models import backbone, bert, hub, weights
from bison_jax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
SETTINGS_FILE = "bison.json"


class Blueprint(NamedTuple):
    """All of a model but its weights."""

    description: dict[str, Any]  # the backbone's config.json
    encoder: bert.BertConfig
    tokenizer: Tokenizer
    settings: Settings

    def fingerprint(self) -> str:
        """Changes with the backbone's config and vocabulary."""
        vocabulary = self.tokenizer.pieces(range(self.tokenizer.size))
        return hashlib.sha256(
            json.dumps([self.description, vocabulary], sort_keys=True).encode()
        ).hexdigest()


def read_blueprint(
    folder: epath.Path, settings: Settings, dropout: float | None = None
) -> Blueprint:
    """Reads a backbone, and checks what JAX would not: that no index falls outside a table."""
    description = backbone.read_description(folder)
    encoder = backbone.bert_config(description, parallel.compute_dtype(settings.dtype), dropout)
    if settings.max_source_length + settings.max_target_length > encoder.positions:
        raise UserError(
            f"data.max_source_length ({settings.max_source_length}) and data.max_target_length "
            f"({settings.max_target_length}) add up to more than the backbone's "
            f"{encoder.positions} positions. Lower one of them."
        )
    tokenizer = Tokenizer(folder)
    if tokenizer.size > encoder.vocab_size:
        raise UserError(
            f"The tokeniser in {folder} has {tokenizer.size} tokens, but the model only "
            f"{encoder.vocab_size}. Use the tokeniser that belongs to the model."
        )
    return Blueprint(description, encoder, tokenizer, settings)


def load_model(name: str) -> Model:
    folder, settings = find_model(name)
    parallel.enable_compilation_cache()
    _, encoder, tokenizer, _ = read_blueprint(folder, settings)
    params = parallel.replicate(weights.load_params(encoder, folder))
    return Model(encoder, params, tokenizer, settings)


def find_model(name: str) -> tuple[epath.Path, Settings]:
    """The local folder and the settings of a model, given as folder, workdir or hub name."""
    folder = hub.local_folder(name, with_weights=False)
    if (folder / "model" / SETTINGS_FILE).exists():
        return find_model(os.fspath(folder / "model"))
    path = folder / SETTINGS_FILE
    if not path.exists():
        raise UserError(
            f"{name} has no {SETTINGS_FILE} or model/{SETTINGS_FILE}, so it is not a trained BiSon "
            "model. Run `bison-jax train`, or let it finish, and give its workdir."
        )
    saved = storage.read_json(path)
    storage.check_version(saved, FORMAT_VERSION, path)
    values: dict[str, Any] = {field: saved.get(field) for field in CONFIG_KEYS}
    for field, key in CONFIG_KEYS.items():
        check_value(key, values[field], name=f"{field} in {path}")
    return hub.local_folder(name, with_weights=True), Settings(**values)


def save_model(folder: epath.Path, blueprint: Blueprint, params: bert.Params, step: int) -> None:
    """Writes a run's model. A reader sees the old one or the new one, never a mixture."""
    metadata = {"step": str(step)}
    if (folder / SETTINGS_FILE).exists():
        # No folder can be swapped in one move; but within a run only the weights need to be.
        with storage.replacing(folder / weights.SAFETENSORS) as partial:
            weights.save_params(params, partial, metadata)
        return
    if folder.exists():
        folder.rmtree()
    description = blueprint.description | {
        "model_type": "bert",
        "architectures": ["BertForMaskedLM"],
        "dtype": "float32",
    }
    description.pop("torch_dtype", None)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        storage.write_json(partial / "config.json", description)
        save_settings(partial, blueprint.settings)
        blueprint.tokenizer.save(partial)
        weights.save_params(params, partial / weights.SAFETENSORS, metadata)


def save_settings(folder: epath.Path, settings: Settings) -> None:
    saved = {"format_version": FORMAT_VERSION, **dataclasses.asdict(settings)}
    storage.write_json(folder / SETTINGS_FILE, saved)


def saved_step(folder: epath.Path) -> int | None:
    """The training step that the weights in a run's model folder come from."""
    file = folder / weights.SAFETENSORS
    step = weights.saved_metadata(file).get("step") if file.exists() else None
    return None if step is None else int(step)
