"""The dev score that picks the best model, and whether that model beats the baselines."""

import math
import numbers
from collections.abc import Iterator, Sequence

from bison_jax.config import Config, is_as_shipped
from bison_jax.data.examples import Example, Group, references
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.runtime.imports import import_function
from bison_jax.scoring.bleu import pairs_scores
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS

BASELINES = {
    "lookup": "copying the nearest training answer",
    "copy": "returning the source unchanged",
}


def name_of(config: Config) -> str:
    """What `pairs` ships is for its own scores, and gives way where the task is changed."""
    task = TASKS[config.data.task]
    is_foreign = is_as_shipped(config, "train.select") and task.metrics is not pairs_scores
    return task.selection if is_foreign else config.train.select or task.selection


def check(config: Config, dev: Sequence[Group] | None) -> None:
    """Tries train.select on a reference, so that a fault shows before the wait."""
    if (name := config.train.select) is None or is_as_shipped(config, "train.select"):
        return
    if not dev:
        raise UserError("train.select needs a dev set to score. Give data.dev, or unset it.")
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


def defeats(config: Config, dev: Scores) -> Iterator[str]:
    """A warning for each baseline that the model loses to."""
    name, model = name_of(config), config.model
    if name not in dev.get("lookup", {}):
        name = TASKS[config.data.task].selection
    cures = ["more steps or epochs", "more examples", "a larger model.name"]
    if model.kind == "bison" and not model.pointer:
        cures.insert(0, "--config.model.pointer=true, which lets it copy from the source")
    for key, baseline in BASELINES.items():
        if key in dev and dev[name] < dev[key][name]:
            yield (
                f"The model does worse than {baseline}: its dev {name} is {dev[name]} against "
                f"{dev[key][name]}. Read its outputs. Then try {'; '.join(cures)}."
            )
