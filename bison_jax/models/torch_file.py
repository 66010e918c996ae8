"""Reads what `torch.save` wrote, without PyTorch and without running any of the file's code.

The file holds a pickle, which describes each tensor as a view of a storage, and the storages'
bytes. Since PyTorch 1.6 these are the members of a zip; before that they followed each other.
"""

import collections
import pickle
import zipfile
from typing import IO, Any

import jax.numpy as jnp
import numpy as np
from etils import epath

from bison_jax.errors import UserError

_TYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}


class _Unpickler(pickle.Unpickler):
    """It knows the few names that a dictionary of tensors needs, and imports none."""

    def __init__(self, file: IO[bytes], path: epath.Path) -> None:
        super().__init__(file)
        self._path, self.types = path, dict[str, np.dtype]()  # of the storages, by their keys

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda *view: view[:4],
            "torch._utils._rebuild_parameter": lambda view, *_: view,
            **{f"torch.{storage}": storage for storage in _TYPES},
        }
        if f"{module}.{name}" not in known:
            raise UserError(
                f"{self._path} asks to run {f'{module}.{name}'!r}, and is not loaded. "
                "Use a checkpoint that holds only tensors, such as a model.safetensors."
            )
        return known[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> Any:
        _, kind, key, *_ = storage
        self.types[key] = np.dtype(_TYPES[kind])
        return key


def read(path: epath.Path) -> dict[str, np.ndarray]:
    with open(path, "rb") as file:
        is_zip = file.read(2) == b"PK"
        file.seek(0)
        views, storages = (_zipped if is_zip else _in_sequence)(file, path)
    tensors = {}
    for name, (key, offset, shape, strides) in views.items():
        # NumPy refuses a view that reaches outside its buffer.
        data, size = storages[key], storages[key].itemsize
        steps = [size * stride for stride in strides]
        tensors[name] = np.ndarray(shape, data.dtype, data.view(np.uint8), size * offset, steps)
    return tensors


def _zipped(file: IO[bytes], path: epath.Path) -> tuple[Any, dict[str, np.ndarray]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"), path)
        return unpickler.load(), {
            key: np.frombuffer(archive.read(f"{root}/data/{key}"), kind)
            for key, kind in unpickler.types.items()
        }


def _in_sequence(file: IO[bytes], path: epath.Path) -> tuple[Any, dict[str, np.ndarray]]:
    for _ in ("magic number", "protocol", "system"):
        _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    views, storages = unpickler.load(), {}
    for key in _Unpickler(file, path).load():
        count, kind = int.from_bytes(file.read(8), "little"), unpickler.types[key]
        storages[key] = np.frombuffer(file.read(count * kind.itemsize), kind, count)
    return views, storages
