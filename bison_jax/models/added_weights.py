"""The parts of the parameters that transformers does not know, in files beside the encoder's.

Several files cannot be replaced in one move. So these are named after their training step and
written first, and the encoder's file, which records the step, says which ones belong to it.
"""

import contextlib
from collections.abc import Callable, Iterator

from etils import epath

from bison_jax import formats
from bison_jax.errors import UserError
from bison_jax.models import tensor_files, weights
from bison_jax.models.layers import Params
from bison_jax.runtime import storage

PATTERN = "*-step-*.safetensors"


@contextlib.contextmanager
def saving(folder: epath.Path, parts: Params, step: int) -> Iterator[None]:
    """Goes around the saving of the encoder."""
    for part, params in parts.items():
        with storage.replacing(_file(folder, part, step)) as partial:
            weights.save({part: params}, weights.Naming(), partial, {})
    yield
    for file in folder.glob(PATTERN):
        if file.name not in (_file(folder, part, step).name for part in parts):
            file.unlink()


def load(
    folder: epath.Path, shapes: Params, load_encoder: Callable[[epath.Path], Params]
) -> Params:
    """The encoder's parameters and the parts', of the same step even while a run replaces them."""
    while True:
        with tensor_files.reading(folder):
            step, tensors = tensor_files.saved_step(folder), tensor_files.Tensors()
            for part in shapes:
                tensors |= tensor_files.read_if_there(_file(folder, part, step))
            params = load_encoder(folder)
            if step == tensor_files.saved_step(folder):
                break
    tensors = formats.todays_weights(tensors)
    if lacking := shapes.keys() - {name.partition(".")[0] for name in tensors}:
        files = " and ".join(str(_file(folder, part, step)) for part in sorted(lacking))
        raise UserError(f"The model needs {files}. Copy the folder again.")
    return params | weights.as_params(tensors, shapes, weights.Naming(), folder)


def _file(folder: epath.Path, part: str, step: int | None) -> epath.Path:
    return folder / f"{part}-step-{step}.safetensors"
