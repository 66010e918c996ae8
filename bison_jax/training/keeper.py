"""Everything that a run reads from its workdir and writes to it. Only the first host has a say."""

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

import optax
from etils import epath

from bison_jax import networks, saved_model, storage
from bison_jax.blueprint import Blueprint
from bison_jax.config import Config
from bison_jax.data import json_files
from bison_jax.models.layers import Params
from bison_jax.training import mirror, sheet
from bison_jax.training import workdir as workdirs
from bison_jax.training.checkpoints import Checkpoints
from bison_jax.training.history import History, Logs, Record
from bison_jax.training.step import State


class Keeper(contextlib.ExitStack):
    """Made on every host, but its methods are called through `hosts.on_first`."""

    def __init__(self, workdir: epath.Path, config: Config, fingerprint: dict[str, str]) -> None:
        super().__init__()
        self.workdir, self._given, self._fingerprint = workdir, config, fingerprint
        self.folder = workdir  # where the files are written: a local one, if it is mirrored
        self._mirror: mirror.Mirror | None = None
        self._logs: Logs | None = None

    def claim(self) -> dict[str, Any] | None:
        """The results, if the run is finished."""
        is_on_drive = mirror.is_on_drive(self.workdir)
        if is_on_drive or storage.is_remote(self.workdir):
            workdirs.check(self.workdir, self._given, self._fingerprint)
            self.folder = epath.Path(
                self.enter_context(tempfile.TemporaryDirectory(prefix="bison-"))
            )
            budget = 1e9 * self._given.train.drive_gigabytes if is_on_drive else None
            self._mirror = mirror.Mirror(self.folder, self.workdir, budget)
        else:
            self.enter_context(workdirs.claimed(self.workdir, self._given, self._fingerprint))
        if (self.workdir / "results.json").exists() and (self.workdir / "model").exists():
            return storage.read_json(self.workdir / "results.json")
        if self._mirror:
            self._mirror.pull()
        return None

    def latest_step(self) -> int | None:
        return self._checkpoints.latest_step()

    def restore(self, step: int, optimizer: optax.GradientTransformation) -> tuple[State, History]:
        return self._checkpoints.restore(step, optimizer)

    def begin(self, config: Config, blueprint: Blueprint, history: History, kept: set[int]) -> None:
        """Called once the config is known to work; till then it can still be mended."""
        backbone = blueprint.backbone.fingerprint()
        workdirs.write_config(self.folder, self._given, config, self._fingerprint, backbone)
        self._checkpoints.keep_only(kept)
        self._logs = self.enter_context(contextlib.closing(Logs(self.folder, history)))
        if self._mirror:
            self._mirror.push()  # A place that cannot be written shows now, and not hours later.

    def log(self, record: Record) -> None:
        """Safe on every host, and no wait for the others."""
        if self._logs:
            self._logs.add(record)

    def save(
        self,
        step: int,
        state: State,
        history: History,
        kept: set[int],
        total_steps: int,
        is_urgent: bool,
    ) -> None:
        self._checkpoints.save(step, state, history)
        self._checkpoints.keep_only(kept)
        if self._mirror and (is_urgent or self._mirror.is_due(step, total_steps)):
            self._mirror.push(step)

    def keep_model(self, blueprint: Blueprint, params: Callable[[], Params], step: int) -> None:
        saved_model.save_model(self.folder / "model", blueprint, params(), step)

    def has_model_of(self, step: int) -> bool:
        has_outputs = (self.folder / "dev_predictions.jsonl").exists()
        return has_outputs and saved_model.saved_step(self.folder / "model") == step

    def best_weights(
        self, step: int, blueprint: Blueprint, optimizer: optax.GradientTransformation
    ) -> tuple[int, Params] | None:
        """Those of `step`. A mirror has them only as its model, which may be a later one."""
        if (self.folder / "state" / str(step)).exists():
            return step, self._checkpoints.restore(step, optimizer)[0].params
        saved = saved_model.saved_step(self.folder / "model")
        if saved is None:
            return None
        return saved, networks.load_params(blueprint.backbone.network, self.folder / "model")

    def write_predictions(self, split: str, lines: str) -> None:
        storage.write_text(self.folder / f"{split}_predictions.jsonl", lines)

    def outputs(self, split: str) -> list[str]:
        records = json_files.read_lines(str(self.folder / f"{split}_predictions.jsonl"))
        return [record["output"] for _, record in records]

    def finish(self, blueprint: Blueprint, results: dict[str, Any], kept: set[int]) -> None:
        # decode.batch_size may have changed since the model was first written.
        saved_model.save_settings(self.folder / "model", blueprint)
        if scored := [split for split in ("dev", "test") if split in results]:
            sheet.write(self.folder, scored)
        storage.write_json(self.folder / "results.json", results)
        self._checkpoints.keep_only(kept)
        if self._mirror:
            self._mirror.push()

    @property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self.folder / "state")
