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

_ZIP_SIGNATURE = b"PK"
_LEGACY_HEADER_PICKLES = 3  # a magic number, the protocol's version, and facts about the system
_LEGACY_COUNT_BYTES = 8  # Each storage begins with the number of its elements.
_STORAGE_DTYPES = {
    "DoubleStorage": np.float64,
    "FloatStorage": np.float32,
    "HalfStorage": np.float16,
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": np.int64,
    "IntStorage": np.int32,
    "ByteStorage": np.uint8,
    "BoolStorage": np.bool_,
}

# A tensor's view is its storage's key, an offset, a shape and strides. All count elements.
_ViewsByName = dict[str, tuple[str, int, tuple[int, ...], tuple[int, ...]]]
_StoragesByKey = dict[str, np.ndarray]


class _Unpickler(pickle.Unpickler):
    """Unpickles each tensor as its view. It knows the few names needed, and imports nothing."""

    def __init__(self, file: IO[bytes], path: epath.Path) -> None:
        super().__init__(file)
        self._path = path
        self.storage_dtypes: dict[str, np.dtype] = {}  # by the storages' keys

    def find_class(self, module: str, name: str) -> Any:
        stand_ins: dict[str, Any] = {
            "collections.OrderedDict": collections.OrderedDict,
            # A tensor's first four arguments are its view.
            "torch._utils._rebuild_tensor_v2": lambda *arguments: arguments[:4],
            "torch._utils._rebuild_parameter": lambda view, *_: view,
        }
        for storage_type in _STORAGE_DTYPES:
            stand_ins[f"torch.{storage_type}"] = storage_type

        full_name = f"{module}.{name}"
        if full_name not in stand_ins:
            raise UserError(
                f"{self._path} asks to run {full_name!r}, and is not loaded. "
                "Use a checkpoint that holds only tensors, such as a model.safetensors."
            )
        return stand_ins[full_name]

    def persistent_load(self, reference: Any) -> Any:
        """Notes the type of a storage that the pickle refers to, and returns its key instead."""
        _, storage_type, key, *_ = reference
        self.storage_dtypes[key] = np.dtype(_STORAGE_DTYPES[storage_type])
        return key


def read(path: epath.Path) -> dict[str, np.ndarray]:
    """Returns the file's tensors by their names."""
    with open(path, "rb") as file:
        is_zip = file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
        file.seek(0)
        read_format = _read_zip_format if is_zip else _read_legacy_format
        views, storages = read_format(file, path)

    tensors: dict[str, np.ndarray] = {}
    for name, (key, offset, shape, strides) in views.items():
        storage = storages[key]
        byte_strides = [storage.itemsize * stride for stride in strides]
        # NumPy refuses a view that reaches outside its buffer.
        tensors[name] = np.ndarray(
            shape,
            storage.dtype,
            buffer=storage.view(np.uint8),
            offset=storage.itemsize * offset,
            strides=byte_strides,
        )
    return tensors


def _read_zip_format(file: IO[bytes], path: epath.Path) -> tuple[_ViewsByName, _StoragesByKey]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].partition("/")[0]
        unpickler = _Unpickler(archive.open(f"{root}/data.pkl"), path)
        views = unpickler.load()
        storages: _StoragesByKey = {}
        for key, dtype in unpickler.storage_dtypes.items():
            storages[key] = np.frombuffer(archive.read(f"{root}/data/{key}"), dtype)
    return views, storages


def _read_legacy_format(file: IO[bytes], path: epath.Path) -> tuple[_ViewsByName, _StoragesByKey]:
    for _ in range(_LEGACY_HEADER_PICKLES):
        _Unpickler(file, path).load()
    unpickler = _Unpickler(file, path)
    views = unpickler.load()
    keys_in_file_order = _Unpickler(file, path).load()

    storages: _StoragesByKey = {}
    for key in keys_in_file_order:
        count = int.from_bytes(file.read(_LEGACY_COUNT_BYTES), "little")
        dtype = unpickler.storage_dtypes[key]
        storages[key] = np.frombuffer(file.read(count * dtype.itemsize), dtype, count)
    return views, storages
