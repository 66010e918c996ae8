"""A part of the parameters that transformers does not know, in a file beside the encoder's.

Two files cannot be replaced in one move. So this one is named after its training step and written
first, and the encoder's file, which records the step, says which one belongs to it.
"""

import contextlib
from collections.abc import Callable, Iterator

from etils import epath

from bison_jax.errors import UserError
from bison_jax.models import tensor_files, weights
from bison_jax.models.layers import Params
from bison_jax.runtime import storage

PATTERN = "*-step-*.safetensors"


def file_of(folder: epath.Path, part: str) -> epath.Path:
    return _file(folder, part, tensor_files.saved_step(folder))


@contextlib.contextmanager
def saving(folder: epath.Path, part: str, params: Params, step: int) -> Iterator[None]:
    """Goes around the saving of the encoder."""
    if part in params:
        with storage.replacing(_file(folder, part, step)) as partial:
            weights.save({part: params[part]}, weights.Naming(), partial, {})
    yield
    for file in folder.glob(PATTERN):
        if file.name != _file(folder, part, step).name:
            file.unlink()


def load(
    folder: epath.Path, part: str, shapes: Params, load_encoder: Callable[[epath.Path], Params]
) -> Params:
    """The encoder's parameters and the part's, of the same step even while a run replaces them."""
    while True:
        with tensor_files.reading(folder):
            file = file_of(folder, part)
            tensors = tensor_files.read_if_there(file)
            encoder = load_encoder(folder)
            if file == file_of(folder, part):
                break
    if tensors is None:
        raise UserError(f"{file} is missing, and the model needs it. Copy the whole folder again.")
    return encoder | weights.as_params(tensors, {part: shapes[part]}, weights.Naming(), folder)


def _file(folder: epath.Path, part: str, step: int | None) -> epath.Path:
    return folder / f"{part}-step-{step}.safetensors"
