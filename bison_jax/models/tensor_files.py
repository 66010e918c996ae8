"""Reads each file format of checkpoints as tensors in PyTorch's naming and layout."""

import contextlib
import os
import zlib
from collections.abc import Callable, Iterator

import numpy as np
import safetensors
from etils import epath
from flax import serialization, traverse_util

from bison_jax.errors import UserError, first_line
from bison_jax.models import torch_file
from bison_jax.runtime.storage import read_json

Tensors = dict[str, np.ndarray]

SAFETENSORS = "model.safetensors"
# The checksum is in the metadata of the files that we save, so that it is replaced with them.
CHECKSUM_KEY = "crc32"
# This maps Flax's and TensorFlow's last part of a tensor's name to PyTorch's.
_PYTORCH_LEAF_NAMES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "gamma": "weight",
    "beta": "bias",
}


def _read_safetensors(file: epath.Path) -> Tensors:
    with safetensors.safe_open(os.fspath(file), "numpy") as reader:
        names = reader.keys()
        tensors = {name: reader.get_tensor(name) for name in names}
        metadata = reader.metadata() or {}
    if CHECKSUM_KEY in metadata and metadata[CHECKSUM_KEY] != checksum(tensors):
        raise ValueError(f"{file.name} does not match its checksum")
    return tensors


def _read_flax_msgpack(file: epath.Path) -> Tensors:
    """Reads FlaxBert's file. Its modules have PyTorch's names, but dense layers are [in, out]."""
    tree = serialization.msgpack_restore(file.read_bytes())
    tensors = traverse_util.flatten_dict(tree, sep=".")
    return {name: x.T if name.endswith(".kernel") else x for name, x in tensors.items()}


# The readers stand under their file's name, in order of preference.
READERS: dict[str, Callable[[epath.Path], Tensors]] = {
    SAFETENSORS: _read_safetensors,
    "flax_model.msgpack": _read_flax_msgpack,
    "pytorch_model.bin": torch_file.read,
}


def read_tensors(folder: epath.Path) -> Tensors:
    """Returns the tensors of the folder's checkpoint, which is one file or several shards."""
    file_name = _preferred_file_name(folder)
    read_file = READERS[file_name]
    with reporting_read_errors(folder):
        tensors: Tensors = {}
        for shard_name in _shard_names(folder, file_name):
            for name, tensor in read_file(folder / shard_name).items():
                tensors[pytorch_name(name)] = tensor
        largest = max(tensors.values(), key=np.size)
        if not largest.any():
            raise ValueError("the largest tensor is all zeros")
        return tensors


def _preferred_file_name(folder: epath.Path) -> str:
    for file_name in READERS:
        if has_file_or_shards(folder, file_name):
            return file_name
    raise UserError(
        f"{folder} has no {', '.join(READERS)} or shards of one. "
        "Save the model with transformers' save_pretrained."
    )


def _shard_names(folder: epath.Path, file_name: str) -> set[str]:
    """Returns the names of the files to read. A whole file counts as the only shard."""
    if (folder / file_name).exists():
        return {file_name}
    index = read_json(folder / shard_index_name(file_name))
    return set(index["weight_map"].values())


def shard_index_name(file_name: str) -> str:
    return f"{file_name}.index.json"


def has_file_or_shards(folder: epath.Path, file_name: str) -> bool:
    return (folder / file_name).exists() or (folder / shard_index_name(file_name)).exists()


def read_if_exists(file: epath.Path) -> Tensors:
    """Returns the tensors of a safetensors file, or no tensors if there is no such file."""
    try:
        return _read_safetensors(file)
    except FileNotFoundError:
        return {}


@contextlib.contextmanager
def reporting_read_errors(folder: epath.Path) -> Iterator[None]:
    """Turns whatever a damaged file raises into an error for the user."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each format raises its own kinds.
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Copy or fetch them again."
        ) from error


def saved_step(folder: epath.Path) -> int | None:
    """Returns the training step that the weights in a run's model folder come from."""
    file = folder / SAFETENSORS
    if not file.exists():
        return None
    with safetensors.safe_open(os.fspath(file), "numpy") as reader:
        metadata = reader.metadata() or {}
    if "step" not in metadata:
        return None
    return int(metadata["step"])


def checksum(tensors: Tensors) -> str:
    """Returns the CRC-32 of the tensors' bytes, taken in the order of their names."""
    crc = 0
    for name in sorted(tensors):
        tensor_bytes = tensors[name].reshape(-1).view(np.uint8)
        crc = zlib.crc32(tensor_bytes.data, crc)
    return f"{crc:08x}"


def pytorch_name(name: str) -> str:
    """Gives a tensor's name PyTorch's ending: "LayerNorm.gamma" becomes "LayerNorm.weight"."""
    module, dot, leaf = name.rpartition(".")
    return module + dot + _PYTORCH_LEAF_NAMES.get(leaf, leaf)
