"""Defines what a place for a workdir has to supply, and the simplest place: a local folder."""

import abc
import contextlib

import filelock
from etils import epath

from bison_jax.config import TrainConfig
from bison_jax.errors import UserError

LOCK = ".lock"


class Place(contextlib.ExitStack, abc.ABC):
    """Stores a workdir. A run writes in the local `folder`, and its files last at `path`.

    Closing the place releases all that it holds, such as its lock.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        self.path = epath.Path(name)
        self.folder = self.path

    @staticmethod
    @abc.abstractmethod
    def accepts(name: str) -> bool:
        """Tells whether a workdir of this name lies in this kind of place."""

    @abc.abstractmethod
    def hold(self, config: TrainConfig) -> None:
        """Makes `folder` ready, until the place is closed."""

    def copy_in(self) -> None:
        """Brings into `folder` what a resumed run needs."""

    def copy_out(self, step: int | None = None) -> None:
        """Copies to `path` all files that have changed, and the checkpoint of `step`."""

    def checkpoint_steps(self) -> list[int]:
        """Returns the steps of the checkpoints at `path`, ascending."""
        names = [path.name for path in (self.path / "state").glob("*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def open_checkpoint(self, step: int) -> None:
        """Makes a checkpoint readable in `folder`, without disturbing a run that is under way."""

    def is_due(self, step: int, total_steps: int) -> bool:
        """Tells whether the checkpoint of this step is to be copied out."""
        return True


class Folder(Place):
    """Stores a workdir on a local disk, where `folder` is `path` and nothing is copied."""

    @staticmethod
    def accepts(name: str) -> bool:
        return "://" not in name

    def hold(self, config: TrainConfig) -> None:
        """Makes the folder and locks it. The lock is the system's, so it dies with the process."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.enter_context(filelock.FileLock(self.path / LOCK, timeout=0))
        except filelock.Timeout as error:
            raise UserError(
                f"Another process is training in {self.path}. Stop it, or give another --workdir."
            ) from error
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Give another --workdir."
            ) from error
