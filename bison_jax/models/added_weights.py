"""The parts of the parameters that transformers does not know, in files beside the encoder's.

Several files cannot be replaced in one move. So these are named after their training step and
written first, and the encoder's file, which records the step, says which ones belong to it.
"""

import contextlib
from collections.abc import Callable, Iterator

from etils import epath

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
            step = tensor_files.saved_step(folder)
            found = {x: tensor_files.read_if_there(_file(folder, x, step)) for x in shapes}
            params = load_encoder(folder)
            if step == tensor_files.saved_step(folder):
                break
    for part, tensors in found.items():
        if tensors is None:
            file = _file(folder, part, step)
            raise UserError(f"{file} is missing, and the model needs it. Copy the folder again.")
        params |= weights.as_params(tensors, {part: shapes[part]}, weights.Naming(), folder)
    return params


def _file(folder: epath.Path, part: str, step: int | None) -> epath.Path:
    return folder / f"{part}-step-{step}.safetensors"
