"""Hugging Face checkpoints to parameters and back, by a table of names."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import traverse_util

from bison_jax.errors import UserError
from bison_jax.models.layers import Params
from bison_jax.models.tensor_files import CHECKSUM, Tensors, checksum, pytorch_leaf, read_tensors

PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Naming:
    """How a family's checkpoints call our parameters."""

    # Our modules and theirs; {} stands for the layer's number. Without any, the names are ours.
    modules: Mapping[str, str] = field(default_factory=dict)
    # Second names for tied tensors. A checkpoint may hold either name, or both with equal values.
    tied: Mapping[str, str] = field(default_factory=dict)
    body: str = ""  # the prefix that a checkpoint of the bare encoder leaves out
    unused: str = ""  # a pattern for the tensors that we have no use for
    unpack: Callable[[Tensors], Tensors] = dict  # to one tensor for each of ours, as [out, in]
    pack: Callable[[Tensors], Tensors] = dict

    def of(self, path: str) -> str:
        module, _, leaf = path.rpartition(".")
        if self.modules:
            module = self.modules[re.sub(r"\d+", "{}", module)].format(*re.findall(r"\d+", module))
        return pytorch_leaf(f"{module}.{leaf}")


def read(naming: Naming, folder: epath.Path) -> Tensors:
    """One tensor for each of ours, under its name in `naming`, and whatever else there is."""
    tensors = read_tensors(folder)
    if naming.body and not any(name.startswith(f"{naming.body}.") for name in tensors):
        tensors = {f"{naming.body}.{name}": x for name, x in tensors.items()}
    return _merge_tied(naming.unpack(tensors), naming, folder)


def as_params(tensors: Tensors, shapes: Params, naming: Naming, folder: epath.Path) -> Params:
    """In float32. A tensor that is missing, misshapen or unknown is an error."""
    wanted = traverse_util.flatten_dict(shapes, sep=".")
    names = {path: naming.of(path) for path in wanted}
    if missing := sorted(set(names.values()) - set(tensors)):
        raise UserError(
            f"The checkpoint in {folder} lacks {len(missing)} tensors, such as {missing[0]}. "
            "Use the config that belongs to these weights, or fetch them again."
        )
    left = set(tensors) - set(names.values())
    if unknown := [name for name in left if not re.fullmatch(naming.unused, name)]:
        raise UserError(
            f"The checkpoint in {folder} has {len(unknown)} tensors that its config.json has no "
            f"place for, such as {min(unknown)}. Use the config that belongs to these weights."
        )
    params = {}
    for path, name in names.items():
        if tensors[name].shape != wanted[path].shape:
            raise UserError(
                f"{name} in {folder} has the shape {tensors[name].shape}, but config.json implies "
                f"{wanted[path].shape}. Use the config that belongs to these weights."
            )
        params[path] = np.ascontiguousarray(tensors.pop(name), np.float32)
        if not np.isfinite(params[path]).all():
            raise UserError(f"{name} in {folder} holds NaN or infinity. Copy or fetch it again.")
    return dict(traverse_util.unflatten_dict(params, sep="."))


def save(params: Params, naming: Naming, file: epath.Path, metadata: dict[str, str]) -> None:
    """Writes a safetensors file that transformers reads."""
    flat = traverse_util.flatten_dict(params, sep=".")
    packed = naming.pack({naming.of(path): x for path, x in flat.items()})
    tensors = {name: np.ascontiguousarray(x) for name, x in packed.items()}
    metadata = {"format": "pt", CHECKSUM: checksum(tensors), **metadata}
    file.write_bytes(safetensors.numpy.save(tensors, metadata))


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


def _merge_tied(tensors: Tensors, naming: Naming, folder: epath.Path) -> Tensors:
    for alias, name in naming.tied.items():
        if alias in tensors:
            tensor = tensors.pop(alias)
            if not np.array_equal(tensors.setdefault(name, tensor), tensor):
                raise UserError(
                    f"{alias} in {folder} differs from {name}. Use a model with a tied head."
                )
    return tensors
