"""The public functions. Each imports JAX only when it is called and needs it."""

import os
from typing import TYPE_CHECKING, Any

from bison_jax.config import Config
from bison_jax.training import configs

if TYPE_CHECKING:
    from bison_jax.inference.model import Model


def get_config(name: str | os.PathLike[str]) -> Config:
    """A shipped config by name (`dd`, `sharc`, `pairs`, ...), a Python file's or a workdir's."""
    return configs.read(os.fspath(name))


def train_and_evaluate(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains into `workdir`, or resumes there, and returns {"dev": scores, "test": scores}.

    A split that was not scored is left out.
    """
    from bison_jax.training.run import train

    return train(config, workdir)


def load(model: str | os.PathLike[str]) -> "Model":
    """Opens a trained model: its folder, the workdir that holds it, or a hub name."""
    from bison_jax.inference.saved_model import find_model

    return find_model(model).load()
