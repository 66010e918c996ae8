"""These rules choose the encoder that `model.name=auto` stands for, and what suits it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bison_jax.config import AUTO, BERT_BASE, Config, with_values
from bison_jax.runtime.devices import length_step
from bison_jax.tasks import TASKS
from bison_jax.training.choosing import folds, steps, tokens
from bison_jax.training.choosing.basics import has_aids, is_any_order
from bison_jax.training.choosing.facts import Facts
from bison_jax.training.choosing.recipe import Choice, apply


class Encoder(NamedTuple):
    name: str
    width: int
    layers: int
    slot_layers: int  # the top ones, which the slots go through in one stream


SMALL_BERT = "google/bert_uncased_L-2_H-128_A-2"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL_MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_E5 = "intfloat/e5-small-v2"
_XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
_MODERNBERT = "answerdotai/ModernBERT-base"

_SENTENCE_WIDTH = 384  # of MiniLM and e5
# These two are for records and for few rows, where what an encoder knows counts most.
_DEEP_SENTENCE_ENCODERS = (
    Encoder(_E5, width=384, layers=12, slot_layers=2),
    Encoder(_MULTILINGUAL_MINILM, width=384, layers=12, slot_layers=2),
)

# For each kind of text, from the cheapest up. The very first one's tokeniser tells the kind.
ENCODERS = {
    "English": (
        Encoder(SMALL_BERT, width=128, layers=2, slot_layers=2),
        Encoder(_MINILM, width=384, layers=3, slot_layers=1),
        Encoder(_MINILM, width=384, layers=6, slot_layers=2),
        _DEEP_SENTENCE_ENCODERS[0],
        Encoder(BERT_BASE, width=768, layers=12, slot_layers=12),
    ),
    "not English": (
        Encoder(_MULTILINGUAL_MINILM, width=384, layers=2, slot_layers=2),
        Encoder(_MULTILINGUAL_MINILM, width=384, layers=6, slot_layers=2),
        _DEEP_SENTENCE_ENCODERS[1],
        Encoder(_XLM_ROBERTA, width=768, layers=12, slot_layers=12),
    ),
    "long": (
        Encoder(_MODERNBERT, width=768, layers=2, slot_layers=2),
        Encoder(_MODERNBERT, width=768, layers=22, slot_layers=22),
    ),
}
_BERT_MAX_TOKENS = 510

# An encoder is worth choosing if it can see this many epochs, within these bounds on the examples.
_ENOUGH_EPOCHS = 10
_MIN_EXAMPLES = 2_500
_MAX_EXAMPLES = 20_000
# Pretraining helps little with letters, or with targets that have many tokens of their own. There
# a small encoder that sees more examples does better.
_EXAMPLES_FACTOR_FOR_LETTERS = 5
_MANY_UNCOPIED_TOKENS = 8
_MAX_EXAMPLES_FOR_UNCOPIED = 500_000
# It helps most where a source is put in other words. There one epoch, within these, is enough.
_MIN_EXAMPLES_FOR_REWORDING = 3_000
_MAX_EXAMPLES_FOR_REWORDING = 8_000
_MIN_WORDS_OF_A_SENTENCE = 5
_EXAMPLES_FACTOR_FOR_ANY_ORDER = 2  # An example teaches only some of its tokens.
_MIN_SLOT_LAYERS_IN_ANY_ORDER = 2  # The slots must also work out what the others hold.
_PERCENTAGE_WITHIN_THE_SLOTS = 99.5

_USABLE_SHARE_OF_PEAK = 0.4
_SPEEDUP_OF_A_STEP_IN_BFLOAT16 = 1.3
_OVERHEAD_SECONDS = 75  # to start, compile and score
# A layer has 12 x width² weights, and each costs 6 operations a token, forwards and backwards.
_OPERATIONS_PER_SQUARED_WIDTH = 72

_EPOCHS_THAT_NEED_DROPOUT = 8
_DROPOUT = 0.1
# A larger batch has less noise, and shares the optimiser's work among more examples.
_LARGER_BATCH_SIZES = (32, 64)
_MIN_STEPS_WITH_LARGER_BATCH = 4_000


def encoder(config: Config, facts: Facts) -> Iterator[Choice]:
    """Chooses the largest encoder that the machine can show enough examples in the time."""
    if config.model.name != AUTO or facts.parent:
        return
    is_default_recipe = config.model.kind == "bison" and TASKS[config.data.task].is_of_pairs
    if not is_default_recipe or config.model.layers or config.model.revision:
        yield Choice({"model.name": BERT_BASE}, "This is the encoder of the paper.")
        return

    trial = _with_the_smallest(config, facts)
    kind = _kind_of_text(trial, facts)
    candidates = ENCODERS[kind]
    minutes = config.train.minutes
    if not minutes:
        if facts.machine.platform == "cpu":
            why = "the quickest, as this is a CPU and train.minutes is unset"
            yield _choice_of(candidates[0], why, kind, trial)
        else:
            yield _choice_of(candidates[-1], "the largest, as this is an accelerator", kind, trial)
        return

    candidates = tuple(_worth_trying(candidates, trial, facts))
    enough = _enough_examples(trial, facts, kind)
    if is_any_order(trial):
        enough *= _EXAMPLES_FACTOR_FOR_ANY_ORDER
    # The timing may yet allow more folds, and must not change the encoder that was timed.
    models = folds.work_factor(folds.fewest_folds(facts)) if config.train.folds else 1
    seen = {each: _examples_in_time(each, minutes, trial, facts) / models for each in candidates}
    fast_enough = [candidate for candidate in candidates if seen[candidate] >= enough]
    if fast_enough:
        chosen = fast_enough[-1]
        why = f"the largest that can see {enough:,} examples in {minutes:g} minutes here"
    else:
        chosen = candidates[0]
        why = f"the quickest in {minutes:g} minutes here"
    yield _choice_of(chosen, why, kind, trial)
    yield from _dropout_for_many_epochs(seen[chosen], facts)
    yield from _larger_batch(config, chosen, seen[chosen], facts)


def _worth_trying(candidates: Sequence[Encoder], trial: Config, facts: Facts) -> list[Encoder]:
    """Leaves out the encoders that would gain nothing on these rows for the time that they take."""
    if facts.profile.has_few_sources:  # A wider encoder learns them no better.
        return [each for each in candidates if each.width <= _SENTENCE_WIDTH] or list(candidates)
    if trial.data.records:
        return list(candidates)
    return [each for each in candidates if each not in _DEEP_SENTENCE_ENCODERS]


def _with_the_smallest(config: Config, facts: Facts) -> Config:
    """Returns the config as it would be with the smallest encoder, whose tokens are counted."""
    trial = with_values(config, {"model.name": ENCODERS["English"][0].name})
    for rule in (tokens.records, tokens.letters, tokens.phrases):
        for choice in rule(trial, facts):
            trial, _ = apply(choice, trial)
    return trial


def _kind_of_text(trial: Config, facts: Facts) -> str:
    measured = facts.profile.tokens(trial)
    if not (trial.data.letters or measured.is_english):
        return "not English"
    data = trial.data
    may_cut = data.max_source_length or data.max_target_length or data.cut != "nothing"
    if measured.long_length > _BERT_MAX_TOKENS and not may_cut:
        return "long"
    return "English"


def _enough_examples(trial: Config, facts: Facts, kind: str) -> int:
    """Returns how many examples an encoder must see to be worth choosing."""
    profile = facts.profile
    in_enough_epochs = max(_ENOUGH_EPOCHS * profile.rows, _MIN_EXAMPLES)
    if trial.data.letters:
        return _EXAMPLES_FACTOR_FOR_LETTERS * min(in_enough_epochs, _MAX_EXAMPLES)
    if profile.tokens(trial).uncopied_per_target > _MANY_UNCOPIED_TOKENS:
        return min(in_enough_epochs, _MAX_EXAMPLES_FOR_UNCOPIED)
    is_rewording = (
        kind == "English"
        and not (trial.data.phrases or trial.data.records)
        and profile.texts.median_target_words >= _MIN_WORDS_OF_A_SENTENCE
        and not profile.texts.targets_are_edits
    )
    if is_rewording:
        return min(max(profile.rows, _MIN_EXAMPLES_FOR_REWORDING), _MAX_EXAMPLES_FOR_REWORDING)
    return min(in_enough_epochs, _MAX_EXAMPLES)


def _examples_in_time(candidate: Encoder, minutes: float, trial: Config, facts: Facts) -> float:
    """Estimates how many examples the machine can train this encoder on."""
    seconds = max(60 * minutes - _OVERHEAD_SECONDS, 60 * minutes * steps.MIN_TRAINING_SHARE)
    operations = seconds * _USABLE_SHARE_OF_PEAK * facts.machine.peak_operations
    if steps.gains_by_bfloat16(trial, facts.machine):
        operations *= _SPEEDUP_OF_A_STEP_IN_BFLOAT16
    source_length, target_length = _padded_lengths(trial, facts)
    # Where the slots cannot skip layers, reckon with the block layout, which holds each slot twice.
    slot_layers = _slot_layers(candidate, trial) or 2 * candidate.layers
    token_layers = candidate.layers * source_length + slot_layers * target_length
    return operations / (_OPERATIONS_PER_SQUARED_WIDTH * candidate.width**2 * token_layers)


def _padded_lengths(trial: Config, facts: Facts) -> tuple[float, float]:
    """Returns the mean tokens of a source and of a target, with what the device pads them by."""
    source_length, target_length = facts.profile.tokens(trial).mean_lengths
    if is_any_order(trial):  # Every example has all the slots.
        target_length = facts.profile.tokens(trial).target_length_at(_PERCENTAGE_WITHIN_THE_SLOTS)
    step = length_step(facts.machine.platform, has_aids(trial))
    padding = (step - 1) / 2
    if has_aids(trial):
        return source_length + padding, target_length + padding
    return max(source_length + padding, step - target_length), target_length


def _slot_layers(candidate: Encoder, config: Config) -> int | None:
    """Returns the layers that the slots go through, if the layout lets them skip any."""
    if is_any_order(config):
        return max(candidate.slot_layers, _MIN_SLOT_LAYERS_IN_ANY_ORDER)
    return candidate.slot_layers if has_aids(config) else None


def _choice_of(chosen: Encoder, why: str, kind: str, trial: Config) -> Choice:
    slot_layers = _slot_layers(chosen, trial)
    if slot_layers == chosen.layers:
        slot_layers = None
    slot_layers = trial.model.slot_layers or slot_layers
    depth = f"{chosen.layers} layers"
    if slot_layers:
        depth += f", the top {slot_layers} for the output"
    reason = f"The encoder is {chosen.name} with {depth}: {why}."
    if not trial.data.letters:
        reason = f"The texts are {kind}. {reason}"
    values = {
        "model.name": chosen.name,
        "model.layers": chosen.layers,
        "model.slot_layers": slot_layers,
    }
    return Choice(values, reason, is_logged=True)


def _dropout_for_many_epochs(examples_seen: float, facts: Facts) -> Iterator[Choice]:
    if examples_seen > _EPOCHS_THAT_NEED_DROPOUT * facts.profile.rows:
        reason = "It will see each row many times, so it trains with dropout."
        yield Choice({"model.dropout": _DROPOUT}, reason, is_logged=True)


def _larger_batch(
    config: Config, chosen: Encoder, examples_seen: float, facts: Facts
) -> Iterator[Choice]:
    # The two keys belong together, so a user who sets one keeps the usual value of the other.
    if config.train.batch_size is not None or config.train.learning_rate is not None:
        return
    rows = facts.profile.rows
    usual_size = steps.usual_batch_size(rows, facts.machine)
    max_size = min(examples_seen, steps.MAX_EPOCHS * rows) / _MIN_STEPS_WITH_LARGER_BATCH
    sizes = [size for size in _LARGER_BATCH_SIZES if usual_size < size <= max_size]
    if not sizes:
        return
    size = max(sizes)
    usual_rate = steps.usual_rate(chosen.width, chosen.layers, config.model.lora_rank)
    rate = steps.to_two_digits(usual_rate * (size / usual_size) ** 0.5)
    reason = f"It has time for many steps, so they have {size} examples each."
    yield Choice({"train.batch_size": size, "train.learning_rate": rate}, reason, is_logged=True)


def revision(config: Config, facts: Facts) -> Iterator[Choice]:
    commit = facts.profile.encoder(config).commit
    reason = "A resumed run reads the same files again, whatever the hub has by then."
    yield Choice({"model.revision": commit}, reason)


def no_dropout(config: Config, facts: Facts) -> Iterator[Choice]:
    yield Choice({"model.dropout": 0.0}, "Dropout pays only in a run that is known to be long.")
