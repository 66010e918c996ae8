"""Workdirs on object storage and on Google Drive.

Neither can be trusted to append, rename or lock. So a run works in a local folder, and whole files
are copied out in an order that leaves a usable workdir wherever the copying stops.
"""

import hashlib
import json
import logging
import os
import re
import shutil
import tempfile
from pathlib import Path

from etils import epath

from bison_jax.config import TrainConfig
from bison_jax.errors import RunError, UserError, first_line
from bison_jax.formats import SETTINGS_FILE, predictions_file
from bison_jax.models import added_weights
from bison_jax.models.tensor_files import SAFETENSORS
from bison_jax.runtime import storage
from bison_jax.training.workdir import lease
from bison_jax.training.workdir.place import LOCK, Place

_log = logging.getLogger(__name__)
_EMPTY = hashlib.sha256().hexdigest()
_SPARE, _WHOLE, _PREDICTIONS = ".spare-model", "whole", predictions_file("dev")
# What stands before one of Drive's top folders, or else where Colab mounts it.
_DRIVE_MOUNT = re.compile(r"/.*?(?=/(MyDrive|Shareddrives)(/|$))|/content/g?drive(?=/|$)")


class Mirror(Place):
    def hold(self, config: TrainConfig) -> None:
        self._open_folder()

    def _open_folder(self) -> None:
        self.folder = epath.Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bison-")))
        self._copied: dict[str, tuple[int, int]] = {}  # a file's size and time, when it last was
        self._step = 0  # of the newest checkpoint there

    def copy_in(self) -> None:
        """The model, and the newest checkpoint that is whole."""
        try:
            self._confirm_lease = self.enter_context(lease.held(self.path / LOCK))
        except UserError:
            raise
        except Exception as error:  # Each file system raises its own.
            raise RunError(f"Cannot copy to {self.path}: {first_line(error)}.") from error
        for step in reversed(self.kept_steps()):
            if self._copy_checkpoint_in(step):
                self._step = step
                break
            _log.warning("Passing over the damaged checkpoint of step %d in %s.", step, self.path)
            storage.remove(self.folder / "state" / str(step))
        model = self.path / "model"
        has_model = (model / SETTINGS_FILE).exists()
        names = [f"model/{file.name}" for file in storage.members(model)] if has_model else []
        for name in ("config.json", _PREDICTIONS, *names):
            if (self.path / name).exists():
                storage.copy(self.path / name, self.folder / name)
                self._copied[name] = self._stamp(name)

    def copy_out(self, step: int | None = None) -> None:
        # The config claims the place, and the others each vouch for the files before them.
        vouching = (f"model/{SAFETENSORS}", f"model/{SETTINGS_FILE}", "results.json")
        order = {"config.json": -1} | {name: 1 + i for i, name in enumerate(vouching)}
        names = [name for name in self._files("") if not name.startswith(("state/", "."))]
        names.sort(key=lambda name: order.get(name, 0))
        self._confirm_lease()
        try:
            self._before_replacing([x for x in names if self._copied.get(x) != self._stamp(x)])
            for name in names:
                if self._copied.get(name) != (stamp := self._stamp(name)):  # A log still grows.
                    storage.copy(self.folder / name, self.path / name)
                    self._copied[name] = stamp
            for events in self.path.glob("events.out.tfevents.*"):
                if events.name not in names:
                    events.unlink()
            for added in self.path.glob(f"model/{added_weights.PATTERN}"):
                if f"model/{added.name}" not in names:
                    added.unlink()
            for name in (f"{_SPARE}/{_WHOLE}", _SPARE):
                storage.remove(self.path / name)
            if step is not None:
                self._copy_checkpoint_out(step)
        except Exception as error:  # Each file system raises its own.
            raise RunError(
                f"Cannot copy to {self.path}: {first_line(error)}. Earlier checkpoints there "
                "are whole. Mend the cause, and run the same command again."
            ) from error

    def _before_replacing(self, names: list[str]) -> None:
        """Nothing is needed where a file is replaced in one move."""

    def open_checkpoint(self, step: int) -> None:
        self._open_folder()
        if not self._copy_checkpoint_in(step):
            raise UserError(
                f"The checkpoint of step {step} in {self.path} is damaged. Take another."
            )

    def _copy_checkpoint_out(self, step: int) -> None:
        names = self._files(f"state/{step}")
        self._remove_checkpoint(step)
        for name in names:
            storage.copy(self.folder / name, self.path / name)
        sums = {name: self._checksum(name) for name in names}
        (self.path / f"state/{step}.json").write_text(json.dumps(sums))
        kept, self._step = (self._step, step), step  # two, so that there is one to fall back on
        for name in {path.stem for path in (self.path / "state").iterdir()}:
            if name.isdecimal() and int(name) not in kept:
                self._remove_checkpoint(int(name))

    def _remove_checkpoint(self, step: int) -> None:
        for name in (f"state/{step}.json", f"state/{step}"):
            storage.remove(self.path / name)

    def _copy_checkpoint_in(self, step: int) -> bool:
        """A fault of the connection is raised: it is no reason to give a checkpoint up."""
        try:
            sums = json.loads((self.path / f"state/{step}.json").read_bytes())
        except ValueError:
            return False
        for name, checksum in sums.items():
            is_inside = name.startswith(f"state/{step}/") and ".." not in name.split("/")
            if is_inside and checksum == _EMPTY:  # An earlier release may have lost these.
                storage.make_folder((self.folder / name).parent)
                (self.folder / name).touch()
            elif is_inside and (self.path / name).exists():
                storage.copy(self.path / name, self.folder / name)
            else:
                return False
            if self._checksum(name) != checksum:
                return False
        return True

    def kept_steps(self) -> list[int]:
        stems = (path.stem for path in (self.path / "state").glob("*.json"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _files(self, folder: str) -> list[str]:
        files = (path for path in Path(self.folder, folder).rglob("*") if path.is_file())
        return sorted(path.relative_to(self.folder).as_posix() for path in files)

    def _stamp(self, name: str) -> tuple[int, int]:
        status = os.stat(self.folder / name)
        return status.st_size, status.st_mtime_ns

    def _checksum(self, name: str) -> str:
        with open(self.folder / name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class Bucket(Mirror):
    @staticmethod
    def accepts(name: str) -> bool:
        return storage.is_remote(name)

    def __init__(self, name: str) -> None:
        super().__init__(os.fspath(storage.reachable(name)))


class Drive(Mirror):
    @staticmethod
    def accepts(name: str) -> bool:
        """Refuses a Drive that is not mounted: the files would go to a disk that is soon wiped."""
        mount = _DRIVE_MOUNT.match(name)
        if mount and not os.path.ismount(mount[0]):
            raise UserError(
                f"{name} is on Google Drive, which is not mounted at {mount[0]}. "
                f"In Colab, first run google.colab.drive.mount({mount[0]!r})."
            )
        return bool(mount)

    def hold(self, config: TrainConfig) -> None:
        super().hold(config)
        self._budget = 1e9 * config.drive_gigabytes  # Deleted files still take room there.

    def _before_replacing(self, names: list[str]) -> None:
        """Drive overwrites a file in place, so a new model is first written beside the old one."""
        if f"model/{SAFETENSORS}" not in names or not (self.path / "model").exists():
            return
        kept = [x for x in (*self._files("model"), _PREDICTIONS) if (self.folder / x).exists()]
        for name in kept:
            storage.copy(self.folder / name, self.path / _SPARE / name)
        (self.path / _SPARE / _WHOLE).touch()

    def copy_in(self) -> None:
        super().copy_in()
        spare = Path(self.path / _SPARE)
        if (spare / _WHOLE).exists():  # A kill came while it was being put in the old one's place.
            for place in (self.path, self.folder):
                storage.remove(place / "model")
                shutil.copytree(spare, place, dirs_exist_ok=True, ignore=lambda *_: [_WHOLE])
        storage.remove(self.path / _SPARE)

    def is_due(self, step: int, total_steps: int) -> bool:
        """The copies that the budget pays for are spread evenly over the run."""
        size = sum(self._stamp(name)[0] for name in self._files(f"state/{step}"))
        parts = max(2, int(self._budget / (size * 5 / 3)))  # A model is a third, and copied twice.
        part, last_part = step * parts // total_steps, self._step * parts // total_steps
        return step < total_steps and part > last_part
