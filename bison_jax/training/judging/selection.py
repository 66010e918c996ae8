"""The dev score that picks the best model, and whether that model beats the baselines."""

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
from bison_jax.training.workdir.history import History, Record, scores_of

_log = logging.getLogger(__name__)
_FEW_BLEU_PAIRS = 20
_SLACK = 2  # points
BASELINES = {
    "lookup": "copying the nearest training answer",
    "copy": "returning the source unchanged",
}


def name_of(config: Config) -> str:
    return config.train.select or TASKS[config.data.task].selection


def best(config: Config, history: History) -> Record | None:
    """The dev record with the best score; of equals, the one trained longest."""
    latest_first = reversed(_merits(config, history))
    return max(latest_first, key=lambda pair: pair[1], default=(None,))[0]


def best_steps(config: Config, history: History) -> list[int]:
    """None or one. Its checkpoint is kept."""
    record = best(config, history)
    return [record["step"]] if record else []


def is_out_of_patience(config: Config, history: History) -> bool:
    patience, merits = config.train.patience, [merit for _, merit in _merits(config, history)]
    if not (patience and merits) or len(merits) - 1 - merits.index(max(merits)) < patience:
        return False
    _log.info("Stopping early: dev has not gained in %d scorings.", patience)
    return True


def check(config: Config, dev: Sequence[Group] | None) -> None:
    """Tries train.select on a reference, so that a fault shows before the wait."""
    for key, value in (("patience", config.train.patience), ("select", config.train.select)):
        if value is not None and not dev:
            raise UserError(f"train.{key} needs a dev set to score. Give data.dev, or unset it.")
    if (name := config.train.select) is None or not dev:
        return
    outputs = references(dev[0])[:1]
    own = own_score(name, outputs, dev[:1])
    scores = TASKS[config.data.task].score(outputs, [[Example("", outputs[0])]]) | own
    choices = [key for key, value in scores.items() if isinstance(value, float)]
    check_choice("train.select", name, [*choices, "loss"])


def own_score(name: str, outputs: Sequence[str], groups: Sequence[Group]) -> Scores:
    """The value of a user's module:function, under that name. For other names, nothing."""
    if ":" not in name:
        return {}
    function = import_function(name, "train.select")
    contract = "It must map a list of outputs, and a list of references for each, to a number."
    try:
        value = function(list(outputs), list(map(references, groups)))
    except Exception as error:
        raise UserError(f"train.select {name} failed: {first_line(error)}. {contract}") from error
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise UserError(f"train.select {name} returned {value!r}. {contract}")
    return {name: float(value)}


def log_verdict(config: Config, results: dict[str, Scores]) -> None:
    """Whether the model beats its parent and the baselines, and whether that may be luck."""
    dev, name, model = results.get("dev", {}), name_of(config), config.model
    if name in (parent := results.get("parent_dev", {})) and name in dev:
        level = logging.WARNING if _merit(dev, name) < _merit(parent, name) else logging.INFO
        _log.log(level, f"Its dev {name} is {dev[name]}, and its parent's {parent[name]}.")
    before, after = on_old_dev(results)
    if lost := [x for x in ("exact_match", name) if after.get(x, 0) < before.get(x, 0) - _SLACK]:
        _log.warning(
            f"It has forgotten some of what its parent knew: on the old dev rows, its {lost[0]} "
            f"fell from {before[lost[0]]} to {after[lost[0]]}."
        )
    if (pairs := dev.get("bleu_pairs", _FEW_BLEU_PAIRS)) < _FEW_BLEU_PAIRS:
        _log.warning("Its dev BLEU rests on only %d follow-up questions, so it may be luck.", pairs)
    if name not in dev.get("lookup", {}):
        name = TASKS[config.data.task].selection
    cures = ["more minutes, steps or epochs", "more examples", "a larger model.name"]
    if model.kind == "bison" and not model.pointer:
        cures.insert(0, "--config.model.pointer=true, which lets it copy from the source")
    for key, baseline in BASELINES.items():
        # chrF favours long outputs, so a source that is merely long can win it.
        is_long = key in dev and name == "chrf" and dev["bleu_4"] > 1.5 * dev[key]["bleu_4"]
        if key in dev and dev[name] < dev[key][name] and not is_long:
            _log.warning(
                f"The model does worse than {baseline}: its dev {name} is {dev[name]} against "
                f"{dev[key][name]}. Read its outputs. Then try {'; '.join(cures)}."
            )


def on_old_dev(results: dict[str, Scores]) -> tuple[Scores, Scores]:
    """The scores of the parent and of the model, on the parent's own dev examples, if known."""
    if "old_dev" in results:
        return results["old_dev"]["parent"], results["old_dev"]
    before, after = (results.get(split, {}).get("old", {}) for split in ("parent_dev", "dev"))
    return before, after


def _merit(scores: Scores, name: str) -> float:
    """The score, signed so that more is better."""
    return -scores[name] if name == "loss" else scores[name]


def _merits(config: Config, history: History) -> list[tuple[Record, float]]:
    """Of each dev scoring. A machine that lacks a score's package leaves that score out."""
    name, scored = name_of(config), [(x, scores_of(x)) for x in history.of("dev")]
    return [(record, _merit(scores, name)) for record, scores in scored if name in scores]
