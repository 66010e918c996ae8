"""A whole experiment: read the data, train or resume, keep the best model, score it."""

import contextlib
import functools
import logging
import os
from typing import Any

import jax
from etils import epath

from bison_jax import parallel, saved_model, storage
from bison_jax.config import Config
from bison_jax.data import predictions, splits
from bison_jax.data.examples import Group, references
from bison_jax.decoding import strategies
from bison_jax.errors import RunError
from bison_jax.generator import Model, Settings
from bison_jax.models import bert, hub, weights
from bison_jax.scoring.bleu import Scores
from bison_jax.tasks import TASKS
from bison_jax.training import workdir as workdirs
from bison_jax.training.checkpoints import Checkpoints
from bison_jax.training.history import History, Logs
from bison_jax.training.inputs import make_batches
from bison_jax.training.loop import Loop
from bison_jax.training.signals import StopSignals
from bison_jax.training.step import State
from bison_jax.training.trainer import Trainer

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
                workdirs.write_config(
                    folder, config, fingerprint, experiment.blueprint.fingerprint()
                )
                return experiment.run(signals)
            except OSError as error:
                raise RunError(
                    f"Cannot write in {folder}: {error}. Earlier checkpoints are whole. "
                    "Free some disk space, or mend the cause, and run the same command again."
                ) from error


class _Experiment:
    def __init__(self, config: Config, workdir: epath.Path, data: splits.Splits) -> None:
        self._config, self._workdir, self._task = config, workdir, TASKS[config.data.task]
        self._checkpoints = Checkpoints(workdir / "state")
        latest = self._checkpoints.latest_step()
        model = config.model
        backbone = hub.local_folder(model.name, with_weights=model.pretrained and latest is None)
        self.blueprint = saved_model.read_blueprint(backbone, Settings.of(config), model.dropout)
        _, encoder, tokenizer, settings = self.blueprint
        strategy = strategies.resolve(config.decode.strategy)
        strategies.check(strategy, settings.decoding_layout(encoder).block_size, encoder.vocab_size)

        limit = config.data.eval_limit
        self._held_out: dict[str, list[Group]] = {
            split: self._task.group(rows)[:limit]
            for split, rows in data.items()
            if split != "train" and limit != 0
        }
        batches = make_batches(config, tokenizer, data)
        self._trainer = trainer = Trainer(config, encoder, tokenizer.special, batches)
        if latest is not None:
            state, self._history = self._checkpoints.restore(latest, trainer.optimizer)
            trainer.resume(state, latest)
            _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)
        elif model.pretrained:
            self._history = History()
            trainer.start(weights.load_params(encoder, backbone))
        else:
            self._history = History()
            initialise = jax.jit(functools.partial(bert.init_params, encoder))
            trainer.start(jax.device_get(initialise(jax.random.key(config.train.seed))))

    def run(self, signals: StopSignals) -> dict[str, Any]:
        trainer = self._trainer
        _log.info(
            "Training %d steps in %s on %d %s device(s), into %s.",
            trainer.total_steps,
            self.blueprint.encoder.dtype,
            parallel.device_count(),
            parallel.platform(),
            self._workdir,
        )
        if "dev" not in self._held_out:
            _log.info("No dev set is scored, so the last model is the one kept.")
        self._checkpoints.keep_only(self._steps_to_keep())
        with contextlib.closing(Logs(self._workdir, self._history)) as logs:
            score = functools.partial(self._score_dev, logs) if "dev" in self._held_out else None
            Loop(trainer, self._config.train, self._history, logs, signals, self._save, score).run()
            return self._finish(logs)

    def _steps_to_keep(self) -> set[int]:
        best = self._history.best(self._task.selection)
        return {self._trainer.step, best["step"]} if best else {self._trainer.step}

    def _save(self, state: State) -> None:
        self._checkpoints.save(self._trainer.step, state, self._history)
        self._checkpoints.keep_only(self._steps_to_keep())

    def _score_dev(self, logs: Logs) -> None:
        step = self._trainer.step
        scores, lines = self._score("dev")
        logs.add({"step": step, "split": "dev", **scores})
        best = self._history.best(self._task.selection)
        if best and best["step"] == step:
            self._keep_model(lines)

    def _keep_model(self, dev_predictions: str | None) -> None:
        if dev_predictions is not None:
            storage.write_text(self._workdir / "dev_predictions.jsonl", dev_predictions)
        params = parallel.first_copy(self._trainer.state.params)
        saved_model.save_model(self._workdir / "model", self.blueprint, params, self._trainer.step)

    def _finish(self, logs: Logs) -> dict[str, Any]:
        trainer, results = self._trainer, {}
        best = self._history.best(self._task.selection)
        if best is None:
            self._keep_model(None)
        else:
            if best["step"] != trainer.step:
                state, _ = self._checkpoints.restore(best["step"], trainer.optimizer)
                trainer.resume(state, best["step"])
            if saved_model.saved_step(self._workdir / "model") != trainer.step:
                self._keep_model(self._score("dev")[1])  # The user has moved or replaced it.
            results["dev"] = {k: v for k, v in best.items() if k not in ("step", "split", "time")}
            _log.info("The model kept is that of step %d.", trainer.step)
            if best.get("bleu_pairs", _FEW_BLEU_PAIRS) < _FEW_BLEU_PAIRS:
                _log.warning(
                    "Its dev BLEU rests on only %d follow-up questions, so it may be luck.",
                    best["bleu_pairs"],
                )
        # decode.batch_size may have changed since the model was first written.
        saved_model.save_settings(self._workdir / "model", self.blueprint.settings)
        if "test" in self._held_out:
            results["test"], lines = self._score("test")
            storage.write_text(self._workdir / "test_predictions.jsonl", lines)
            logs.add({"step": trainer.total_steps, "split": "test", **results["test"]})
        storage.write_json(self._workdir / "results.json", results)
        self._checkpoints.keep_only({trainer.step, trainer.total_steps})
        return results

    def _score(self, split: str) -> tuple[Scores, str]:
        """The current weights' scores, and their predictions as JSON Lines."""
        groups = self._held_out[split]
        _, encoder, tokenizer, settings = self.blueprint
        generations = Model(encoder, self._trainer.state.params, tokenizer, settings).generate(
            [group[0].source for group in groups], strategy=settings.strategy, progress=True
        )
        scores = self._task.score([generation.text for generation in generations], groups)
        shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
        _log.info("Step %d, %s %s: %s", self._trainer.step, self._task.title, split, shown)
        return scores, "".join(
            predictions.to_line(generation, group[0].id, references=references(group))
            for generation, group in zip(generations, groups, strict=True)
        )
