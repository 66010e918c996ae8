"""A config file is a Python file that defines `get_config`. Some are shipped with the package."""

import runpy
import traceback
from pathlib import Path

from bison_jax.config import Config
from bison_jax.errors import UserError, first_line


def shipped() -> dict[str, Path]:
    """Returns the shipped files, by their names."""
    # A wheel carries configs/ inside the package; a checkout has it beside the package.
    package = Path(__file__).parent.parent
    folder = package / "_configs"
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def read(path: Path) -> Config:
    """Runs a config file. An error in it is reported with its line."""
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {first_line(error)}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which returns a bison_jax.Config.")
    return config
