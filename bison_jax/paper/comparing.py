"""Asks the paper's question of any pairs: does a token gain from seeing later ones?

A bidirectional and a left-to-right model share the encoder, the rows, the seed, the batches' size
and the number of steps. Each is scored as it is after its last step, so no held-out row picks one.
"""

import logging
import os
import statistics
import textwrap
from collections.abc import Sequence

from bison_jax.config import ORDERS, Config, unset, values_of, with_values
from bison_jax.data.examples import Group, references
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.inference.saved_model import find_model
from bison_jax.runtime import log
from bison_jax.scoring import bleu, sari, tally
from bison_jax.scoring.tally import Scores, Tally
from bison_jax.tasks import TASKS, load_splits
from bison_jax.tasks.splits import Splits
from bison_jax.training.choosing import profile, steps
from bison_jax.training.judging import scorer
from bison_jax.training.run import train
from bison_jax.training.workdir import identity, place_of

_log = logging.getLogger(__name__)

ANY_ORDER = "any"  # These two name the runs' folders.
LEFT_TO_RIGHT = "left_to_right"

# The bidirectional run has this share of the minutes. The other needs less for as many examples.
_SHARE_OF_THE_MINUTES = 0.45
_MAX_SCORED_EXAMPLES = 500
_MIN_SCORED_EXAMPLES = 10
_EXAMPLES_FOR_THE_CHANCES = 100  # A run itself scores only these, which calibrate its model.
_NEVER_BEFORE_THE_END = 10**9
_PLACEHOLDER_KEYS = [key for key in values_of(Config()) if key.startswith("placeholders.")]
_LINE_WIDTH = 100


@log.to_standard_error()
def compare(config: Config, workdir: str, started: float) -> Scores:
    """Trains or resumes both runs, and returns their scores on the held-out examples."""
    task = TASKS[config.data.task]
    if not task.is_of_pairs:
        raise UserError(f"compare is for pairs. For {task.title}, see `bison-jax reproduce`.")
    data = load_splits(config.data)
    groups = _held_out(config, data)
    name, _ = steps.suitable_score(profile.TextFacts(data["train"]))
    any_order = os.path.join(workdir, ANY_ORDER)
    left_to_right = os.path.join(workdir, LEFT_TO_RIGHT)

    # 1. The first run chooses the recipe, and the second follows it.
    _log.info("First the bidirectional model is trained.")
    train(_config_for_any_order(config), any_order, started=started)
    _log.info("Now the left-to-right model is trained, on as many examples.")
    second = _config_for_left_to_right(identity.used_config(place_of(any_order).path))
    train(second, left_to_right, is_one_of_many=True)

    # 2. Both write the same examples, the first by each strategy.
    held_out = scorer.HeldOut(groups, [False] * len(groups))
    model = find_model(left_to_right).load()
    (baseline,) = scorer.generate(model, second, held_out).values()
    model = find_model(any_order).load()
    every_strategy = with_values(config, {"decode.strategy": ",".join(model.strategies)})
    baseline_tally = _tally(name, baseline, groups)
    by_strategy = {}
    for strategy, generations in scorer.generate(model, every_strategy, held_out).items():
        difference = tally.difference(_tally(name, generations, groups), baseline_tally)
        by_strategy[strategy] = _scores(config, generations, groups) | {"difference": difference}
    baseline_scores = _scores(config, baseline, groups) | {"main_score": name}
    return {"left_to_right_model": baseline_scores, "strategies": by_strategy}


def _held_out(config: Config, data: Splits) -> list[Group]:
    """Returns the examples of dev and of test that are no training rows."""
    splits = scorer.held_out_of(config, data).values()
    groups = [group for examples in splits for group in examples.unseen(examples.groups)]
    if len(groups) < _MIN_SCORED_EXAMPLES:
        raise UserError(
            f"Only {len(groups)} examples are held out, which is too few to compare by. Give more "
            "rows, or a --dev file."
        )
    return groups[: config.data.eval_limit or _MAX_SCORED_EXAMPLES]


def _config_for_any_order(config: Config) -> Config:
    values = {
        "train.minutes": config.train.minutes and _SHARE_OF_THE_MINUTES * config.train.minutes,
        "train.folds": 0,
        "decode.strategy": config.decode.strategies[-1],  # The table will show the others.
        "train.eval_every": _NEVER_BEFORE_THE_END,
        "data.eval_limit": _EXAMPLES_FOR_THE_CHANCES,
    }
    return with_values(config, values)


def _config_for_left_to_right(used: Config) -> Config:
    """Changes only what the slots see, and what follows from that: every token is hidden."""
    return with_values(used, ORDERS[LEFT_TO_RIGHT] | unset(_PLACEHOLDER_KEYS))


def _scores(config: Config, generations: Sequence[Generation], groups: Sequence[Group]) -> Scores:
    scores = TASKS[config.data.task].score([each.text for each in generations], groups)
    passes = [each.passes for each in generations if not each.error]  # A failure counts none.
    return scores | {"passes": round(statistics.fmean(passes or [0]), 1)}


def _tally(name: str, generations: Sequence[Generation], groups: Sequence[Group]) -> Tally:
    outputs = [generation.text for generation in generations]
    golds = [references(group) for group in groups]
    counts = tally.combine(bleu.pairs_tally(outputs, golds), bleu.sacrebleu_tally(outputs, golds))
    if name != "sari":
        return counts
    return tally.combine(counts, sari.tally([group[0].source for group in groups], outputs, golds))


def text(comparison: Scores, workdir: str) -> str:
    """Returns the table, and what follows from it."""
    name = comparison["left_to_right_model"]["main_score"]
    baseline = comparison["left_to_right_model"]
    title = f"On {baseline['examples']:,} held-out examples"
    lines = [
        "",
        f"{title:<34}{name:>12}{'passes':>9}   difference, with its 95% interval",
        f"{'the left-to-right model':<34}{baseline[name]:12.1f}{baseline['passes']:9.1f}",
        "the bidirectional model, by",
    ]
    for strategy, scores in comparison["strategies"].items():
        difference, low, high = _difference(scores, name)
        figures = f"{scores[name]:12.1f}{scores['passes']:9.1f}"
        lines.append(f"  {strategy:<32}{figures}   {difference:+6.1f} ({low:+.1f} to {high:+.1f})")
    lines += ["", *textwrap.wrap(verdict(comparison), _LINE_WIDTH)]
    folders = [os.path.join(workdir, folder) for folder in (ANY_ORDER, LEFT_TO_RIGHT)]
    return "\n".join([*lines, f"The models are in {' and '.join(folders)}."])


def verdict(comparison: Scores) -> str:
    name = comparison["left_to_right_model"]["main_score"]
    by_strategy = comparison["strategies"]
    best = max(by_strategy, key=lambda strategy: by_strategy[strategy][name])
    difference, low, high = _difference(by_strategy[best], name)
    if low > 0:
        return (
            f"Looking ahead helps here: by {best}, the bidirectional model leads by "
            f"{difference:.1f} points. For such a model, train with --order any."
        )
    if high < 0:
        return (
            f"Looking ahead does not help here: even by its best strategy, {best}, the "
            f"bidirectional model is {-difference:.1f} points behind. Keep to the default order."
        )
    return (
        f"These examples show no gain from looking ahead: the best strategy, {best}, is within "
        "chance of the left-to-right model. The default order writes faster."
    )


def _difference(scores: Scores, name: str) -> tuple[float, float, float]:
    low, high = scores["difference"]["intervals"][name]
    return scores["difference"][name], low, high
