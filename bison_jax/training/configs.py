"""A config is found by its name, its file or its workdir."""

import runpy
import traceback
from pathlib import Path

from bison_jax.config import Config
from bison_jax.errors import UserError, first_line, suggest
from bison_jax.runtime import storage

USUAL_MINUTES = 5.0  # of the short form of `train`, and of `fit`


def read(name: str) -> Config:
    shipped = _shipped_configs()
    path = shipped.get(name, Path(name))
    if path.expanduser().is_dir() or storage.is_remote(name):
        return of_run(name)
    if not path.is_file():
        raise UserError(f"{name} is no file and no shipped config. {suggest(path.stem, shipped)}")
    return _run_config_file(path)


def of_run(workdir: str) -> Config:
    """Returns the config that was given to the run in a workdir. Only the first host reads it."""
    # These need JAX, which reading a config file should not wait for.
    from bison_jax.runtime import devices, hosts
    from bison_jax.training.workdir import identity, place_of

    devices.start()
    return hosts.on_first(identity.config_of)(place_of(workdir).path)


def _run_config_file(path: Path) -> Config:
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


def _shipped_configs() -> dict[str, Path]:
    # A wheel carries configs/ inside the package; a checkout has it beside the package.
    package = Path(__file__).parent.parent
    folder = package / "_configs"
    if not folder.is_dir():
        folder = package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}
