"""At its end a run settles which model it keeps, and adds the scores that stand beside dev's."""

import dataclasses
import json
import logging

from bison_jax.data.examples import Example, Group, references
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts
from bison_jax.scoring import accepting
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.context import context
from bison_jax.training.judging import model_card, selection
from bison_jax.training.judging.scorer import HeldOut, score
from bison_jax.training.running.history import as_record, scores_of
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


def settle_kept_model(
    run: Prepared, trainer: Trainer, store: Store, dev: HeldOut | None
) -> tuple[int, dict[str, Scores]]:
    """Sees to it that `model/` has the best step, or the last one if no dev set is scored.

    Returns that step, and the dev scores of the model and of its parent.
    """
    best = selection.best_record(run.config, store.history)
    step = best["step"] if best else trainer.step
    results = {}
    if best and store.has_model_of(step):
        results["dev"] = scores_of(best)
    else:  # If there is a best step, its model was moved, replaced or damaged.
        step, params = _recover_params(run, trainer, store, step)
        model = run.model.with_params(params)
        predictions = None
        if dev:
            results["dev"], predictions, model = score(model, run.config, "dev", dev, step)
        store.keep_model(model, step, model_card.text(run, step, {}), predictions)
    for record in store.history.scorings("parent"):
        results["parent_dev"] = scores_of(record)
    _log.info("The model kept is that of step %d.", step)
    return step, results


def _recover_params(run: Prepared, trainer: Trainer, store: Store, step: int) -> tuple[int, Params]:
    """Returns this step and its weights. If those are gone, it returns the next best ones."""
    if step == trainer.step:
        return step, trainer.whole_params()
    trained = store.trained_params(step)
    if trained:
        return step, trainer.whole_params(trained)
    saved_step = store.model_step()
    if saved_step is not None:  # A bucket or Drive has the best step only as its model.
        return saved_step, store.saved_params(run.model.network)
    return trainer.step, trainer.whole_params()


def final_scores(
    run: Prepared, store: Store, held_out: dict[str, HeldOut], kept_step: int, last_step: int
) -> dict[str, Scores]:
    """Scores the saved model on test, and on the dev examples of its parent's run."""
    old_groups, parents_outputs = _parents_dev(run) if held_out else ([], [])
    if not (old_groups or "test" in held_out):
        return {}
    model = run.model.with_params(store.saved_params(run.model.network))
    model = dataclasses.replace(model, calibration=store.calibration())

    results = {}
    if "test" in held_out:
        scores, predictions, _ = score(model, run.config, "test", held_out["test"], kept_step)
        store.write_predictions("test", predictions)
        store.log(as_record(last_step, "test", scores))
        results["test"] = scores
    if old_groups:
        old_dev = HeldOut(old_groups, [False] * len(old_groups))
        scores, _, _ = score(model, run.config, "old dev", old_dev, kept_step)
        parents_scores = model.codec.task.score(parents_outputs, old_groups)
        results["old_dev"] = scores | {"parent": parents_scores}
    return results


def _parents_dev(run: Prepared) -> tuple[list[Group], list[str]]:
    """Returns the parent's dev examples and its outputs, which show what a child has forgotten."""
    parent = run.start.parent
    if parent is None or parent.settings.task != run.config.data.task:
        return [], []
    if run.config.train.update:  # An update has them among its own.
        return [], []
    return hosts.on_first(parent.dev_examples)()


def with_context(
    results: dict[str, Scores],
    run: Prepared,
    store: Store,
    held_out: dict[str, HeldOut],
    train: list[Example],
) -> dict[str, Scores]:
    """Adds the baselines, and the share that needs no reading."""
    codec = run.model.codec
    results = dict(results)
    threshold = None
    for split, examples in sorted(held_out.items()):  # Dev comes first, and sets the threshold.
        rows = examples.scored(store.predictions(split))
        groups = examples.scored(examples.groups)
        outputs = [row["output"] or "" for row in rows]
        golds = [references(group) for group in groups]

        # A checkpoint sorts the scores by name. A resumed run is to write the same file.
        scores = json.loads(json.dumps(results[split], sort_keys=True))
        scores |= context(codec.task, outputs, groups, lambda: train)
        judged = accepting.judge_outputs([row.get("p_correct") for row in rows], outputs, golds)
        if split == "dev":
            threshold = accepting.threshold(judged)
        if threshold is not None:
            scores["accepted"] = accepting.scores(judged, threshold)
        results[split] = scores
    return results
