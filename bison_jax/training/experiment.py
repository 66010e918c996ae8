"""A whole experiment: read the data, train or resume, keep the best model, score it."""

import logging
import os

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.inference.saved_model import SavedModel
from bison_jax.runtime import devices, hosts, log, storage
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS, load_splits, splits
from bison_jax.tasks.context import context
from bison_jax.training import configs, input_pipeline, memory, model_card, selection
from bison_jax.training.loop import Loop
from bison_jax.training.scorer import Scorer
from bison_jax.training.signals import StopSignals
from bison_jax.training.trainer import Trainer, trains_all_weights
from bison_jax.training.workdir import place_of, spreadsheet
from bison_jax.training.workdir.history import Record, as_record, merit, scores_of
from bison_jax.training.workdir.identity import Identity, earlier_defaults, with_defaults
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)
_FEW_BLEU_PAIRS = 20


def run_experiment(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Scores]:
    configs.validate(config)
    hosts.start()  # before our handlers, since JAX installs one for SIGTERM
    place, signals = place_of(workdir), StopSignals()
    with log.to_standard_error(), signals.installed(), log.silenced(hosts.index() > 0):
        data = load_splits(config.data)
        config = with_defaults(config, hosts.on_first(earlier_defaults)(place.path))
        with Store(place, Identity(config, splits.fingerprint(data))) as store:
            if (results := store.claim()) is not None:
                _log.info("The run in %s is finished.", place.path)
                return results
            devices.enable_compilation_cache()
            try:
                return _Experiment(config, store, data).run(signals)
            except OSError as error:
                raise storage.write_failure(f"Cannot go on in {store.folder}", error) from error


class _Experiment:
    def __init__(self, config: Config, store: Store, data: splits.Splits) -> None:
        self._store, self._task, latest = store, TASKS[config.data.task], store.latest_step()
        needs_first_weights = latest is None or not trains_all_weights(config)
        buckets = None if latest is None else store.bucket_count()
        inputs = input_pipeline.prepare(config, data, needs_first_weights, buckets)
        self._config, self._spec, self._parent = inputs.config, inputs.spec, inputs.start.parent
        self._train_rows, limit = data["train"], config.data.eval_limit
        scored = [split for split in data if split != "train" and limit != 0]
        self._held_out = {split: self._task.group(data[split])[:limit] for split in scored}
        if config.train.patience and "dev" not in self._held_out:
            raise UserError("train.patience needs a dev set to score. Give data.dev, or unset it.")
        selection.check(config, self._held_out.get("dev"))
        self._select = selection.name_of(config)
        self._scorer = Scorer(self._config, self._spec, self._held_out)
        self._trainer = trainer = Trainer(self._config, self._spec, inputs.batches, inputs.used)
        with memory.explained(memory.STATE_ADVICE):
            if needs_first_weights:
                trainer.start(inputs.start.params(config))
            if latest is not None:
                trainer.resume(store.restore(latest, trainer.optimizer), latest)
                _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)

    def run(self, signals: StopSignals) -> dict[str, Scores]:
        trainer, store = self._trainer, self._store
        store.begin(self._config, self._spec, trainer.batches.bucket_count)
        _log.info(
            f"Training {trainer.total_steps} steps in {self._spec.network.config.dtype}, at a rate "
            f"of {self._config.train.learning_rate:g}, on "
            f"{devices.all_device_count()} {devices.platform()} device(s), into {store.path}."
        )
        score = self._score_dev if "dev" in self._held_out else None
        if score is None:
            _log.info("No dev set is scored, so the last model is the one kept.")
        elif self._parent and trainer.step == 0:
            self._score_parent(self._parent)
        Loop(trainer, config=self._config.train, store=store, signals=signals, score=score).run()
        return self._finish()

    def _score_dev(self) -> bool:
        """Whether training should go on."""
        history, step = self._store.history, self._trainer.step
        scores, lines = self._score("dev")
        self._store.log(as_record(step, "dev", scores))
        best = history.best(self._select)
        if best and best["step"] == step:
            self._keep_model(lines)
        patience = self._config.train.patience
        if patience and history.scorings_without_gain(self._select) >= patience:
            _log.info("Stopping early: dev has not gained in %d scorings.", patience)
            return False
        return True

    def _keep_model(self, dev_predictions: str | None) -> None:
        if dev_predictions is not None:
            self._store.write_predictions("dev", dev_predictions)
        step = self._trainer.step
        card = model_card.text(self._config, step, len(self._train_rows), {})
        self._store.keep_model(self._spec, self._trainer.params, step, card)

    def _finish(self) -> dict[str, Scores]:
        store, last_step = self._store, self._trainer.step
        best = store.history.best(self._select)
        if best is None:
            self._keep_model(None)
        results = {} if best is None else self._return_to(best)
        if "test" in self._held_out:
            results["test"], lines = self._score("test")
            store.write_predictions("test", lines)
            store.log(as_record(last_step, "test", results["test"]))
        for split, groups in self._held_out.items():
            outputs = store.outputs(split)
            results[split] |= context(self._task, outputs, groups, lambda: self._train_rows)
        card = model_card.text(self._config, self._trainer.step, len(self._train_rows), results)
        store.finish(self._spec, results, card)
        if self._held_out and spreadsheet.is_possible():
            _log.info("To judge the outputs yourself, open %s.", store.path / spreadsheet.FILE)
        for warning in selection.defeats(self._config, results.get("dev", {})):
            _log.warning("%s", warning)
        return results

    def _return_to(self, best: Record) -> dict[str, Scores]:
        """Puts the best weights on the devices, and gives their results on dev."""
        trainer, store, scores = self._trainer, self._store, scores_of(best)
        if best["step"] != trainer.step and (
            found := store.best_weights(best["step"], self._spec, trainer.optimizer)
        ):
            trainer.end_with(*found)
        if trainer.step != best["step"] or not store.has_model_of(trainer.step):
            scores, lines = self._score("dev")  # The model was moved, replaced or damaged.
            self._keep_model(lines)
        _log.info("The model kept is that of step %d.", trainer.step)
        results, name = {"dev": scores}, self._select
        for parent in map(scores_of, store.history.of("parent")):
            results["parent_dev"] = parent
            level = logging.WARNING if merit(scores, name) < merit(parent, name) else logging.INFO
            _log.log(level, f"Its dev {name} is {scores[name]}, and its parent's {parent[name]}.")
        if (pairs := scores.get("bleu_pairs", _FEW_BLEU_PAIRS)) < _FEW_BLEU_PAIRS:
            _log.warning(
                "Its dev BLEU rests on only %d follow-up questions, so it may be luck.", pairs
            )
        return results

    def _score(self, split: str) -> tuple[Scores, str]:
        return self._scorer(split, self._trainer.params, self._trainer.step)

    def _score_parent(self, parent: SavedModel) -> None:
        """As it generates by itself: with its own lengths, layout, head and spelling."""
        spec = parent.spec()
        params = devices.replicate(spec.network.load_params(parent.folder))
        scores, _ = Scorer(self._config, spec, self._held_out)("dev", params, 0)
        self._store.log(as_record(0, "parent", scores))
