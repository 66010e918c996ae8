"""Picks the best model by a dev score, and says whether that model beats the baselines."""

import logging
import math
import numbers
from collections.abc import Sequence

from bison_jax.config import Config
from bison_jax.data.examples import Example, Group, references
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.runtime.imports import import_function
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training.choosing.recipe import score_name
from bison_jax.training.running.history import History, Record, scores_of

_log = logging.getLogger(__name__)

BASELINES = {
    "lookup": "copying the nearest training answer",
    "copy": "returning the source unchanged",
}
_MIN_PAIRS_FOR_A_FIRM_BLEU = 20
_TOLERATED_FORGETTING = 2  # in points of a score
# A baseline's win in chrF does not count if the model has this many times the baseline's BLEU.
_BLEU_FACTOR_THAT_OUTWEIGHS_CHRF = 1.5


def best_record(config: Config, history: History) -> Record | None:
    """Returns the dev record with the best score, and among equals the latest."""
    scorings = _dev_scorings(config, history)
    if not scorings:
        return None
    record, _ = max(reversed(scorings), key=lambda scoring: scoring[1])
    return record


def best_steps(config: Config, history: History) -> list[int]:
    """Returns the steps whose checkpoints are to be kept: the best one, if there is any."""
    record = best_record(config, history)
    return [record["step"]] if record else []


def is_out_of_patience(config: Config, history: History) -> bool:
    """Tells whether dev has not gained in the last train.patience scorings, and logs it if so."""
    patience = config.train.patience
    values = [value for _, value in _dev_scorings(config, history)]
    if not patience or not values:
        return False
    last_gain = values.index(max(values))
    scorings_since_gain = len(values) - 1 - last_gain
    if scorings_since_gain < patience:
        return False
    _log.info("Stopping early: dev has not gained in %d scorings.", patience)
    return True


def check(config: Config, dev: Sequence[Group] | None) -> None:
    """Tries train.select on a reference, so that a fault shows before the wait for training."""
    if not dev:
        for key in ("patience", "select"):
            if getattr(config.train, key) is not None:
                raise UserError(
                    f"train.{key} needs a dev set to score. Give data.dev, or unset it."
                )
        return
    name = config.train.select
    if name is None:
        return

    reference = references(dev[0])[0]
    custom_scores = custom_score(name, [reference], dev[:1])
    task = TASKS[config.data.task]
    scores = task.score([reference], [[Example("", reference)]]) | custom_scores
    if name == "sari":  # Only the dev set as a whole shows whether its targets are edits.
        scores |= task.score([""] * len(dev), dev)
    choices = [key for key, value in scores.items() if isinstance(value, float)]
    check_choice("train.select", name, [*choices, "loss"])


def custom_score(name: str, outputs: Sequence[str], groups: Sequence[Group]) -> Scores:
    """Returns {name: value} if `name` is a user's module:function, and else no scores."""
    if ":" not in name:
        return {}
    function = import_function(name, "train.select")
    contract = "It must map a list of outputs, and a list of references for each, to a number."
    try:
        value = function(list(outputs), [references(group) for group in groups])
    except Exception as error:
        raise UserError(f"train.select {name} failed: {first_line(error)}. {contract}") from error
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise UserError(f"train.select {name} returned {value!r}. {contract}")
    return {name: float(value)}


def old_dev_scores(results: dict[str, Scores]) -> tuple[Scores, Scores]:
    """Returns the parent's scores and the model's, on the parent's own dev examples.

    Both are empty if those examples were not scored.
    """
    if "old_dev" in results:
        return results["old_dev"]["parent"], results["old_dev"]
    # In an update, the parent's examples are a part of the dev set.
    parent_scores = results.get("parent_dev", {}).get("old", {})
    model_scores = results.get("dev", {}).get("old", {})
    return parent_scores, model_scores


def log_verdict(config: Config, results: dict[str, Scores]) -> None:
    """Logs whether the model beats its parent and the baselines, and whether that may be luck."""
    name = score_name(config)
    dev = results.get("dev", {})
    _compare_with_parent(name, dev, results.get("parent_dev", {}))
    _warn_if_it_forgot(name, results)
    if "bleu_pairs" in dev and dev["bleu_pairs"] < _MIN_PAIRS_FOR_A_FIRM_BLEU:
        _log.warning(
            "Its dev BLEU rests on only %d follow-up questions, so it may be luck.",
            dev["bleu_pairs"],
        )
    _warn_if_baselines_win(config, dev)


def _compare_with_parent(name: str, dev: Scores, parent_dev: Scores) -> None:
    if name not in dev or name not in parent_dev:
        return
    is_worse = _signed_score(dev, name) < _signed_score(parent_dev, name)
    level = logging.WARNING if is_worse else logging.INFO
    _log.log(level, f"Its dev {name} is {dev[name]}, and its parent's {parent_dev[name]}.")


def _warn_if_it_forgot(selection_score: str, results: dict[str, Scores]) -> None:
    before, after = old_dev_scores(results)
    for name in ("exact_match", selection_score):
        if after.get(name, 0) < before.get(name, 0) - _TOLERATED_FORGETTING:
            _log.warning(
                f"It has forgotten some of what its parent knew: on the old dev rows, its {name} "
                f"fell from {before[name]} to {after[name]}."
            )
            return


def _warn_if_baselines_win(config: Config, dev: Scores) -> None:
    name = score_name(config)
    if name not in dev.get("lookup", {}):  # A baseline has no loss, and no score of a user's.
        name = TASKS[config.data.task].selection

    cures = ["more minutes, steps or epochs", "more examples", "a larger model.name"]
    if config.model.kind == "bison" and not config.model.pointer:
        cures.insert(0, "--config.model.pointer=true, which lets it copy from the source")

    for key, description in BASELINES.items():
        if key in dev and _loses_to(dev, dev[key], name):
            _log.warning(
                f"The model does worse than {description}: its dev {name} is {dev[name]} against "
                f"{dev[key][name]}. Read its outputs. Then try {'; '.join(cures)}."
            )


def _loses_to(scores: Scores, baseline: Scores, name: str) -> bool:
    # chrF favours long outputs, so a source that is merely long can win it.
    if name == "chrf" and scores["bleu_4"] > _BLEU_FACTOR_THAT_OUTWEIGHS_CHRF * baseline["bleu_4"]:
        return False
    return scores[name] < baseline[name]


def _signed_score(scores: Scores, name: str) -> float:
    """Returns the score with the sign that makes more better."""
    return -scores[name] if name == "loss" else scores[name]


def _dev_scorings(config: Config, history: History) -> list[tuple[Record, float]]:
    """Returns each dev record in order, with the signed score that picks the best."""
    name = score_name(config)
    scorings = []
    for record in history.scorings("dev"):
        scores = scores_of(record)
        if name in scores:  # A machine that lacks a score's package leaves that score out.
            scorings.append((record, _signed_score(scores, name)))
    return scorings
