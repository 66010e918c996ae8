"""The file formats of checkpoints, each read as tensors in PyTorch's naming and layout."""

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
CHECKSUM = "crc32"  # in the metadata of the files that we save, so that it is replaced with them
# Flax's and TensorFlow's names for tensors, and PyTorch's.
_LEAVES = {
    "kernel": "weight",
    "embedding": "weight",
    "scale": "weight",
    "gamma": "weight",
    "beta": "bias",
}


def _flax_bert(file: epath.Path) -> Tensors:
    """FlaxBert's modules have PyTorch's names, but its dense layers are [in, out]."""
    flat = traverse_util.flatten_dict(serialization.msgpack_restore(file.read_bytes()), sep=".")
    return {path: x.T if path.endswith(".kernel") else x for path, x in flat.items()}


def checksum(tensors: Tensors) -> str:
    value = 0
    for name in sorted(tensors):
        value = zlib.crc32(tensors[name].reshape(-1).view(np.uint8).data, value)
    return f"{value:08x}"


def _safetensors(file: epath.Path) -> Tensors:
    with safetensors.safe_open(os.fspath(file), "numpy") as opened:
        tensors = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118
        saved = (opened.metadata() or {}).get(CHECKSUM)
    if saved is not None and saved != checksum(tensors):
        raise ValueError(f"{file.name} does not match its checksum")
    return tensors


# By file name, in order of preference. An index of shards adds ".index.json" to the name.
READERS: dict[str, Callable[[epath.Path], Tensors]] = {
    SAFETENSORS: _safetensors,
    "flax_model.msgpack": _flax_bert,
    "pytorch_model.bin": torch_file.read,
}


def read_tensors(folder: epath.Path) -> Tensors:
    name = next((name for name in READERS if holds(folder, name)), None)
    if name is None:
        raise UserError(
            f"{folder} has no {', '.join(READERS)} or shards of one. "
            "Save the model with transformers' save_pretrained."
        )
    with reading(folder):
        files = {name}
        if not (folder / name).exists():
            files = set(read_json(folder / f"{name}.index.json")["weight_map"].values())
        shards = (READERS[name](folder / file) for file in files)
        tensors = {pytorch_leaf(path): x for shard in shards for path, x in shard.items()}
        if not max(tensors.values(), key=np.size).any():
            raise ValueError("the largest tensor is all zeros")
        return tensors


def read_if_there(file: epath.Path) -> Tensors:
    with contextlib.suppress(FileNotFoundError):
        return _safetensors(file)
    return {}


@contextlib.contextmanager
def reading(folder: epath.Path) -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each format raises its own.
        raise UserError(
            f"Cannot read the weights in {folder}: {first_line(error)}. Copy or fetch them again."
        ) from error


def holds(folder: epath.Path, name: str) -> bool:
    return (folder / name).exists() or (folder / f"{name}.index.json").exists()


def saved_step(folder: epath.Path) -> int | None:
    """The training step that the weights in a run's model folder come from."""
    if not (folder / SAFETENSORS).exists():
        return None
    with safetensors.safe_open(os.fspath(folder / SAFETENSORS), "numpy") as opened:
        step = (opened.metadata() or {}).get("step")
    return None if step is None else int(step)


def pytorch_leaf(name: str) -> str:
    module, dot, leaf = name.rpartition(".")
    return module + dot + _LEAVES.get(leaf, leaf)
