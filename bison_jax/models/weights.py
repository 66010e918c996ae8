"""Hugging Face checkpoints to parameters and back, by one table of names."""

import os
import re

import jax
import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import serialization, traverse_util

from bison_jax.errors import UserError, first_line
from bison_jax.models import bert
from bison_jax.storage import read_json

SAFETENSORS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FLAX_MSGPACK = "flax_model.msgpack"

# Our modules and the checkpoint's; {} stands for the layer's number.
_MODULES = {
    "words": "bert.embeddings.word_embeddings",
    "positions": "bert.embeddings.position_embeddings",
    "segments": "bert.embeddings.token_type_embeddings",
    "norm": "bert.embeddings.LayerNorm",
    "layer_{}.attention.query": "bert.encoder.layer.{}.attention.self.query",
    "layer_{}.attention.key": "bert.encoder.layer.{}.attention.self.key",
    "layer_{}.attention.value": "bert.encoder.layer.{}.attention.self.value",
    "layer_{}.attention.output": "bert.encoder.layer.{}.attention.output.dense",
    "layer_{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
    "layer_{}.expand": "bert.encoder.layer.{}.intermediate.dense",
    "layer_{}.contract": "bert.encoder.layer.{}.output.dense",
    "layer_{}.mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
    "head.transform": "cls.predictions.transform.dense",
    "head.norm": "cls.predictions.transform.LayerNorm",
    "head": "cls.predictions",
}
# Flax's and TensorFlow's names for tensors, and PyTorch's.
_LEAVES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "gamma": "weight",
    "beta": "bias",
}
# Second names for tied tensors. A checkpoint may hold either name, or both with equal values.
_TIED = {
    "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
    "cls.predictions.decoder.bias": "cls.predictions.bias",
}
# Next-sentence prediction and index buffers, which BiSon has no use for.
_UNUSED = re.compile(r"bert\.pooler\..*|cls\.seq_relationship\..*|bert\.embeddings\.\w+_ids")

Tensors = dict[str, np.ndarray]


def load_params(config: bert.BertConfig, folder: epath.Path) -> bert.Params:
    """Float32 parameters. A tensor that is missing, misshapen or unknown is an error."""
    tensors = _merge_tied(_read_tensors(folder), folder)
    shapes = jax.eval_shape(lambda: bert.init_params(config, jax.random.key(0)))
    wanted = traverse_util.flatten_dict(shapes, sep=".")
    names = {path: _checkpoint_name(path) for path in wanted}
    if missing := sorted(set(names.values()) - set(tensors)):
        raise UserError(
            f"The checkpoint in {folder} lacks {len(missing)} tensors, such as {missing[0]}. "
            "Use a BERT that was saved with its masked-LM head."
        )
    unknown = [name for name in set(tensors) - set(names.values()) if not _UNUSED.fullmatch(name)]
    if unknown:
        raise UserError(
            f"The checkpoint in {folder} has {len(unknown)} tensors that its config.json has no "
            f"place for, such as {min(unknown)}. Use the config that belongs to these weights."
        )
    params = {}
    for path, name in names.items():
        params[path] = np.ascontiguousarray(tensors.pop(name), np.float32)
        if params[path].shape != wanted[path].shape:
            raise UserError(
                f"{name} in {folder} has the shape {params[path].shape}, but config.json implies "
                f"{wanted[path].shape}. Use the config that belongs to these weights."
            )
    return dict(traverse_util.unflatten_dict(params, sep="."))


def save_params(params: bert.Params, file: epath.Path, metadata: dict[str, str]) -> None:
    """Writes a safetensors file that PyTorch's BertForMaskedLM reads."""
    flat = traverse_util.flatten_dict(params, sep=".")
    tensors = {_checkpoint_name(path): np.ascontiguousarray(x) for path, x in flat.items()}
    file.write_bytes(safetensors.numpy.save(tensors, {"format": "pt", **metadata}))


def saved_metadata(file: epath.Path) -> dict[str, str]:
    with safetensors.safe_open(os.fspath(file), "numpy") as opened:
        return opened.metadata() or {}


def _read_tensors(folder: epath.Path) -> Tensors:
    """Every tensor of the checkpoint, in PyTorch's naming and layout."""
    try:
        if (folder / SAFETENSORS).exists():
            files = {SAFETENSORS}
        elif (folder / SHARD_INDEX).exists():
            files = set(read_json(folder / SHARD_INDEX)["weight_map"].values())
        elif (folder / FLAX_MSGPACK).exists():
            tree = serialization.msgpack_restore((folder / FLAX_MSGPACK).read_bytes())
            return _from_flax_bert(tree)
        else:
            raise UserError(
                f"{folder} has no {SAFETENSORS}, {SHARD_INDEX} or {FLAX_MSGPACK}. "
                "Save the model in one of these formats with transformers' save_pretrained."
            )
        return {
            _pytorch_leaf(name): tensor
            for file in files
            for name, tensor in safetensors.numpy.load_file(folder / file).items()
        }
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Copy or fetch them again."
        ) from error


def _merge_tied(tensors: Tensors, folder: epath.Path) -> Tensors:
    for alias, name in _TIED.items():
        if alias in tensors:
            tensor = tensors.pop(alias)
            if not np.array_equal(tensors.setdefault(name, tensor), tensor):
                raise UserError(
                    f"{alias} in {folder} differs from {name}. Use a BERT with a tied head."
                )
    return tensors


def _from_flax_bert(tree: bert.Params) -> Tensors:
    """FlaxBert's modules have PyTorch's names, but its dense layers are [in, out]."""
    return {
        _pytorch_leaf(path): tensor.T if path.endswith(".kernel") else tensor
        for path, tensor in traverse_util.flatten_dict(tree, sep=".").items()
    }


def _checkpoint_name(path: str) -> str:
    module, _, leaf = path.rpartition(".")
    name = _MODULES[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
    return _pytorch_leaf(f"{name}.{leaf}")


def _pytorch_leaf(name: str) -> str:
    module, dot, leaf = name.rpartition(".")
    return module + dot + _LEAVES.get(leaf, leaf)
