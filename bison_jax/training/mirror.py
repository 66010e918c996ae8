"""Workdirs on object storage and on Google Drive.

Neither can be trusted to append, rename or lock. So a run works in a local folder, and whole files
are copied out in an order that leaves a usable workdir wherever the copying stops.
"""

import hashlib
import json
import logging
import os
from pathlib import Path

from etils import epath

from bison_jax import saved_model, storage
from bison_jax.errors import RunError, UserError, first_line

_log = logging.getLogger(__name__)
_DRIVE_ROOTS = ("MyDrive", "Shareddrives")  # as Colab mounts them
_KEPT = 2  # checkpoints, so that there is one to fall back on


def is_on_drive(workdir: epath.Path) -> bool:
    """Refuses a Drive that is not mounted: the files would go to a disk that is soon wiped."""
    path = os.fspath(workdir)
    mounts = [
        folder.parent for folder in (workdir, *workdir.parents) if folder.name in _DRIVE_ROOTS
    ]
    mounts += [
        epath.Path(root)
        for root in ("/content/drive", "/content/gdrive")
        if f"{path}/".startswith(f"{root}/")
    ]
    if storage.is_remote(workdir) or not mounts:
        return False
    if not any(map(os.path.ismount, mounts)):
        raise UserError(
            f"{workdir} is on Google Drive, which is not mounted at {mounts[0]}. "
            f"In Colab, first run google.colab.drive.mount({os.fspath(mounts[0])!r})."
        )
    return True


class Mirror:
    def __init__(self, local: epath.Path, remote: epath.Path, budget: float | None) -> None:
        self._local, self._remote = local, remote
        self._budget = budget  # bytes for the whole run, where deleted files still take room
        self._copied: dict[str, tuple[int, int]] = {}  # a file's size and time, when it last was
        self._step = 0  # of the newest checkpoint there

    def pull(self) -> None:
        """The model, and the newest checkpoint that is whole."""
        for step in reversed(self._remote_steps()):
            if self._pull_checkpoint(step):
                self._step = step
                break
            _log.warning(
                "The checkpoint of step %d in %s is damaged, and is passed over.",
                step,
                self._remote,
            )
            storage.remove(self._local / "state" / str(step))
        model = self._remote / "model"
        has_model = (model / saved_model.SETTINGS_FILE).exists()
        names = [f"model/{file.name}" for file in model.iterdir()] if has_model else []
        for name in ("config.json", "dev_predictions.jsonl", *names):
            if (self._remote / name).exists():
                storage.copy(self._remote / name, self._local / name)
                self._copied[name] = self._stamp(name)
        if has_model and not saved_model.is_whole(self._local / "model"):
            _log.warning("The model in %s is damaged, and will be written again.", self._remote)
            storage.remove(self._local / "model")

    def push(self, step: int | None = None) -> None:
        """All that has changed, and the checkpoint of `step`."""
        last = (f"model/{saved_model.SETTINGS_FILE}", "results.json")  # Each vouches for others.
        names = [name for name in self._files("") if not name.startswith(("state/", "."))]
        names.sort(
            key=lambda name: (name != "config.json", last.index(name) + 1 if name in last else 0)
        )
        try:
            for name in names:
                if self._copied.get(name) != self._stamp(name):
                    storage.copy(self._local / name, self._remote / name)
                    self._copied[name] = self._stamp(name)
            for events in self._remote.glob("events.out.tfevents.*"):
                if events.name not in names:
                    events.unlink()
            if step is not None:
                self._push_checkpoint(step)
        except Exception as error:  # Each file system raises its own.
            raise RunError(
                f"Cannot copy to {self._remote}: {first_line(error)}. Earlier checkpoints there "
                "are whole. Mend the cause, and run the same command again."
            ) from error

    def is_due(self, step: int, total_steps: int) -> bool:
        """Under a budget, the copies that it pays for are spread evenly over the run."""
        if self._budget is None:
            return True
        size = sum(self._stamp(name)[0] for name in self._files(f"state/{step}"))
        parts = max(2, int(self._budget / (size * 4 / 3)))  # The model is a third of its size.
        return (
            step < total_steps and step * parts // total_steps > self._step * parts // total_steps
        )

    def _push_checkpoint(self, step: int) -> None:
        names = self._files(f"state/{step}")
        self._remove_checkpoint(step)
        for name in names:
            storage.copy(self._local / name, self._remote / name)
        sums = {name: self._checksum(name) for name in names}
        (self._remote / f"state/{step}.json").write_text(json.dumps(sums))
        kept, self._step = (self._step, step)[-_KEPT:], step
        for name in {
            path.name.removesuffix(".json") for path in (self._remote / "state").iterdir()
        }:
            if name.isdecimal() and int(name) not in kept:
                self._remove_checkpoint(int(name))

    def _remove_checkpoint(self, step: int) -> None:
        for name in (f"state/{step}.json", f"state/{step}"):
            storage.remove(self._remote / name)

    def _pull_checkpoint(self, step: int) -> bool:
        """A fault of the connection is raised: it is no reason to give a checkpoint up."""
        try:
            sums = json.loads((self._remote / f"state/{step}.json").read_bytes())
        except ValueError:
            return False
        for name, checksum in sums.items():
            is_inside = name.startswith(f"state/{step}/") and ".." not in name.split("/")
            if not (is_inside and (self._remote / name).exists()):
                return False
            storage.copy(self._remote / name, self._local / name)
            if self._checksum(name) != checksum:
                return False
        return True

    def _remote_steps(self) -> list[int]:
        stems = (path.stem for path in (self._remote / "state").glob("*.json"))
        return sorted(int(stem) for stem in stems if stem.isdecimal())

    def _files(self, folder: str) -> list[str]:
        files = (path for path in Path(self._local, folder).rglob("*") if path.is_file())
        return sorted(path.relative_to(self._local).as_posix() for path in files)

    def _stamp(self, name: str) -> tuple[int, int]:
        status = os.stat(self._local / name)
        return status.st_size, status.st_mtime_ns

    def _checksum(self, name: str) -> str:
        with open(self._local / name, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
