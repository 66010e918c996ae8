"""The end of a run: the model that is kept, and the scores that stand beside dev's."""

import dataclasses
import json
import logging

from bison_jax.data.examples import Example, Group, references
from bison_jax.runtime import hosts
from bison_jax.scoring import accepting
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.context import context
from bison_jax.text import records
from bison_jax.training.judging import model_card, selection
from bison_jax.training.judging.scorer import HeldOut, score
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.history import as_record, scores_of
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


def settle_kept_model(
    run: Prepared, trainer: Trainer, store: Store, dev: HeldOut | None
) -> tuple[int, dict[str, Scores]]:
    """Sees to it that `model/` has the best step, or without dev the last. Gives its results."""
    best = selection.best(run.config, store.history)
    step, results = best["step"] if best else trainer.step, {}
    if best and store.has_model_of(step):
        results["dev"] = scores_of(best)
    else:  # Where there is a best, its model was moved, replaced or damaged.
        if step == trainer.step:
            params = trainer.whole_params()
        elif trained := store.trained_params(step):
            params = trainer.whole_params(trained)
        elif (saved := store.model_step()) is not None:  # A mirror has it only as its model.
            step, params = saved, store.saved_params(run.model.network)
        else:
            step, params = trainer.step, trainer.whole_params()
        model, predictions = run.model.with_params(params), None
        if dev:
            results["dev"], predictions, model = score(model, run.config, "dev", dev, step)
        store.keep_model(model, step, model_card.text(run, step, {}), predictions)
    for parent in store.history.of("parent"):
        results["parent_dev"] = scores_of(parent)
    _log.info("The model kept is that of step %d.", step)
    return step, results


def final_scores(
    run: Prepared, store: Store, held_out: dict[str, HeldOut], kept_step: int, last_step: int
) -> dict[str, Scores]:
    """Of the saved model: on test, and on its parent's own dev examples."""
    config, parent, results = run.config, run.start.parent, dict[str, Scores]()
    groups, before = list[Group](), list[str]()
    if parent and parent.settings.task == config.data.task and held_out and not config.train.update:
        groups, before = hosts.on_first(parent.dev_examples)()
    if not (groups or "test" in held_out):
        return results
    model = run.model.with_params(store.saved_params(run.model.network))
    model = dataclasses.replace(model, calibration=store.calibration())
    if "test" in held_out:
        results["test"], predictions, _ = score(model, config, "test", held_out["test"], kept_step)
        store.write_predictions("test", predictions)
        store.log(as_record(last_step, "test", results["test"]))
    if groups:
        old = HeldOut(groups, [False] * len(groups))
        scores = score(model, config, "old dev", old, kept_step)[0]
        results["old_dev"] = scores | {"parent": model.codec.task.score(before, groups)}
    return results


def add_context(
    results: dict[str, Scores],
    run: Prepared,
    store: Store,
    held_out: dict[str, HeldOut],
    train: list[Example],
) -> None:
    codec, threshold = run.model.codec, None
    for split, held in sorted(held_out.items()):  # Dev comes first, and sets the threshold.
        rows, groups = held.scored(store.predictions(split)), held.scored(held.groups)
        outputs, golds = [row["output"] or "" for row in rows], list(map(references, groups))
        # By name, as a checkpoint keeps them, so that a resumed run writes the same file.
        results[split] = json.loads(json.dumps(results[split], sort_keys=True))
        results[split] |= context(codec.task, outputs, groups, lambda: train)
        if codec.statistics.json_keys is not None:
            results[split] |= records.scores(outputs, golds)
        judged = accepting.judged([row.get("p_correct") for row in rows], outputs, golds)
        threshold = accepting.threshold(judged) if split == "dev" else threshold
        if threshold is not None:
            results[split]["accepted"] = accepting.scores(judged, threshold)
