"""These rules choose what a token is, and how many of them a source and an output may have."""

import math
from collections.abc import Iterator

from bison_jax.codec import codec_class
from bison_jax.config import Config, with_values
from bison_jax.errors import UserError
from bison_jax.method.layouts import LAYOUTS
from bison_jax.tasks import TASKS
from bison_jax.training.choosing.basics import STREAM, has_aids, is_any_order, is_one_stream
from bison_jax.training.choosing.facts import Facts
from bison_jax.training.choosing.recipe import Choice
from bison_jax.training.start import effective_settings

_MAX_CHARACTERS_FOR_LETTERS = 48
_MAX_SOURCE_WORDS_FOR_LETTERS = 3
_MAX_CHARACTERS_FOR_SYMBOLS = 400
# Phrases save only a few hundredths of prose, which is the worse for them.
_MIN_PHRASE_SAVING = 0.2
_SHARE_OF_FAR_SLOTS = 0.1
_SLOT_STEP = 8
_MIN_SLOTS = 2  # a token and [SEP]
_MIN_SOURCE_LENGTH = 3  # [CLS], a token and [SEP]


def chat_parts(config: Config, facts: Facts) -> Iterator[Choice]:
    reason = "Of a chat, the model reads the parts that its training sources have."
    yield Choice({"data.chat": facts.profile.texts.chat_parts}, reason)


def records(config: Config, facts: Facts) -> Iterator[Choice]:
    if facts.parent and config.data.records != facts.parent.records:
        raise UserError("A child writes records only if its parent did. Unset data.records.")
    if config.data.records and not can_write_records(config):
        raise UserError(
            "Records need one stream, forms and the pointer, without model.decisions. Leave those "
            "keys as they were, or train a new model with --config.data.records=false."
        )
    if config.data.records is not None:
        return
    if can_write_records(config) and facts.profile.texts.record_share > 0.5:
        reason = "The targets are records, so the model writes their fields, and code the JSON."
        yield Choice({"data.records": True}, reason, is_logged=True)
    else:
        yield Choice({"data.records": False}, "The targets are written as text.")


def can_write_records(config: Config) -> bool:
    settings = effective_settings(with_values(config, {"data.records": False}))
    has_forms = codec_class(settings).has_forms
    is_default_recipe = settings.kind == "bison" and settings.pointer and not settings.decisions
    return has_forms and is_default_recipe and is_one_stream(config) and _is_of_pairs(config)


def _is_of_pairs(config: Config) -> bool:
    return TASKS[config.data.task].is_of_pairs


def letters(config: Config, facts: Facts) -> Iterator[Choice]:
    if config.data.letters is not None:
        return
    may_have_letters = _may_add_tokens(config) and not config.data.records
    texts = facts.profile.texts
    fits_in_letters = texts.long_characters <= _MAX_CHARACTERS_FOR_SYMBOLS
    if may_have_letters and texts.are_of_few_symbols and fits_in_letters:
        reason = "The texts are made of a few symbols, so each is a token."
        yield Choice({"data.letters": True}, reason, is_logged=True)
    elif may_have_letters and _suits_letters(config, facts):
        reason = "Each letter is a token, which suits short texts from which little is copied."
        yield Choice({"data.letters": True}, reason, is_logged=True)
    else:
        yield Choice({"data.letters": False}, "The texts are read in the encoder's word pieces.")


def _suits_letters(config: Config, facts: Facts) -> bool:
    """Tells whether a few words become a short text that is neither a copy nor a label."""
    texts = facts.profile.texts
    return (
        texts.long_characters <= _MAX_CHARACTERS_FOR_LETTERS
        and texts.median_source_words <= _MAX_SOURCE_WORDS_FOR_LETTERS
        and texts.distinct_target_share >= 0.5
        and facts.profile.tokens(config).uncopied_share > 0.5
    )


def phrases(config: Config, facts: Facts) -> Iterator[Choice]:
    if config.data.phrases is not None:
        return
    saving = 0.0
    if _may_add_tokens(config) and not config.data.records:
        with_phrases = with_values(config, {"data.phrases": True})
        saving = facts.profile.tokens(with_phrases).phrase_saving
    if saving >= _MIN_PHRASE_SAVING:
        reason = f"The targets have fixed parts. As one token each, those save {saving:.0%}."
        yield Choice({"data.phrases": True}, reason, is_logged=True)
    else:
        yield Choice({"data.phrases": False}, "No fixed parts of the targets become tokens.")


def varied_rows(config: Config, facts: Facts) -> Iterator[Choice]:
    if config.data.records:
        is_varied = facts.profile.has_few_sources
    else:
        keeps_much = config.data.letters or facts.profile.texts.targets_are_edits
        is_varied = bool(keeps_much) and _is_of_words(config, facts)
    if is_varied:
        reason = "The targets keep much of their sources, so training varies what they keep."
        yield Choice({"data.varied_rows": True}, reason)
    else:
        yield Choice({"data.varied_rows": False}, "The rows are trained on as they are.")


def character_pointer(config: Config, facts: Facts) -> Iterator[Choice]:
    is_editing = _is_of_words(config, facts) and facts.profile.texts.targets_are_edits
    can_point = config.model.pointer and config.model.pretrained and not config.data.letters
    if is_editing and can_point and facts.profile.has_few_sources:
        reason = "Few rows show few of the words to replace, so the model sees their characters."
        yield Choice({"model.character_pointer": True}, reason)
    else:
        yield Choice({"model.character_pointer": False}, "The model sees each token as a whole.")


def _is_of_words(config: Config, facts: Facts) -> bool:
    """Tells whether the default recipe writes plain text, and no records, decisions or symbols."""
    is_text = _may_add_tokens(config) and not (config.data.records or config.model.decisions)
    return is_text and not facts.profile.texts.are_of_few_symbols


def pointer(config: Config, facts: Facts) -> Iterator[Choice]:
    # The pointer has no unset value, so a user who sets the other key of any order keeps it.
    if not is_any_order(config) or config.placeholders.far_share is not None:
        return
    is_of_symbols = config.data.letters and facts.profile.texts.are_of_few_symbols
    if is_of_symbols and not (facts.parent and facts.parent.pointer):
        reason = "Among so few symbols a copy would lose its place, so the model has no pointer."
        yield Choice({"model.pointer": False}, reason)


def far_slots(config: Config, facts: Facts) -> Iterator[Choice]:
    if not is_any_order(config):
        return
    if config.data.letters and facts.profile.texts.targets_have_fixed_places:
        reason = "Each token has a fixed place, so every placeholder carries a loss."
        yield Choice({"placeholders.far_share": 1.0}, reason)
    else:
        reason = (
            "What stands far from any written token depends on how long the gap before it turns "
            "out. That noise would drown all else, so few such placeholders carry a loss."
        )
        yield Choice({"placeholders.far_share": _SHARE_OF_FAR_SLOTS}, reason)


def _may_add_tokens(config: Config) -> bool:
    """Tells whether letters and phrases are open to a run: the default recipe on a user's pairs."""
    has_forms = codec_class(effective_settings(config)).has_forms
    return has_forms and has_aids(config) and _is_of_pairs(config)


def length_limits(config: Config, facts: Facts) -> Iterator[Choice]:
    positions = facts.profile.encoder(config).positions
    if is_any_order(config):
        slot_count = _slots_for_the_targets(config, facts, room=positions)
        values = {"data.max_source_length": positions, "data.max_target_length": slot_count}
        yield Choice(values, "Every slot costs time, so there are only as many as targets need.")
        return
    if not LAYOUTS[effective_settings(config).layout].shares_positions:
        values = {"data.max_source_length": positions, "data.max_target_length": positions}
        yield Choice(values, "A source and an output may each fill the encoder's positions.")
        return
    room = positions - (config.data.max_source_length or positions // 2)
    slot_count = config.data.max_target_length or _slots_for_the_targets(config, facts, room)
    source_limit = max(positions - slot_count, _MIN_SOURCE_LENGTH)
    values = {"data.max_source_length": source_limit, "data.max_target_length": slot_count}
    reason = "The slots have room for the targets, and the source gets the other positions."
    yield Choice(values, reason)


def _slots_for_the_targets(config: Config, facts: Facts, room: int) -> int:
    percentage = LAYOUTS[effective_settings(config).layout].fitted_percentage
    needed = facts.profile.tokens(config).target_length_at(percentage) + 1  # for [SEP]
    if facts.parent and facts.parent.layout != STREAM:
        needed = max(needed, facts.parent.max_target_length)
    rounded_up = math.ceil(needed / _SLOT_STEP) * _SLOT_STEP
    return max(min(rounded_up, room), _MIN_SLOTS)
