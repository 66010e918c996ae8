"""`label` and `serve` both ask a larger model, and tell it what they know of the task."""

import os
from typing import TYPE_CHECKING

from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.errors import UserError
from bison_jax.records.outline import Outline, outline_of_schema
from bison_jax.runtime import storage

if TYPE_CHECKING:
    from bison_jax.inference.model import Model


def read_pairs(path: str, request: ReadRequest) -> list[Example]:
    """Reads the labelled pairs of a file, or those that a workdir has kept."""
    rows = kept_pairs(path) or list(pairs.read(path, request))
    labelled = [row for row in rows if row.target and row.target.strip()]
    if not labelled:
        raise UserError(f"{path} has no labelled pairs. Check the file.")
    return labelled


def workdir_of(model_path: str) -> str:
    return model_path.rstrip("/").removesuffix("/model")


def kept_pairs(model_path: str) -> list[Example]:
    """Returns all rows of the run that a model is of, if its workdir is at hand."""
    folder = storage.reachable_path(os.path.expanduser(workdir_of(model_path)))
    if not folder.is_dir():
        return []
    from bison_jax.training.workdir import kept_rows  # It needs JAX.

    return [row for rows in kept_rows.read(folder).values() for row in rows]


def outline_of_model(model: "Model") -> Outline | None:
    from bison_jax.codec import RecordCodec

    return outline_of_schema(model.codec.schema) if isinstance(model.codec, RecordCodec) else None
