"""At its end a run settles which model it keeps, and adds the scores that stand beside dev's."""

import dataclasses
import json
import logging

from bison_jax.config import Config
from bison_jax.data.examples import Example, Group, group_by_source, references
from bison_jax.inference.generation import as_unfamiliar, json_lines_with_references, to_json_line
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import find_model
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts
from bison_jax.scoring import accepting, lookup
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.tasks.context import context
from bison_jax.training.judging import calibrating, model_card, scorer, selection
from bison_jax.training.judging.folds import Fold, FoldResults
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
    if step != trainer.step or not scorer.is_plain(run.config):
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


def with_familiarity(
    run: Prepared, store: Store, dev: HeldOut | None, train: list[Example]
) -> Model:
    """Returns the saved model, able to tell unfamiliar sources. It marks those of dev."""
    model = run.model.with_params(store.saved_params(run.model.network))
    confidence = store.confidence()._replace(familiarity=None)
    if dev is None or not calibrating.can_tell_unfamiliar(model, len(dev.unseen(dev.groups))):
        return dataclasses.replace(model, confidence=confidence)

    decoder = scorer.decoder_for(model, run.config)
    taught = group_by_source(train)
    familiarity = calibrating.familiarity_of(model, decoder, taught, len(dev.groups))
    distances = calibrating.distances_of(model, decoder, familiarity, dev.groups)
    familiarity = calibrating.with_threshold(familiarity, dev.unseen(distances))

    lines = []
    for row, distance in zip(store.predictions("dev"), distances, strict=True):
        is_unfamiliar = distance > familiarity.threshold
        lines.append(to_json_line(as_unfamiliar(row) if is_unfamiliar else row, row_id=None))
    store.write_predictions("dev", "".join(lines))
    return dataclasses.replace(model, confidence=confidence._replace(familiarity=familiarity))


def judge_by_folds(
    run: Prepared, trainer: Trainer, store: Store, folds: FoldResults, train: list[Example]
) -> tuple[Model, dict[str, Scores]]:
    """Keeps the last step's model, with the confidence and the scores that the folds give it."""
    held_out, by_strategy, distances = folds
    strategy, picking = scorer.pick_strategy(by_strategy, run.config, held_out)
    generations = by_strategy[strategy]
    model = run.model.with_params(trainer.whole_params()).with_strategy(strategy)
    confidence = calibrating.confidence_from(generations, held_out.groups)
    if distances:
        decoder = scorer.decoder_for(model, run.config)
        at_once = len(generations) // (run.config.train.folds or 1)
        familiarity = calibrating.familiarity_of(model, decoder, group_by_source(train), at_once)
        familiarity = calibrating.with_threshold(familiarity, distances)
        confidence = confidence._replace(familiarity=familiarity)
        generations = [
            dataclasses.replace(generation, unfamiliar=distance > familiarity.threshold)
            for generation, distance in zip(generations, distances, strict=True)
        ]
    generations = [generation.with_chances(confidence) for generation in generations]
    model = dataclasses.replace(model, confidence=confidence)

    scores = scorer.scores_of_outputs(generations, run.config, held_out, loss={}) | picking
    scores["folds"] = run.config.train.folds
    predictions = json_lines_with_references(generations, held_out.groups)
    store.keep_model(model, trainer.step, model_card.text(run, trainer.step, {}), predictions)
    store.log(as_record(trainer.step, "dev", scores))
    return model, {"dev": scores}


def final_scores(
    run: Prepared, model: Model, store: Store, test: HeldOut | None, kept_step: int, last_step: int
) -> dict[str, Scores]:
    """Scores the model on test, and on the dev examples of its parent's run."""
    is_scored = run.config.data.eval_limit != 0
    old_groups, parents_outputs = _parents_dev(run) if is_scored else ([], [])
    results = {}
    if test:
        scores, predictions, _ = score(model, run.config, "test", test, kept_step)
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
    if parent.statistics.has_folds:  # It has learnt them, and others wrote its outputs.
        return [], []
    return hosts.on_first(parent.dev_examples)()


def beside_the_updated_run(config: Config, store: Store, dev: HeldOut) -> dict[str, Scores]:
    """Compares an update that was trained anew with the run before it, on what both held out."""
    assert config.train.update
    old_groups, old_outputs = hosts.on_first(find_model(config.train.update).dev_examples)()
    old_by_source = {
        group[0].source: text for group, text in zip(old_groups, old_outputs, strict=True)
    }
    groups = []
    outputs = []
    for group, row in zip(dev.groups, store.predictions("dev"), strict=True):
        if group[0].source in old_by_source:
            groups.append(group)
            outputs.append(row["output"] or "")
    if not groups:
        return {}
    task = TASKS[config.data.task]
    before = task.score([old_by_source[group[0].source] for group in groups], groups)
    return {"old_dev": task.score(outputs, groups) | {"parent": before}}


def with_context(
    results: dict[str, Scores],
    run: Prepared,
    store: Store,
    held_out: dict[str, HeldOut],
    train: list[Example],
    folds: list[Fold],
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
        nearest = _nearest_in_folds(folds) if folds else None
        scores |= context(codec.task, outputs, groups, lambda: train, nearest)
        judged = accepting.judge_outputs([row.get("p_correct") for row in rows], outputs, golds)
        if split == "dev":
            threshold = accepting.threshold(judged)
        if threshold is not None:
            scores["accepted"] = accepting.scores(judged, threshold)
        results[split] = scores
    return results


def _nearest_in_folds(folds: list[Fold]) -> tuple[list[str], list[float]]:
    """Looks each held-out source up among the rows that its fold was taught."""
    targets: list[str] = []
    cosines: list[float] = []
    for fold in folds:
        sources = [group[0].source for group in fold.held_out.groups]
        found_targets, found_cosines = lookup.nearest(fold.taught.copy, sources)
        targets.extend(found_targets)
        cosines.extend(found_cosines)
    return targets, cosines
