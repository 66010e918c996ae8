"""Saves and loads the parts of the parameters that transformers does not know, such as a hint's.

Each part has a file beside the encoder's. Several files cannot be replaced atomically. So these
are named after their training step and written first, and the encoder's file, which records the
step, says which ones belong to it.
"""

import contextlib
from collections.abc import Callable, Iterator

from etils import epath

from bison_jax import formats
from bison_jax.errors import UserError
from bison_jax.models import tensor_files, weights
from bison_jax.models.layers import Params
from bison_jax.models.tensor_files import Tensors
from bison_jax.runtime import storage

PATTERN = "*-step-*.safetensors"


@contextlib.contextmanager
def saving(folder: epath.Path, parts: Params, step: int) -> Iterator[None]:
    """Writes the parts, lets the caller save the encoder, and then deletes all older parts."""
    for part, params in parts.items():
        with storage.replacing(_part_file(folder, part, step)) as partial:
            weights.save({part: params}, weights.Naming(), partial, metadata={})
    yield
    current_names = {_part_file(folder, part, step).name for part in parts}
    for file in folder.glob(PATTERN):
        if file.name not in current_names:
            file.unlink()


def load(
    folder: epath.Path, shapes: Params, load_encoder: Callable[[epath.Path], Params]
) -> Params:
    """Returns the encoder's parameters, and those of the parts in `shapes`.

    They are all of the same step, even if a run replaces the files meanwhile.
    """
    while True:
        with tensor_files.reporting_read_errors(folder):
            step = tensor_files.saved_step(folder)
            tensors: Tensors = {}
            for part in shapes:
                tensors |= tensor_files.read_if_exists(_part_file(folder, part, step))
            encoder_params = load_encoder(folder)
            if tensor_files.saved_step(folder) == step:
                break

    tensors = formats.upgrade_weights(tensors)
    loaded_parts = {name.partition(".")[0] for name in tensors}
    missing_parts = sorted(shapes.keys() - loaded_parts)
    if missing_parts:
        files = " and ".join(str(_part_file(folder, part, step)) for part in missing_parts)
        raise UserError(f"The model needs {files}. Copy the folder again.")
    return encoder_params | weights.as_params(tensors, shapes, weights.Naming(), folder)


def _part_file(folder: epath.Path, part: str, step: int | None) -> epath.Path:
    return folder / f"{part}-step-{step}.safetensors"
