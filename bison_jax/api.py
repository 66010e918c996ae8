"""The public functions. Each imports JAX only when it is called and needs it."""

import os
import runpy
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax import reporting
from bison_jax.config import Config, validate
from bison_jax.errors import UserError, first_line, suggest

if TYPE_CHECKING:
    from bison_jax.generator import Model


def get_config(name: str | os.PathLike[str]) -> Config:
    """A shipped config by name (`dd`, `sharc`, `pairs`, ...), or that of a Python file."""
    shipped = _shipped_configs()
    path = shipped.get(os.fspath(name), Path(name))
    if not path.is_file():
        raise UserError(f"{name} is no file and no shipped config. {suggest(path.stem, shipped)}")
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {first_line(error)}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which returns a bison_jax.Config.")
    return config


def train_and_evaluate(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    """Trains into `workdir`, or resumes there, and returns {"dev": scores, "test": scores}.

    A split that was not scored is left out.
    """
    validate(config)
    from bison_jax.training.experiment import run_experiment

    with reporting.to_standard_error():
        return run_experiment(config, workdir)


def load(model: str | os.PathLike[str]) -> "Model":
    """Opens a trained model: its folder, the workdir that holds it, or a hub name."""
    from bison_jax.saved_model import load_model

    return load_model(os.fspath(model))


def _shipped_configs() -> dict[str, Path]:
    # A wheel carries configs/ inside the package; a checkout has it beside the package.
    package = Path(__file__).parent
    folder = package / "_configs" if (package / "_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}
