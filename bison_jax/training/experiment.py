"""A whole experiment: read the data, train or resume, keep the best model, score it."""

import functools
import logging
import os
from typing import Any

from bison_jax import hosts, parallel, reporting, saved_model
from bison_jax.blueprint import Blueprint
from bison_jax.config import Config
from bison_jax.data import predictions, splits
from bison_jax.data.examples import Group, references
from bison_jax.errors import RunError, UserError
from bison_jax.generator import Model
from bison_jax.scoring.context import context
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training import inputs, memory, sheet
from bison_jax.training import workdir as workdirs
from bison_jax.training.history import History, Record
from bison_jax.training.keeper import Keeper
from bison_jax.training.loop import Loop
from bison_jax.training.signals import StopSignals
from bison_jax.training.step import State
from bison_jax.training.trainer import Trainer, initial_params

_log = logging.getLogger(__name__)
_FEW_BLEU_PAIRS = 20


def run_experiment(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    hosts.start()  # before our handlers, since JAX installs one for SIGTERM
    folder = workdirs.resolve(workdir)
    # A host that left by itself would leave the others waiting.
    signals = StopSignals(always_held=hosts.count() > 1)
    with signals.installed(), reporting.silenced(hosts.index() > 0):
        data = splits.load(config.data, TASKS[config.data.task].splits)
        with Keeper(folder, config, splits.fingerprint(data)) as keeper:
            if (results := hosts.on_first(keeper.claim)) is not None:
                _log.info("The run in %s is finished.", folder)
                return results
            parallel.enable_compilation_cache()
            try:
                return _Experiment(config, keeper, data, signals).run()
            except OSError as error:
                raise RunError(
                    f"Cannot write in {keeper.folder}: {error}. Earlier checkpoints are whole. "
                    "Free some disk space, or mend the cause, and run the same command again."
                ) from error


class _Experiment:
    def __init__(
        self, config: Config, keeper: Keeper, data: splits.Splits, signals: StopSignals
    ) -> None:
        self._keeper, self._signals, self._task = keeper, signals, TASKS[config.data.task]
        latest = hosts.on_first(keeper.latest_step)
        prepared = inputs.prepare(config, data, with_weights=latest is None)
        self._config, self._blueprint = prepared.config, prepared.blueprint
        self._train_rows, limit = data["train"], config.data.eval_limit
        self._held_out: dict[str, list[Group]] = {
            split: self._task.group(rows)[:limit]
            for split, rows in data.items()
            if split != "train" and limit != 0
        }
        if config.train.patience and "dev" not in self._held_out:
            raise UserError("train.patience needs a dev set to score. Give data.dev, or unset it.")
        backbone = self._blueprint.backbone
        self._trainer = trainer = Trainer(self._config, backbone, prepared.batches)
        with memory.explained(memory.STATE_ADVICE):
            if latest is None:
                self._history = History()
                trainer.start(initial_params(config, backbone.network, prepared.folder))
            else:
                state, self._history = hosts.on_first(keeper.restore, latest, trainer.optimizer)
                trainer.resume(state, latest)
                _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)

    def run(self) -> dict[str, Any]:
        trainer, keeper, train = self._trainer, self._keeper, self._config.train
        hosts.on_first(keeper.begin, self._config, self._blueprint, self._history, self._kept())
        _log.info(
            "Training %d steps in %s on %d %s device(s), into %s.",
            *(trainer.total_steps, self._blueprint.backbone.network.config.dtype),
            *(parallel.all_device_count(), parallel.platform(), keeper.workdir),
        )
        score = self._score_dev if "dev" in self._held_out else None
        if score is None:
            _log.info("No dev set is scored, so the last model is the one kept.")
        elif train.init_from and trainer.step == 0:
            self._score_parent(train.init_from)
        Loop(trainer, train, self._history, keeper, self._signals, self._save, score).run()
        return self._finish()

    def _kept(self) -> set[int]:
        """The steps whose checkpoints are needed."""
        best = self._history.best(self._task.selection)
        return {self._trainer.step, best["step"]} if best else {self._trainer.step}

    def _save(self, state: State) -> None:
        step, total_steps = self._trainer.step, self._trainer.total_steps
        is_urgent = self._signals.agreed is not None
        hosts.on_first(
            self._keeper.save, step, state, self._history, self._kept(), total_steps, is_urgent
        )

    def _record(self, step: int, split: str, scores: Scores) -> None:
        self._keeper.log(self._history.add({"step": step, "split": split, **scores}))

    def _score_parent(self, name: str) -> None:
        """As it generates by itself: with its own lengths, layout and spelling."""
        folder, settings = saved_model.find_model(name)
        parent = Blueprint(self._blueprint.backbone, settings, saved_model.read_spelling(folder))
        self._record(0, "parent", self._score("dev", parent)[0])

    def _score_dev(self) -> bool:
        """Whether training should go on."""
        scores, lines = self._score("dev")
        self._record(self._trainer.step, "dev", scores)
        best = self._history.best(self._task.selection)
        if best and best["step"] == self._trainer.step:
            self._keep_model(lines)
        patience = self._config.train.patience
        if patience and self._history.scorings_without_gain(self._task.selection) >= patience:
            _log.info("Stopping early: dev has not gained in %d scorings.", patience)
            return False
        return True

    def _keep_model(self, dev_predictions: str | None) -> None:
        if dev_predictions is not None:
            hosts.on_first(self._keeper.write_predictions, "dev", dev_predictions)
        params = functools.partial(parallel.first_copy, self._trainer.state.params)
        hosts.on_first(self._keeper.keep_model, self._blueprint, params, self._trainer.step)

    def _finish(self) -> dict[str, Any]:
        keeper, last_step, kept = self._keeper, self._trainer.step, self._kept()
        best = self._history.best(self._task.selection)
        if best is None:
            self._keep_model(None)
        results = {} if best is None else self._return_to(best)
        if "test" in self._held_out:
            results["test"], lines = self._score("test")
            hosts.on_first(keeper.write_predictions, "test", lines)
            self._record(last_step, "test", results["test"])
        for split in self._held_out:
            results[split] |= hosts.on_first(self._context, split)
        hosts.on_first(keeper.finish, self._blueprint, results, kept)
        if self._held_out:
            _log.info("To judge the outputs yourself, open %s.", keeper.workdir / sheet.FILE)
        return results

    def _return_to(self, best: Record) -> dict[str, Any]:
        """Puts the best weights on the devices, and gives their results on dev."""
        trainer, keeper, scores = self._trainer, self._keeper, _scores_of(best)
        if best["step"] != trainer.step:
            found = hosts.on_first(
                keeper.best_weights, best["step"], self._blueprint, trainer.optimizer
            )
            if found:
                trainer.end_with(*found)
        if trainer.step != best["step"] or not hosts.on_first(keeper.has_model_of, trainer.step):
            scores, lines = self._score("dev")  # The model was moved, replaced or damaged.
            self._keep_model(lines)
        _log.info("The model kept is that of step %d.", trainer.step)
        results, name = {"dev": scores}, self._task.selection
        for parent in self._history.of("parent"):
            results["parent_dev"] = _scores_of(parent)
            level = logging.WARNING if scores[name] < parent[name] else logging.INFO
            _log.log(
                level, "Its dev %s is %s, and its parent's %s.", name, scores[name], parent[name]
            )
        if scores.get("bleu_pairs", _FEW_BLEU_PAIRS) < _FEW_BLEU_PAIRS:
            _log.warning(
                "Its dev BLEU rests on only %d follow-up questions, so it may be luck.",
                scores["bleu_pairs"],
            )
        return results

    def _context(self, split: str) -> Scores:
        outputs = self._keeper.outputs(split)
        return context(self._task, outputs, self._held_out[split], lambda: self._train_rows)

    def _score(self, split: str, parent: Blueprint | None = None) -> tuple[Scores, str]:
        """The current weights' scores, and their predictions as JSON Lines."""
        groups = self._held_out[split]
        model = Model(parent or self._blueprint, self._trainer.state.params)
        generate = functools.partial(
            model.generate, strategy=self._config.decode.strategy, progress=True
        )
        with memory.explained(memory.DECODING_ADVICE):
            generations = hosts.shared_out(generate, [group[0].source for group in groups])
        scores = self._task.score([generation.text for generation in generations], groups)
        shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
        _log.info("Step %d, %s %s: %s", self._trainer.step, self._task.title, split, shown)
        return scores, "".join(
            predictions.to_line(generation, group[0].id, references=references(group))
            for generation, group in zip(generations, groups, strict=True)
        )


def _scores_of(record: Record) -> Scores:
    return {name: value for name, value in record.items() if name not in ("step", "split", "time")}
