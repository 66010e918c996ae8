"""Stores workdirs on object storage and on Google Drive.

Neither can be trusted to append, rename or lock. So a run works in a local folder, and whole files
are copied out in an order that leaves a usable workdir wherever the copying stops. In this file, a
name is a path within the workdir, such as "model/bison.json".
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
from bison_jax.formats import FOLDS_FILE, SETTINGS_FILE, predictions_file
from bison_jax.models import added_weights
from bison_jax.models.tensor_files import SAFETENSORS
from bison_jax.runtime import storage
from bison_jax.training.running.history import EVENT_FILES
from bison_jax.training.workdir import lease
from bison_jax.training.workdir.place import LOCK, Place

_log = logging.getLogger(__name__)

_CONFIG = "config.json"
_WEIGHTS = f"model/{SAFETENSORS}"
_SETTINGS = f"model/{SETTINGS_FILE}"
_DEV_PREDICTIONS = predictions_file("dev")
# Files are copied out by rank, and those that are not listed have the rank 0. The config claims
# the place, and each of the last three vouches for the files before it.
_COPY_RANKS = {_CONFIG: -1, _WEIGHTS: 1, _SETTINGS: 2, "results.json": 3}
_EMPTY_FILE_CHECKSUM = hashlib.sha256().hexdigest()

# On Drive, this folder holds a second copy of a new model while the old one is being overwritten.
_SPARE_MODEL = ".spare-model"
_SPARE_IS_WHOLE = "whole"  # an empty file in that folder, which is written last
# Matches what stands before one of Drive's top folders, or else where Colab mounts it.
_DRIVE_MOUNT = re.compile(r"/.*?(?=/(MyDrive|Shareddrives)(/|$))|/content/g?drive(?=/|$)")


class Mirror(Place):
    """Works in a temporary `folder`, and copies whole files between there and `path`.

    A checkpoint at `path` counts once it has `state/STEP.json`, which is written after its files
    and lists their checksums.
    """

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._copied_stamps: dict[str, tuple[int, int]] = {}  # of each file, when last copied
        self._newest_step = 0  # of the checkpoints at `path`

    def hold(self, config: TrainConfig) -> None:
        self._open_folder()

    def copy_in(self) -> None:
        """Takes the lease, and fetches the model and the newest checkpoint that is whole."""
        try:
            self._confirm_lease = self.enter_context(lease.held(self.path / LOCK))
        except UserError:
            raise
        except Exception as error:  # Each file system raises its own kind.
            raise RunError(f"Cannot copy to {self.path}: {first_line(error)}.") from error

        for step in reversed(self.checkpoint_steps()):
            if self._copy_checkpoint_in(step):
                self._newest_step = step
                break
            _log.warning("Passing over the damaged checkpoint of step %d in %s.", step, self.path)
            storage.remove(self.folder / "state" / str(step))

        names = [_CONFIG, _DEV_PREDICTIONS, FOLDS_FILE]
        if (self.path / _SETTINGS).exists():
            names += [f"model/{file.name}" for file in storage.list_folder(self.path / "model")]
        for name in names:
            if (self.path / name).exists():
                storage.copy(self.path / name, self.folder / name)
                self._copied_stamps[name] = self._stamp(name)

    def copy_out(self, step: int | None = None) -> None:
        names = [name for name in self._local_files("") if not name.startswith(("state/", "."))]
        names.sort(key=lambda name: _COPY_RANKS.get(name, 0))
        self._confirm_lease()
        try:
            self._copy_changed_files_out(names)
            self._remove_stale_files(names)
            if step is not None:
                self._copy_checkpoint_out(step)
        except Exception as error:  # Each file system raises its own kind.
            raise RunError(
                f"Cannot copy to {self.path}: {first_line(error)}. Earlier checkpoints there "
                "are whole. Mend the cause, and run the same command again."
            ) from error

    def checkpoint_steps(self) -> list[int]:
        stems = [path.stem for path in (self.path / "state").glob("*.json")]
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def open_checkpoint(self, step: int) -> None:
        self._open_folder()
        if not self._copy_checkpoint_in(step):
            raise UserError(
                f"The checkpoint of step {step} in {self.path} is damaged. Take another."
            )

    def _open_folder(self) -> None:
        """Starts afresh in an empty local folder, which is deleted when the place is closed."""
        self.folder = epath.Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bison-")))
        self._copied_stamps = {}
        self._newest_step = 0

    def _copy_changed_files_out(self, names: list[str]) -> None:
        changed = [name for name in names if self._copied_stamps.get(name) != self._stamp(name)]
        self._before_replacing(changed)
        for name in names:
            # The stamp is taken before the copy, since a log may grow during it.
            stamp = self._stamp(name)
            if self._copied_stamps.get(name) != stamp:
                storage.copy(self.folder / name, self.path / name)
                self._copied_stamps[name] = stamp

    def _before_replacing(self, names: list[str]) -> None:
        """Prepares for overwriting these files, which needs nothing if each is replaced at once."""

    def _remove_stale_files(self, local_names: list[str]) -> None:
        """Removes from `path` the files whose successors have other names, and any spare model."""
        for file in self.path.glob(EVENT_FILES):
            if file.name not in local_names:
                file.unlink()
        for file in self.path.glob(f"model/{added_weights.PATTERN}"):
            if f"model/{file.name}" not in local_names:
                file.unlink()
        # The marker goes first, so that a half-removed spare does not pass as whole.
        storage.remove(self.path / _SPARE_MODEL / _SPARE_IS_WHOLE)
        storage.remove(self.path / _SPARE_MODEL)

    def _copy_checkpoint_out(self, step: int) -> None:
        names = self._local_files(f"state/{step}")
        self._remove_checkpoint(step)
        for name in names:
            storage.copy(self.folder / name, self.path / name)
        checksums = {name: self._checksum(name) for name in names}
        self._checksums_file(step).write_text(json.dumps(checksums))

        # The checkpoint before it stays too, so that there is one to fall back on.
        steps_to_keep = (self._newest_step, step)
        self._newest_step = step
        stems = {path.stem for path in (self.path / "state").iterdir()}
        for stem in stems:
            if stem.isdecimal() and int(stem) not in steps_to_keep:
                self._remove_checkpoint(int(stem))

    def _remove_checkpoint(self, step: int) -> None:
        storage.remove(self._checksums_file(step))
        storage.remove(self.path / f"state/{step}")

    def _copy_checkpoint_in(self, step: int) -> bool:
        """Fetches a checkpoint, and tells whether it is whole.

        A fault of the connection is raised, since it is no reason to give a checkpoint up.
        """
        try:
            checksums = json.loads(self._checksums_file(step).read_bytes())
        except ValueError:
            return False
        for name, checksum in checksums.items():
            is_inside = name.startswith(f"state/{step}/") and ".." not in name.split("/")
            if not is_inside:
                return False
            if checksum == _EMPTY_FILE_CHECKSUM:  # An older release may have lost empty files.
                storage.make_folder((self.folder / name).parent)
                (self.folder / name).touch()
            elif (self.path / name).exists():
                storage.copy(self.path / name, self.folder / name)
            else:
                return False
            if self._checksum(name) != checksum:
                return False
        return True

    def _checksums_file(self, step: int) -> epath.Path:
        return self.path / f"state/{step}.json"

    def _local_files(self, subfolder: str) -> list[str]:
        """Returns the names of all files under a part of the local folder."""
        files = [path for path in Path(self.folder, subfolder).rglob("*") if path.is_file()]
        return sorted(file.relative_to(self.folder).as_posix() for file in files)

    def _stamp(self, name: str) -> tuple[int, int]:
        """Returns a local file's size and time of change, which show whether it has changed."""
        status = os.stat(self.folder / name)
        return status.st_size, status.st_mtime_ns

    def _checksum(self, name: str) -> str:
        with open(self.folder / name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()


class Bucket(Mirror):
    """Stores a workdir on Google Cloud Storage."""

    @staticmethod
    def accepts(name: str) -> bool:
        return storage.is_remote(name)

    def __init__(self, name: str) -> None:
        super().__init__(os.fspath(storage.reachable_path(name)))


class Drive(Mirror):
    """Stores a workdir on a mounted Google Drive, within a budget for all that is written."""

    @staticmethod
    def accepts(name: str) -> bool:
        """Refuses a Drive that is not mounted: the files would go to a disk that is soon wiped."""
        match = _DRIVE_MOUNT.match(name)
        if not match:
            return False
        mount = match[0]
        if not os.path.ismount(mount):
            raise UserError(
                f"{name} is on Google Drive, which is not mounted at {mount}. "
                f"In Colab, first run google.colab.drive.mount({mount!r})."
            )
        return True

    def hold(self, config: TrainConfig) -> None:
        super().hold(config)
        self._budget_bytes = 1e9 * config.drive_gigabytes  # Deleted files still take room there.

    def copy_in(self) -> None:
        super().copy_in()
        spare = Path(self.path / _SPARE_MODEL)
        if (spare / _SPARE_IS_WHOLE).exists():
            # The run was killed while it overwrote the old model, so the spare takes its place.
            ignore_marker = shutil.ignore_patterns(_SPARE_IS_WHOLE)
            for workdir in (self.path, self.folder):
                storage.remove(workdir / "model")
                shutil.copytree(spare, workdir, dirs_exist_ok=True, ignore=ignore_marker)
        storage.remove(self.path / _SPARE_MODEL)

    def is_due(self, step: int, total_steps: int) -> bool:
        """Spreads the copies that the budget pays for evenly over the run."""
        names = self._local_files(f"state/{step}")
        checkpoint_bytes = sum(os.path.getsize(self.folder / name) for name in names)
        # A model is a third of a checkpoint's size, and is written twice with it.
        bytes_per_copy = checkpoint_bytes * 5 / 3
        interval_count = max(2, int(self._budget_bytes / bytes_per_copy))

        # The run is cut into this many intervals, and a copy is due on entering a new one.
        interval = step * interval_count // total_steps
        last_copied_interval = self._newest_step * interval_count // total_steps
        return step < total_steps and interval > last_copied_interval

    def _before_replacing(self, names: list[str]) -> None:
        """Writes a new model beside the old one first, since Drive overwrites a file in place."""
        if _WEIGHTS not in names or not (self.path / "model").exists():
            return
        for name in [*self._local_files("model"), _DEV_PREDICTIONS]:
            if (self.folder / name).exists():
                storage.copy(self.folder / name, self.path / _SPARE_MODEL / name)
        (self.path / _SPARE_MODEL / _SPARE_IS_WHOLE).touch()
