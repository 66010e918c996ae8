"""Hugging Face checkpoints to parameters and back, by a table of names."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import serialization, traverse_util

from bison_jax.errors import UserError, first_line
from bison_jax.models.layers import Params
from bison_jax.runtime.storage import read_json

SAFETENSORS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
FLAX_MSGPACK = "flax_model.msgpack"

# Flax's and TensorFlow's names for tensors, and PyTorch's.
_LEAVES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "gamma": "weight",
    "beta": "bias",
}
PROJECTIONS = ("query", "key", "value")
Tensors = dict[str, np.ndarray]


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints call our parameters."""

    # Our modules and theirs; {} stands for the layer's number. Without any, the names are ours.
    modules: Mapping[str, str] = field(default_factory=dict)
    # Second names for tied tensors. A checkpoint may hold either name, or both with equal values.
    tied: Mapping[str, str] = field(default_factory=dict)
    unused: str = ""  # a pattern for the tensors that we have no use for
    unpack: Callable[[Tensors], Tensors] = dict  # to one tensor for each of ours, as [out, in]
    pack: Callable[[Tensors], Tensors] = dict

    def of(self, path: str) -> str:
        module, _, leaf = path.rpartition(".")
        if self.modules:
            module = self.modules[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
        return _pytorch_leaf(f"{module}.{leaf}")


def load(
    shapes: Params, naming: Naming, folder: epath.Path, advice: str = "Use a whole model."
) -> Params:
    """Float32 parameters. A tensor that is missing, misshapen or unknown is an error."""
    tensors = _merge_tied(naming.unpack(_read_tensors(folder)), naming, folder)
    wanted = traverse_util.flatten_dict(shapes, sep=".")
    names = {path: naming.of(path) for path in wanted}
    if missing := sorted(set(names.values()) - set(tensors)):
        raise UserError(
            f"The checkpoint in {folder} lacks {len(missing)} tensors, such as {missing[0]}. "
            + advice
        )
    left = set(tensors) - set(names.values())
    if unknown := [name for name in left if not re.fullmatch(naming.unused, name)]:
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


def save(params: Params, naming: Naming, file: epath.Path, metadata: dict[str, str]) -> None:
    """Writes a safetensors file that transformers reads."""
    flat = traverse_util.flatten_dict(params, sep=".")
    packed = naming.pack({naming.of(path): x for path, x in flat.items()})
    tensors = {name: np.ascontiguousarray(x) for name, x in packed.items()}
    file.write_bytes(safetensors.numpy.save(tensors, {"format": "pt", **metadata}))


def split_projections(joint: str, tensors: Tensors) -> Tensors:
    """For checkpoints that keep an attention's three projections in one module, `joint`."""
    tensors = dict(tensors)
    for name in [name for name in tensors if f".{joint}." in name]:
        parts = zip(PROJECTIONS, np.array_split(tensors.pop(name), 3), strict=True)
        tensors |= {name.replace(joint, part): x for part, x in parts}
    return tensors


def join_projections(joint: str, tensors: Tensors) -> Tensors:
    tensors = dict(tensors)
    for name in [name for name in tensors if ".query." in name]:
        parts = [tensors.pop(name.replace("query", part)) for part in PROJECTIONS]
        tensors[name.replace("query", joint)] = np.concatenate(parts)
    return tensors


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
        shards = (safetensors.numpy.load_file(folder / file) for file in files)
        return {_pytorch_leaf(name): x for shard in shards for name, x in shard.items()}
    except (OSError, ValueError, KeyError, safetensors.SafetensorError) as error:
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Copy or fetch them again."
        ) from error


def _merge_tied(tensors: Tensors, naming: Naming, folder: epath.Path) -> Tensors:
    for alias, name in naming.tied.items():
        if alias in tensors:
            tensor = tensors.pop(alias)
            if not np.array_equal(tensors.setdefault(name, tensor), tensor):
                raise UserError(
                    f"{alias} in {folder} differs from {name}. Use a model with a tied head."
                )
    return tensors


def _from_flax_bert(tree: Params) -> Tensors:
    """FlaxBert's modules have PyTorch's names, but its dense layers are [in, out]."""
    flat = traverse_util.flatten_dict(tree, sep=".")
    return {_pytorch_leaf(path): x.T if path.endswith(".kernel") else x for path, x in flat.items()}


def _pytorch_leaf(name: str) -> str:
    module, dot, leaf = name.rpartition(".")
    return module + dot + _LEAVES.get(leaf, leaf)
