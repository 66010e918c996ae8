"""A whole experiment: read the data, train or resume, keep the best model, score it."""

import contextlib
import functools
import logging
import os
from typing import Any

from etils import epath

from bison_jax import parallel, saved_model, storage
from bison_jax.blueprint import Blueprint
from bison_jax.config import Config
from bison_jax.data import json_files, predictions, splits
from bison_jax.data.examples import Group, references
from bison_jax.errors import RunError, UserError
from bison_jax.generator import Model
from bison_jax.scoring.context import context
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training import inputs, sheet
from bison_jax.training import workdir as workdirs
from bison_jax.training.checkpoints import Checkpoints
from bison_jax.training.history import History, Logs, Record
from bison_jax.training.loop import Loop
from bison_jax.training.signals import StopSignals
from bison_jax.training.step import State
from bison_jax.training.trainer import Trainer, initial_params

_log = logging.getLogger(__name__)
_FEW_BLEU_PAIRS = 20


def run_experiment(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    folder = workdirs.resolve(workdir)
    signals = StopSignals()
    with signals.installed():
        data = splits.load(config.data, TASKS[config.data.task].splits)
        fingerprint = splits.fingerprint(data)
        with workdirs.claimed(folder, config, fingerprint):
            if (folder / "results.json").exists() and (folder / "model").exists():
                _log.info("The run in %s is finished.", folder)
                return storage.read_json(folder / "results.json")
            parallel.enable_compilation_cache()
            try:
                experiment = _Experiment(config, folder, data)
                # Only now is the config known to work; till here it can still be mended.
                backbone = experiment.blueprint.backbone.fingerprint()
                workdirs.write_config(folder, config, experiment.config, fingerprint, backbone)
                return experiment.run(signals)
            except OSError as error:
                raise RunError(
                    f"Cannot write in {folder}: {error}. Earlier checkpoints are whole. "
                    "Free some disk space, or mend the cause, and run the same command again."
                ) from error


class _Experiment:
    def __init__(self, config: Config, workdir: epath.Path, data: splits.Splits) -> None:
        self._workdir, self._task = workdir, TASKS[config.data.task]
        self._checkpoints = Checkpoints(workdir / "state")
        latest = self._checkpoints.latest_step()
        prepared = inputs.prepare(config, data, with_weights=latest is None)
        self.config, self.blueprint = prepared.config, prepared.blueprint
        self._train_rows, limit = data["train"], config.data.eval_limit
        self._held_out: dict[str, list[Group]] = {
            split: self._task.group(rows)[:limit]
            for split, rows in data.items()
            if split != "train" and limit != 0
        }
        if config.train.patience and "dev" not in self._held_out:
            raise UserError("train.patience needs a dev set to score. Give data.dev, or unset it.")
        backbone = self.blueprint.backbone
        self._trainer = trainer = Trainer(self.config, backbone, prepared.batches)
        if latest is None:
            self._history = History()
            trainer.start(initial_params(config, backbone.network, prepared.folder))
        else:
            state, self._history = self._checkpoints.restore(latest, trainer.optimizer)
            trainer.resume(state, latest)
            _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)

    def run(self, signals: StopSignals) -> dict[str, Any]:
        trainer = self._trainer
        _log.info(
            "Training %d steps in %s on %d %s device(s), into %s.",
            trainer.total_steps,
            self.blueprint.backbone.network.config.dtype,
            parallel.device_count(),
            parallel.platform(),
            self._workdir,
        )
        if "dev" not in self._held_out:
            _log.info("No dev set is scored, so the last model is the one kept.")
        self._checkpoints.keep_only(self._steps_to_keep())
        with contextlib.closing(Logs(self._workdir, self._history)) as logs:
            score = functools.partial(self._score_dev, logs) if "dev" in self._held_out else None
            if score and self.config.train.init_from and trainer.step == 0:
                self._score_parent(logs, self.config.train.init_from)
            Loop(trainer, self.config.train, self._history, logs, signals, self._save, score).run()
            return self._finish(logs)

    def _steps_to_keep(self) -> set[int]:
        best = self._history.best(self._task.selection)
        return {self._trainer.step, best["step"]} if best else {self._trainer.step}

    def _save(self, state: State) -> None:
        self._checkpoints.save(self._trainer.step, state, self._history)
        self._checkpoints.keep_only(self._steps_to_keep())

    def _score_parent(self, logs: Logs, name: str) -> None:
        """As it generates by itself: with its own lengths, layout and spelling."""
        folder, settings = saved_model.find_model(name)
        parent = Blueprint(self.blueprint.backbone, settings, saved_model.read_spelling(folder))
        scores, _ = self._score("dev", parent)
        logs.add({"step": 0, "split": "parent", **scores})

    def _score_dev(self, logs: Logs) -> bool:
        """Whether training should go on."""
        step = self._trainer.step
        scores, lines = self._score("dev")
        logs.add({"step": step, "split": "dev", **scores})
        best = self._history.best(self._task.selection)
        if best and best["step"] == step:
            self._keep_model(lines)
        patience = self.config.train.patience
        if patience and self._history.scorings_without_gain(self._task.selection) >= patience:
            _log.info("Stopping early: dev has not gained in %d scorings.", patience)
            return False
        return True

    def _keep_model(self, dev_predictions: str | None) -> None:
        if dev_predictions is not None:
            storage.write_text(self._workdir / "dev_predictions.jsonl", dev_predictions)
        params = parallel.first_copy(self._trainer.state.params)
        saved_model.save_model(self._workdir / "model", self.blueprint, params, self._trainer.step)

    def _finish(self, logs: Logs) -> dict[str, Any]:
        trainer, results, last_step = self._trainer, {}, self._trainer.step
        best = self._history.best(self._task.selection)
        if best is None:
            self._keep_model(None)
        else:
            if best["step"] != trainer.step:
                state, _ = self._checkpoints.restore(best["step"], trainer.optimizer)
                trainer.resume(state, best["step"])
            is_kept = saved_model.saved_step(self._workdir / "model") == trainer.step
            if not (is_kept and (self._workdir / "dev_predictions.jsonl").exists()):
                self._keep_model(self._score("dev")[1])  # The user has moved or replaced it.
            results["dev"] = _scores_of(best)
            _log.info("The model kept is that of step %d.", trainer.step)
            for parent in self._history.of("parent"):
                results["parent_dev"], name = _scores_of(parent), self._task.selection
                level = logging.WARNING if best[name] < parent[name] else logging.INFO
                _log.log(
                    level, "Its dev %s is %s, and its parent's %s.", name, best[name], parent[name]
                )
            if best.get("bleu_pairs", _FEW_BLEU_PAIRS) < _FEW_BLEU_PAIRS:
                _log.warning(
                    "Its dev BLEU rests on only %d follow-up questions, so it may be luck.",
                    best["bleu_pairs"],
                )
        # decode.batch_size may have changed since the model was first written.
        saved_model.save_settings(self._workdir / "model", self.blueprint)
        if "test" in self._held_out:
            results["test"], lines = self._score("test")
            storage.write_text(self._workdir / "test_predictions.jsonl", lines)
            logs.add({"step": last_step, "split": "test", **results["test"]})
        for split in self._held_out:
            results[split] |= self._context(split)
        if self._held_out:
            sheet.write(self._workdir, list(self._held_out))
            _log.info("To judge the outputs yourself, open %s.", self._workdir / sheet.FILE)
        storage.write_json(self._workdir / "results.json", results)
        self._checkpoints.keep_only({trainer.step, last_step})
        return results

    def _context(self, split: str) -> Scores:
        records = json_files.read_lines(str(self._workdir / f"{split}_predictions.jsonl"))
        outputs = [record["output"] for _, record in records]
        return context(self._task, outputs, self._held_out[split], lambda: self._train_rows)

    def _score(self, split: str, parent: Blueprint | None = None) -> tuple[Scores, str]:
        """The current weights' scores, and their predictions as JSON Lines."""
        groups = self._held_out[split]
        generations = Model(parent or self.blueprint, self._trainer.state.params).generate(
            [group[0].source for group in groups],
            strategy=self.config.decode.strategy,
            progress=True,
        )
        scores = self._task.score([generation.text for generation in generations], groups)
        shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
        _log.info("Step %d, %s %s: %s", self._trainer.step, self._task.title, split, shown)
        return scores, "".join(
            predictions.to_line(generation, group[0].id, references=references(group))
            for generation, group in zip(generations, groups, strict=True)
        )


def _scores_of(record: Record) -> Scores:
    return {name: value for name, value in record.items() if name not in ("step", "split", "time")}
