"""A config is found by its name, its file or its workdir."""

from pathlib import Path

from bison_jax.config import Config
from bison_jax.errors import UserError, suggest
from bison_jax.runtime import storage
from bison_jax.training import config_files

USUAL_MINUTES = 5.0  # of the short form of `train`, and of `fit`


def read(name: str) -> Config:
    shipped = config_files.shipped()
    path = shipped.get(name, Path(name))
    if path.expanduser().is_dir() or storage.is_remote(name):
        return of_run(name)
    if not path.is_file():
        raise UserError(f"{name} is no file and no shipped config. {suggest(path.stem, shipped)}")
    return config_files.read(path)


def of_run(workdir: str) -> Config:
    """Returns the config that was given to the run in a workdir. Only the first host reads it."""
    # These need JAX, which reading a config file should not wait for.
    from bison_jax.runtime import devices, hosts
    from bison_jax.training.workdir import identity, place_of

    devices.start()
    return hosts.on_first(identity.config_of)(place_of(workdir).path)
