"""From the arguments of a call to the options of the compiled loop, for one model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from jax import Array

from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding import strategies
from bison_jax.decoding.options import Options, checked_controls
from bison_jax.decoding.strategies import Given
from bison_jax.errors import UserError
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.bison import Bison
from bison_jax.tasks import TASKS
from bison_jax.text import template


def make_options(
    spec: ModelSpec, strategy: Given | None = None, batch_size: int | None = None, /, **given: Any
) -> Options:
    check_value("decode.batch_size", batch_size, name="batch_size")
    controls, special = checked_controls(given), spec.tokenizer.special
    slot_count, banned = spec.settings.max_target_length, {special.mask, special.pad, special.cls}
    unknown = spec.tokenizer.unknown
    # Where it can only have been copied, it is written as the source has it.
    is_only_copied = spec.settings.pointer and spec.vocabulary and unknown not in spec.vocabulary
    if not (TASKS[spec.settings.task].writes_unknown or unknown is None or is_only_copied):
        banned.add(unknown)
    options = Options(
        **controls,
        strategy=_strategy(spec, strategy),
        batch_size=int(batch_size) if batch_size else spec.settings.batch_size,
        special=special,
        banned=tuple(sorted(banned - {special.sep})),
        slot_ids=cast(Array, np.full(slot_count, special.mask, np.int32)),
        length=min(slot_count, controls.get("max_length", slot_count)),
    )
    if options.beams > 1 and options.strategy.only_slot is not strategies.leftmost:
        raise UserError("Beam search writes from left to right. Add the strategy left_to_right.")
    if options.no_repeat_ngram >= slot_count:
        options = replace(options, no_repeat_ngram=0)
    _check_min_length(options.min_length, options.length)
    if "template" in controls:
        return _for_templates(options, spec)
    if not _can_draft(spec, options):
        return replace(options, drafts=0)
    guide = cast(Array, spec.guide_table)
    return replace(options, guide=guide, chooses_drafts="drafts" not in controls)


def _can_draft(spec: ModelSpec, options: Options) -> bool:
    is_plain = options.beams == 1 and not options.strategy.needs_all_tokens
    return is_plain and spec.network.verifies_drafts


def unhonoured(
    spec: ModelSpec, options: Options, template_ids: Sequence[int] = ()
) -> Iterator[str]:
    """What of a request the model runs but cannot live up to, and how to train one that can."""
    size = spec.network.slots_per_block(len(options.slot_ids))
    cure = "For a model that can, train BiSon with --config.model.layout=full."
    if size == 1 and options.strategy.only_slot is not strategies.leftmost:
        yield f"This model writes from left to right, and cannot follow another strategy. {cure}"
    is_blank = np.array(template_ids) == options.special.mask
    blocks = np.arange(len(template_ids)) // size
    if is_blank.any() and (blocks[~is_blank] > blocks[is_blank][0]).any():
        unseen = "the words after it" if size == 1 else f"the words after its block of {size}"
        yield f"This model cannot look ahead from a template's blank to {unseen}. {cure}"


def _strategy(spec: ModelSpec, given: Given | None) -> strategies.Strategy:
    settings, network = spec.settings, spec.network
    # Opening somebody's model must never run code that its files name.
    if given is None and ":" in settings.strategy:
        raise UserError(
            f"This model was scored with the custom strategy {settings.strategy}, which is "
            "not imported unasked. Name it, or another one, with --strategy."
        )
    strategy = strategies.resolve(settings.strategy if given is None else given)
    if not isinstance(network, Bison) and strategy != strategies.STRATEGIES["left_to_right"]:
        raise UserError(f"A model of the kind {settings.kind} writes only left_to_right.")
    block_size = network.slots_per_block(settings.max_target_length)
    strategies.check(strategy, block_size, network.config.vocab_size)
    return strategy


def _for_templates(options: Options, spec: ModelSpec) -> Options:
    tokenizer, size = spec.tokenizer, spec.network.config.vocab_size
    return replace(
        options,
        min_length=options.length,  # A template sets the length, so no blank may end the output.
        # A blank is for a word, so it is not spent on a mark.
        banned=(*options.banned, *range(tokenizer.first_mark, size)),
        continuations=cast(Array, np.pad(tokenizer.continuations, (0, size - tokenizer.size))),
        first_slot_starts_word=not tokenizer.keeps_spelling,
        drafts=0,
    )


def read_template(spec: ModelSpec, given: Any, *, least: int, most: int) -> template.Template:
    """From a text with blanks, or from token ids."""
    special = spec.tokenizer.special
    if isinstance(given, str):
        found = template.parse(checked_text(given, "The template"), spec.tokenizer)
    else:
        ids = template.slot_ids(given, special.mask, spec.network.config.vocab_size)
        found = template.Template(ids, {})
    if special.sep in found.ids:
        raise UserError(f"A template ends by itself. Leave the closing token {special.sep} out.")
    if not 0 < len(found.ids) <= most:
        raise UserError(
            f"The template has {len(found.ids)} tokens, and this model writes from 1 to "
            f'{most}. Give one like "Do you _ _ in the UK?".'
        )
    _check_min_length(least, len(found.ids))
    return found


def _check_min_length(least: int, most: int) -> None:
    if least > most:
        raise UserError(
            f"min_length is {least}, but an output has at most {most} tokens here. Lower it."
        )
