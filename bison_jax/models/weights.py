"""Converts Hugging Face checkpoints to parameters and back, by a table of names.

A parameter has a *path* in our tree, and its tensor has a *name* in the checkpoint.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import safetensors
import safetensors.numpy
from etils import epath
from flax import traverse_util

from bison_jax.errors import UserError
from bison_jax.models import tensor_files
from bison_jax.models.layers import Params
from bison_jax.models.tensor_files import Tensors

_PROJECTIONS = ("query", "key", "value")


@dataclass(frozen=True)
class Naming:
    """Says what a family's checkpoints call our parameters. By default they use our own names."""

    # This maps our modules to the checkpoint's. {} stands for the layer's index.
    modules: Mapping[str, str] = field(default_factory=dict)
    # This maps a tied tensor's alias to its name. A checkpoint may hold either, or both if equal.
    tied: Mapping[str, str] = field(default_factory=dict)
    body: str = ""  # the prefix that a checkpoint of the bare encoder leaves out
    unused: str = ""  # a pattern for the tensors that we have no use for
    # `unpack` gives one tensor for each parameter, with weights as [out, in]. `pack` undoes that.
    unpack: Callable[[Tensors], Tensors] = dict
    pack: Callable[[Tensors], Tensors] = dict

    def tensor_name(self, path: str) -> str:
        """Returns the checkpoint's name for a parameter.

        For BERT, "layer_3.mlp_norm.scale" is "bert.encoder.layer.3.output.LayerNorm.weight".
        """
        module, _, leaf = path.rpartition(".")
        if self.modules:
            layer_indices = re.findall(r"\d+", module)
            template = re.sub(r"\d+", "{}", module)
            module = self.modules[template].format(*layer_indices)
        return tensor_files.pytorch_name(f"{module}.{leaf}")


def read(naming: Naming, folder: epath.Path) -> Tensors:
    """Returns a tensor for each parameter, under its name in `naming`, and any others there are."""
    tensors = tensor_files.read_tensors(folder)
    body_prefix = f"{naming.body}."
    if naming.body and not any(name.startswith(body_prefix) for name in tensors):
        tensors = {body_prefix + name: tensor for name, tensor in tensors.items()}
    return _merge_tied(naming.unpack(tensors), naming, folder)


def _merge_tied(tensors: Tensors, naming: Naming, folder: epath.Path) -> Tensors:
    """Leaves each tied tensor only under its name, and not under its alias."""
    for alias, name in naming.tied.items():
        if alias not in tensors:
            continue
        aliased_tensor = tensors.pop(alias)
        tensors.setdefault(name, aliased_tensor)
        if not np.array_equal(tensors[name], aliased_tensor):
            raise UserError(
                f"{alias} in {folder} differs from {name}. Use a model with a tied head."
            )
    return tensors


def as_params(tensors: Tensors, shapes: Params, naming: Naming, folder: epath.Path) -> Params:
    """Moves the tensors out of `tensors` into a float32 tree like `shapes`.

    A tensor that is missing, unknown, misshapen or not finite is an error.
    """
    flat_shapes = traverse_util.flatten_dict(shapes, sep=".")
    names = {path: naming.tensor_name(path) for path in flat_shapes}
    _check_names(set(tensors), set(names.values()), naming, folder)

    params = {}
    for path, name in names.items():
        tensor = tensors.pop(name)
        expected_shape = flat_shapes[path].shape
        if tensor.shape != expected_shape:
            raise UserError(
                f"{name} in {folder} has the shape {tensor.shape}, but config.json implies "
                f"{expected_shape}. Use the config that belongs to these weights."
            )
        tensor = np.ascontiguousarray(tensor, np.float32)
        if not np.isfinite(tensor).all():
            raise UserError(f"{name} in {folder} holds NaN or infinity. Copy or fetch it again.")
        params[path] = tensor
    return dict(traverse_util.unflatten_dict(params, sep="."))


def _check_names(present: set[str], expected: set[str], naming: Naming, folder: epath.Path) -> None:
    missing = expected - present
    if missing:
        raise UserError(
            f"The checkpoint in {folder} lacks {len(missing)} tensors, such as {min(missing)}. "
            "Use the config that belongs to these weights, or fetch them again."
        )
    unknown = [name for name in present - expected if not re.fullmatch(naming.unused, name)]
    if unknown:
        raise UserError(
            f"The checkpoint in {folder} has {len(unknown)} tensors that its config.json has no "
            f"place for, such as {min(unknown)}. Use the config that belongs to these weights."
        )


def save(params: Params, naming: Naming, file: epath.Path, metadata: dict[str, str]) -> None:
    """Writes a safetensors file that transformers reads."""
    flat_params = traverse_util.flatten_dict(params, sep=".")
    tensors = {naming.tensor_name(path): array for path, array in flat_params.items()}
    tensors = naming.pack(tensors)
    tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    checksum = tensor_files.checksum(tensors)
    metadata = {"format": "pt", tensor_files.CHECKSUM_KEY: checksum, **metadata}
    file.write_bytes(safetensors.numpy.save(tensors, metadata))


def split_projections(joint_module: str, tensors: Tensors) -> Tensors:
    """Splits a module that holds all three projections of an attention into query, key and value.

    With the module "Wqkv", "attn.Wqkv.weight" becomes "attn.query.weight" and two more.
    """
    tensors = dict(tensors)
    joint_names = [name for name in tensors if f".{joint_module}." in name]
    for joint_name in joint_names:
        parts = np.array_split(tensors.pop(joint_name), len(_PROJECTIONS))
        for projection, part in zip(_PROJECTIONS, parts, strict=True):
            tensors[joint_name.replace(joint_module, projection)] = part
    return tensors


def join_projections(joint_module: str, tensors: Tensors) -> Tensors:
    """Undoes `split_projections`."""
    tensors = dict(tensors)
    query_names = [name for name in tensors if ".query." in name]
    for query_name in query_names:
        part_names = [query_name.replace("query", projection) for projection in _PROJECTIONS]
        parts = [tensors.pop(name) for name in part_names]
        tensors[query_name.replace("query", joint_module)] = np.concatenate(parts)
    return tensors
