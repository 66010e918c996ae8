"""The store does all that a run reads from its workdir and writes to it.

Every host makes the same calls. The first does the work, and all get its answer or its error.
Checkpoints and models are written while the run goes on, and what reads them waits for that.
"""

import contextlib
import copy
import json
import logging
from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import optax
from etils import epath

from bison_jax.errors import UserError
from bison_jax.formats import CARD_FILE, FOLDS_FILE, predictions_file
from bison_jax.inference import saved_model
from bison_jax.inference.chances import Confidence
from bison_jax.inference.model import Model
from bison_jax.method.network import Network
from bison_jax.models.layers import Params
from bison_jax.models.tensor_files import saved_step
from bison_jax.runtime import storage
from bison_jax.runtime.hosts import on_first
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.splits import Splits
from bison_jax.training.choosing.recipe import Recipe
from bison_jax.training.running.history import History, Logs, Record
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.step import TrainState
from bison_jax.training.workdir import checkpoints, kept_rows, spreadsheet
from bison_jax.training.workdir.identity import Identity, saved_recipe
from bison_jax.training.workdir.place import Place

_log = logging.getLogger(__name__)
_DAMAGED_MODEL = ".damaged-model"  # where it is put aside


class Store(contextlib.ExitStack):
    def __init__(self, place: Place, identity: Identity) -> None:
        super().__init__()
        self._place = self.enter_context(place)
        self._identity = identity
        self.path = place.path
        self.history = History()
        self._logs: Logs | None = None
        self._writer = self.enter_context(ThreadPoolExecutor(1, "saves"))
        self._last_write: Future[None] | None = None

    @property
    def folder(self) -> epath.Path:
        """Returns the folder that files are written to, which is local even if `path` is not."""
        return self._place.folder

    def wait(self) -> None:
        """Waits until this host's writes are whole, and raises the error of one that failed."""
        if self._last_write:
            self._last_write.result()

    def _folder_after_writes(self) -> epath.Path:
        self.wait()
        return self.folder

    def _in_the_background(self, write: Callable[[], None]) -> None:
        """Queues a write. It is made only if those before it went well."""
        before = self._last_write

        def in_turn() -> None:
            if before:
                before.result()
            write()

        self._last_write = self._writer.submit(in_turn)

    @on_first
    def claim(self) -> dict[str, Scores] | None:
        """Takes the workdir for this run. Returns the results, if the run is finished."""
        self._identity.check(self.path)
        self._place.hold(self._identity.config.train)
        self._identity.check(self.path)  # Another process may have come and gone.
        is_finished = (self.path / "results.json").exists()
        if is_finished and saved_model.is_whole(self.path / "model"):
            return storage.read_json(self.path / "results.json")
        self._place.copy_in()
        self._put_damaged_model_aside(is_finished)
        return None

    def _put_damaged_model_aside(self, is_finished: bool) -> None:
        model = self.folder / "model"
        if not model.exists() or saved_model.is_whole(model):
            return
        damage = f"The model in {self.path} is damaged"
        if is_finished and checkpoints.latest_step(self.folder / "state") is None:
            raise UserError(f"{damage}, and no checkpoint is left. Restore it, or train anew.")
        _log.warning("%s, and will be written again.", damage)
        storage.remove(self.folder / _DAMAGED_MODEL)
        model.replace(self.folder / _DAMAGED_MODEL)

    @on_first
    def latest_step(self) -> int | None:
        return checkpoints.latest_step(self._folder_after_writes() / "state")

    @on_first
    def trained_params(self, step: int) -> Params | None:
        """Returns the weights of that step's checkpoint, if it is there."""
        folder = self._folder_after_writes() / "state"
        if not (folder / str(step)).exists():
            return None
        return checkpoints.trained_params(folder, step)

    @on_first
    def checkpoint(
        self, step: int, optimizer: optax.GradientTransformation
    ) -> tuple[TrainState, History]:
        return checkpoints.restore(self._folder_after_writes() / "state", step, optimizer)

    @on_first
    def saved_recipe(self) -> Recipe | None:
        return saved_recipe(self.folder, self._identity.config)

    @on_first
    def begin(
        self, run: Prepared, data: Splits, weights: str | None, keep: Collection[int]
    ) -> None:
        """Records the run. Until the config is known to work, the user can still mend it."""
        self._identity.write(self.folder, run, weights)
        if run.model.codec.task.is_of_pairs and not kept_rows.is_whole(self.path):
            kept_rows.write(self.folder, data)
        checkpoints.prune(self.folder / "state", keep)
        self._logs = self.enter_context(contextlib.closing(Logs(self.folder, self.history)))
        self._place.copy_out()  # A place that cannot be written shows now, and not hours later.

    def log(self, *records: Record) -> None:
        """Adds records to every host's history, and to the first one's logs. No host waits."""
        for record in records:
            stamped = self.history.add(record)
            if self._logs:
                self._logs.add(stamped)

    @on_first
    def save(
        self,
        step: int,
        state: TrainState,
        keep: Collection[int],
        *,
        total_steps: int,
        is_urgent: bool,
    ) -> None:
        """Saves a checkpoint. Of the earlier ones, only those in `keep` stay."""
        history = copy.deepcopy(self.history)
        self.wait()  # Else slow writes would pile the states up in memory.

        def write() -> None:
            checkpoints.save(self.folder / "state", step, state, history, keep)
            if is_urgent or self._place.is_due(step, total_steps):
                self._place.copy_out(step)

        self._in_the_background(write)

    @on_first
    def keep_model(self, model: Model, step: int, card: str, dev_predictions: str | None) -> None:
        """Makes this the workdir's model."""

        def write() -> None:
            if dev_predictions is not None:
                storage.write_text(self.folder / predictions_file("dev"), dev_predictions)
            saved_model.save_model(self.folder / "model", model, step)
            storage.write_text(self.folder / "model" / CARD_FILE, card)

        self._in_the_background(write)

    @on_first
    def model_step(self) -> int | None:
        return saved_step(self._folder_after_writes() / "model")

    @on_first
    def has_model_of(self, step: int) -> bool:
        has_predictions = (self._folder_after_writes() / predictions_file("dev")).exists()
        return has_predictions and self.model_step() == step

    @on_first
    def saved_params(self, network: Network) -> Params:
        return network.load_params(self._folder_after_writes() / "model")

    @on_first
    def confidence(self) -> Confidence:
        return saved_model.confidence_in(self._folder_after_writes() / "model")

    @on_first
    def fold_records(self) -> list[dict[str, Any]]:
        """Returns what each finished fold has written. If the file is damaged, they run again."""
        path = self.folder / FOLDS_FILE
        with contextlib.suppress(UserError):
            return storage.read_json(path).get("folds", []) if path.exists() else []
        return []

    @on_first
    def save_fold_records(self, records: list[dict[str, Any]]) -> None:
        storage.write_text(self._folder_after_writes() / FOLDS_FILE, json.dumps({"folds": records}))
        self._place.copy_out()

    @on_first
    def write_predictions(self, split: str, lines: str) -> None:
        storage.write_text(self._folder_after_writes() / predictions_file(split), lines)

    @on_first
    def predictions(self, split: str) -> list[dict[str, Any]]:
        return storage.read_json_lines(self._folder_after_writes() / predictions_file(split))

    @on_first
    def finish(
        self, model: Model, results: dict[str, Scores], card: str, keep: Collection[int]
    ) -> None:
        """Writes the last files. results.json comes last, since it marks the run as finished."""
        self.wait()
        # Its confidence is whole only now, and decode.batch_size may have changed.
        saved_model.save_settings(self.folder / "model", model)
        storage.write_text(self.folder / "model" / CARD_FILE, card)
        scored = [split for split in ("dev", "test") if split in results]
        if scored:
            spreadsheet.write(self.folder, scored)
        if self._logs:
            self._logs.close()
        checkpoints.prune(self.folder / "state", keep)
        storage.write_json(self.folder / "results.json", results)
        self._place.copy_out()
