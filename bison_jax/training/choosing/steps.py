"""These rules choose the steps of training: their size, their optimiser and their number."""

import math
from collections.abc import Iterator, Mapping

from bison_jax.config import Config
from bison_jax.data.buckets import MAX_BUCKETS, MIN_BUCKETS
from bison_jax.tasks import TASKS
from bison_jax.training.choosing.basics import has_aids, is_any_order
from bison_jax.training.choosing.facts import Facts, Machine, Timing
from bison_jax.training.choosing.profile import TextFacts
from bison_jax.training.choosing.recipe import Choice

_MIN_BATCH_SIZE = 16
_MAX_BATCH_SIZE = 256
_MIN_STEPS_PER_EPOCH = 100

_PAPER_RATE = 1e-4
_PAPER_WIDTH = 768
_PAPER_LAYERS = 12
_RATE_FACTOR_FOR_LORA = 4  # A product of two small matrices moves more slowly than one matrix.
# The first of each pair is for the usual rate, and the second for the heads' on top of that.
_RATE_FACTORS_FOR_FEW_RECORDS = (0.5, 5.0)
_RATE_FACTORS_FOR_FEW_TEXTS = (1.25, 8.0)
_MAX_WIDTH_OF_A_NARROW_ENCODER = 128
_MIN_SPEEDUP_OF_BFLOAT16 = 1.4  # Less would be used up by rounding the operands.
_MAX_CHARACTERS_OF_A_SHORT_TARGET = 30  # as the median

MIN_TRAINING_SHARE = 0.2  # of the minutes, however long the start takes
MAX_EPOCHS = 40  # Beyond them, a model only learns its rows by heart.
_MIN_STEPS_OF_A_SMALL_FILE = 300

# These estimate the time that a run spends beside its steps.
_COMPILATIONS_FOR_SCORING = 2  # in compilations of a train step, with those of second tries
_CORES_OF_A_COMPILATION = 1.4  # which it takes from the steps
_COST_OF_A_SCORED_EXAMPLE = 0.8  # in examples trained on
_COST_OF_A_SLOT_IN_ANY_ORDER = 0.15  # likewise, since each takes a pass over all of them
_SECONDS_TO_COMPARE_AN_OUTPUT = 0.001  # with its references
_SECONDS_PER_CHECKPOINT = 1.0
_SECONDS_TO_FINISH = 3.0  # to save the model, and to write the report
_LOOKUP_SECONDS_PER_ROW = 1.5e-4  # to find the nearest training answers, which are a baseline

_MAX_SHARE_FOR_ONE_SPLIT = 0.04  # of the minutes, to score it once
_MAX_SHARE_FOR_DEV = 0.08  # of the minutes, for all its scorings
_MIN_SCORED_EXAMPLES = 1000
_MAX_SCORINGS = 8

# This many examples x width² take a CPU about as long. More layers slow both alike.
_WORK_OF_A_COMPILATION = 1e8
_MAX_EXAMPLES_FOR_ONE_SHAPE = 800
# A run of n² times this many seconds gets n shapes.
_SECONDS_FOR_A_SHAPE = 8
_SECONDS_FOR_A_SHAPE_PER_LAYER = 2
_MIN_STEPS_PER_BUCKET = 4  # of an epoch. With fewer, most batches would mix two buckets.
_STEPS_WHILE_A_SHAPE_COMPILES = 6e6  # x width², on a CPU


def batch_size(config: Config, facts: Facts) -> Iterator[Choice]:
    size = usual_batch_size(facts.profile.rows, facts.machine)
    yield Choice({"train.batch_size": size}, "This many examples keep these devices at work.")


def usual_batch_size(rows: int, machine: Machine) -> int:
    """Returns enough examples to keep accelerators busy, as long as an epoch has enough steps."""
    if machine.platform == "cpu":
        return _MIN_BATCH_SIZE
    multiples = max(rows // _MIN_STEPS_PER_EPOCH // _MIN_BATCH_SIZE, 1)
    return min(busy_batch_size(machine), multiples * _MIN_BATCH_SIZE)


def busy_batch_size(machine: Machine) -> int:
    return min(_MIN_BATCH_SIZE * machine.device_count * machine.memory_scale, _MAX_BATCH_SIZE)


def learning_rate(config: Config, facts: Facts) -> Iterator[Choice]:
    encoder = facts.profile.encoder(config)
    rate = usual_rate(encoder.width, encoder.layers, config.model.lora_rank)
    reason = "The paper's rate is raised for an encoder that is smaller than bert-base."
    yield Choice({"train.learning_rate": rate, "train.head_rate_factor": 1.0}, reason)


def rates_for_few_rows(config: Config, facts: Facts) -> Iterator[Choice]:
    """With few steps, the new weights must learn faster than the pretrained ones."""
    encoder = facts.profile.encoder(config)
    is_wide = encoder.width > _MAX_WIDTH_OF_A_NARROW_ENCODER
    is_pretrained = config.model.kind == "bison" and config.model.pretrained and not facts.parent
    if not (facts.profile.has_few_sources and is_wide and is_pretrained and has_aids(config)):
        return
    if config.train.learning_rate is not None:  # The two keys belong together.
        return
    if config.data.records:
        encoder_factor, head_factor = _RATE_FACTORS_FOR_FEW_RECORDS
        reason = "The encoder knows most of what few records need, so it changes slowly."
    else:
        encoder_factor, head_factor = _RATE_FACTORS_FOR_FEW_TEXTS
        reason = "The encoder has few steps in which to learn to write, so they are larger."
    rate = encoder_factor * usual_rate(encoder.width, encoder.layers, config.model.lora_rank)
    values = {"train.learning_rate": to_two_digits(rate), "train.head_rate_factor": head_factor}
    yield Choice(values, reason)


def usual_rate(width: int, layers: int, lora_rank: int) -> float:
    rate = _PAPER_RATE * _PAPER_WIDTH / width * (_PAPER_LAYERS / layers) ** 0.5
    if lora_rank:
        rate *= _RATE_FACTOR_FOR_LORA
    return to_two_digits(rate)


def to_two_digits(number: float) -> float:
    return float(f"{number:.2g}")


def optimizer(config: Config, facts: Facts) -> Iterator[Choice]:
    is_default_recipe = config.model.kind == "bison" and has_aids(config)
    # Muon's work grows with the cube of the width, and a step's with the square.
    is_narrow = facts.profile.encoder(config).width <= _MAX_WIDTH_OF_A_NARROW_ENCODER
    if is_default_recipe and is_narrow and not config.model.lora_rank:
        reason = "Muon learns faster than Adam, and costs so narrow an encoder little."
        yield Choice({"train.optimizer": "muon"}, reason)
    else:
        yield Choice({"train.optimizer": "adam"}, "Adam is the optimiser of the paper.")


def products(config: Config, facts: Facts) -> Iterator[Choice]:
    if gains_by_bfloat16(config, facts.machine):
        reason = "This CPU multiplies faster in bfloat16, so training does. The model is float32."
        yield Choice({"train.dtype": "bfloat16"}, reason)


def gains_by_bfloat16(config: Config, machine: Machine) -> bool:
    return has_aids(config) and machine.bfloat16_speedup >= _MIN_SPEEDUP_OF_BFLOAT16


def selection(config: Config, facts: Facts) -> Iterator[Choice]:
    """Chooses the score that suits a user's pairs. It picks the model, and leads the report."""
    has_dev = "dev" in facts.profile.held_out
    if not (TASKS[config.data.task].is_of_pairs and (has_dev or config.train.folds)):
        return
    name, reason = suitable_score(facts.profile.texts)
    yield Choice({"train.select": name}, reason)


def suitable_score(texts: TextFacts) -> tuple[str, str]:
    """Returns the name of the score, and the reason for it."""
    if texts.record_share > 0.5:
        return "exact_match", "A record is of use only if all is right."
    if texts.are_of_few_symbols:
        return "exact_match", "Symbols make no words to give credit for."
    if texts.median_target_characters <= _MAX_CHARACTERS_OF_A_SHORT_TARGET:
        return "exact_match", "A short target is right or wrong as a whole."
    if texts.targets_are_edits:
        return "sari", "SARI judges what was edited, and not what stayed."
    return "sacrebleu", "Such targets can be worded in many ways."


def _held_out(config: Config, facts: Facts) -> Mapping[str, int]:
    return {} if config.train.folds else facts.profile.held_out


def scored_examples(config: Config, facts: Facts) -> Iterator[Choice]:
    """Scores only the start of a held-out split that would take too much of the minutes."""
    timing = facts.machine.timing
    if timing is None:
        return
    affordable = _MAX_SHARE_FOR_ONE_SPLIT * _budget(config) / _seconds_to_score(1, config, timing)
    limit = max(int(affordable), _MIN_SCORED_EXAMPLES)
    if max(_held_out(config, facts).values(), default=0) > limit:
        reason = f"To leave time for training, only the first {limit} held-out examples count."
        yield Choice({"data.eval_limit": limit}, reason, is_logged=True)


def step_count(config: Config, facts: Facts) -> Iterator[Choice]:
    """Gives the steps all the time that starting and scoring leave."""
    timing = facts.machine.timing
    if timing is None or config.train.folds:
        return
    budget = _budget(config)
    held_out = facts.profile.held_out
    seconds_left = seconds_after_compiling(config, facts, timing)
    seconds_left -= _closing_seconds(config, facts, timing)
    per_strategy = _seconds_to_score(held_out.get("dev", 0), config, timing)
    per_scoring = len(config.decode.strategies) * per_strategy + _SECONDS_PER_CHECKPOINT
    max_steps = useful_steps(config, facts, timing)

    # Within the first epochs the last model is the best, so dev is scored every second at most.
    epochs = min(seconds_left / timing.step_seconds, max_steps) / timing.steps_per_epoch
    affordable = _MAX_SHARE_FOR_DEV * budget / per_scoring
    scorings = max(int(min(epochs / 2, affordable, _MAX_SCORINGS)), 1)

    per_step = timing.step_seconds
    if config.train.eval_every:
        per_step += per_scoring / config.train.eval_every
        seconds_left -= per_scoring
    else:
        seconds_left -= per_scoring * scorings
        if facts.parent:  # It is scored too, before the first step.
            seconds_left -= per_scoring
    seconds_left = max(seconds_left, MIN_TRAINING_SHARE * budget)
    steps = min(max(int(seconds_left / per_step), 1), max_steps)

    reason = (
        f"A step takes {timing.step_seconds:.2g} s, so {config.train.minutes:g} minutes allow "
        f"{steps} steps, or {steps / timing.steps_per_epoch:.1f} epochs."
    )
    if steps == max_steps:
        reason += " More would only learn the rows by heart, so it ends early."
    yield Choice({"train.steps": steps}, reason, is_logged=True)
    if "dev" in held_out:
        reason = "Dev is scored as often as the time allows, and at most every second epoch."
        yield Choice({"train.eval_every": math.ceil(steps / scorings)}, reason)


def useful_steps(config: Config, facts: Facts, timing: Timing) -> int:
    """Returns the steps beyond which a model only learns its rows by heart."""
    steps = max(MAX_EPOCHS * timing.steps_per_epoch, _MIN_STEPS_OF_A_SMALL_FILE)
    is_wide = facts.profile.encoder(config).width > _MAX_WIDTH_OF_A_NARROW_ENCODER
    is_varied = config.data.varied_rows or config.data.letters
    if is_wide and facts.profile.has_few_sources and not is_varied:
        return steps // 2  # It learns so few rows sooner.
    return steps


def seconds_after_compiling(config: Config, facts: Facts, timing: Timing) -> float:
    """Returns the time for the steps and the scorings, or the least share that training gets."""
    lost = _seconds_lost_to_compiling(config, facts, timing) + _SECONDS_TO_FINISH
    seconds = _budget(config) - timing.spent_seconds - lost
    return max(seconds, MIN_TRAINING_SHARE * _budget(config))


def _budget(config: Config) -> float:
    """Returns the run's budget in seconds."""
    assert config.train.minutes
    return 60 * config.train.minutes


def _seconds_to_score(examples: int, config: Config, timing: Timing) -> float:
    assert config.train.batch_size
    scored = min(examples, config.data.eval_limit or examples)
    cost = _COST_OF_A_SCORED_EXAMPLE
    if is_any_order(config):
        assert config.data.max_target_length
        cost += _COST_OF_A_SLOT_IN_ANY_ORDER * config.data.max_target_length
    to_write = cost * timing.step_seconds / config.train.batch_size
    return scored * (to_write + _SECONDS_TO_COMPARE_AN_OUTPUT)


def _seconds_lost_to_compiling(config: Config, facts: Facts, timing: Timing) -> float:
    """Estimates by how much the other shapes and the scoring's programs delay the steps."""
    compilations = timing.shapes_left
    if facts.profile.held_out:
        compilations += _COMPILATIONS_FOR_SCORING * len(config.decode.strategies)
    share_of_cores = min(_CORES_OF_A_COMPILATION / facts.machine.cores, 1)
    # On many cores they run side by side, but a step may have to wait for one.
    return max(share_of_cores * compilations, min(compilations, 1)) * timing.compile_seconds


def _closing_seconds(config: Config, facts: Facts, timing: Timing) -> float:
    """Estimates the work that a run does once: scoring test, and the baselines."""
    assert config.train.batch_size
    held_out = facts.profile.held_out
    if not held_out:
        return 0.0
    test = _seconds_to_score(held_out.get("test", 0), config, timing)
    rows = config.train.batch_size * timing.steps_per_epoch
    lookups = _LOOKUP_SECONDS_PER_ROW * rows * len(held_out)
    return test + lookups


def bucket_count(config: Config, facts: Facts) -> int:
    """Returns how many shapes the batches may be padded to.

    Padding falls as 1 / count and compiling grows with the count, so the best count is a square
    root of the run's length.
    """
    train = config.train
    assert train.batch_size
    encoder = facts.profile.encoder(config)
    if train.minutes:
        seconds = _SECONDS_FOR_A_SHAPE + _SECONDS_FOR_A_SHAPE_PER_LAYER * encoder.layers
        count = round(math.sqrt(_budget(config) / seconds))
        max_count = facts.profile.training_rows(config) // (
            _MIN_STEPS_PER_BUCKET * train.batch_size
        )
        return max(min(count, max_count, MAX_BUCKETS), 1)
    examples = train.steps * train.batch_size if train.steps else train.epochs * facts.profile.rows
    count = int(math.sqrt(examples * encoder.width**2 / _WORK_OF_A_COMPILATION))
    # With one shape every row is padded to the longest, which only a tiny run can afford.
    min_count = MIN_BUCKETS if examples > _MAX_EXAMPLES_FOR_ONE_SHAPE else 1
    return min(max(count, min_count), MAX_BUCKETS)


def shape_delay(config: Config, facts: Facts) -> int:
    """Returns how many steps a run with minutes takes while one more shape is compiled."""
    if not (config.train.minutes and has_aids(config)):
        return 0
    return math.ceil(_STEPS_WHILE_A_SHAPE_COMPILES / facts.profile.encoder(config).width ** 2)
