"""From the arguments of a call to the search that the compiled loop runs, for one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from jax import Array

from bison_jax.codec import Codec
from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding import strategies
from bison_jax.decoding.controls import LARGEST, Controls
from bison_jax.decoding.rules import Blanks, Rules, Sampling
from bison_jax.decoding.searches import SEARCHES, Search
from bison_jax.decoding.searches.deciding import Deciding
from bison_jax.decoding.searches.forced import Forced
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.decoding.strategies import Given
from bison_jax.errors import UserError
from bison_jax.method.layouts import LAYOUTS
from bison_jax.text import template

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

_COLDEST = 1e-6  # as a temperature
_SECOND_TRY_NGRAM = 4
_FULL_LAYOUT = "For a model that can, train BiSon with --config.model.layout=full."


@dataclass(frozen=True)
class Demand:
    """What one call asks of the loop."""

    controls: Controls
    plain: Uncover
    batch_size: int | None = None
    guide: Array | None = None  # where drafts are possible
    fits: Any = None  # with a decision head, the choices that the lengths allow
    is_forced: bool = False  # to follow given targets
    tries_again: bool = False  # with a ban on repeats, where an output loops to its limit

    def within(self, slots: int) -> "Demand":
        """For a program with only so many slots."""
        plain, size = self.plain, self.plain.rules.no_repeat_ngram
        rules = replace(plain.rules, no_repeat_ngram=size if size < slots else 0)
        plain = replace(plain, rules=rules, slot_count=slots, length=min(plain.length, slots))
        return replace(self, plain=plain)

    def without_repeats(self, slots: int) -> "Demand":
        rules = replace(self.plain.rules, no_repeat_ngram=_SECOND_TRY_NGRAM)
        plain = replace(self.plain, rules=rules)
        return replace(self, plain=plain, tries_again=False).within(slots)

    def search(self, usual_drafts: int) -> Search:
        controls = self.controls
        if controls.drafts is None:
            controls = replace(controls, drafts=usual_drafts)
        offered = (kind.of(self.plain, controls, self.guide) for kind in SEARCHES)
        search = Forced(self.plain) if self.is_forced else next(filter(None, offered), self.plain)
        return search if self.fits is None else Deciding(search, self.plain.rules, self.fits)

    @property
    def has_templates(self) -> bool:
        return self.is_forced or self.controls.template is not None


def demand_for(
    model: "Model", strategy: Given | None = None, batch_size: int | None = None, /, **given: Any
) -> Demand:
    check_value("decode.batch_size", batch_size, name="batch_size")
    controls, codec, slot_count = (
        Controls.of(**given),
        model.codec,
        model.settings.max_target_length,
    )
    length = min(slot_count, controls.max_length or slot_count)
    _check_min_length(controls.min_length, length)
    plain = Uncover(
        rules=_rules(codec, controls, length),
        length=length,
        strategy=_strategy(model, strategy),
        slot_count=slot_count,
        block_size=model.network.slots_per_block(slot_count),
        vocab_size=codec.size,
    )
    strategies.check(plain.strategy, plain.block_size, codec.size)
    if controls.beams > 1 and plain.strategy.only_slot is not strategies.leftmost:
        raise UserError("Beam search writes from left to right. Add the strategy left_to_right.")
    is_plain = controls.template is None and not plain.strategy.needs_all_tokens
    has_drafts = is_plain and model.network.verifies_drafts
    if controls.drafts and not (has_drafts and controls.beams == 1):
        raise UserError(
            "Drafts need a model that writes token by token, and no beams, template or strategy "
            "of your own. Leave drafts out."
        )
    fits = [controls.min_length <= len(ids) <= length for ids in codec.answer_tokens]
    return Demand(
        controls,
        plain,
        batch_size=int(batch_size) if batch_size else model.settings.batch_size,
        guide=model.guide_table if has_drafts else None,
        fits=np.array([True, *fits]) if fits else None,
        # The paper's models, and those of earlier formats, write what they write.
        tries_again=LAYOUTS[model.settings.layout].is_one_stream
        and length == slot_count
        and not controls.no_repeat_ngram,
    )


def _check_blanks(plain: Uncover, template_ids: Sequence[int]) -> None:
    size, is_blank = plain.block_size, np.array(template_ids) == plain.rules.special.mask
    blocks = np.arange(len(template_ids)) // size
    if is_blank.any() and (blocks[~is_blank] > blocks[is_blank][0]).any():
        unseen = "the words after it" if size == 1 else f"the words after its block of {size}"
        raise UserError(
            f"This model cannot look ahead from a template's blank to {unseen}. End the template "
            f"with its blanks. {_FULL_LAYOUT}"
        )


def read_template(codec: Codec, demand: Demand, given: Any) -> template.Template:
    """From a text with blanks, or from token ids."""
    special, most = codec.special, demand.plain.length
    if isinstance(given, str):
        found = codec.template_of(checked_text(given, "The template"))
    else:
        found = template.Template(template.slot_ids(given, special.mask, codec.size), {}, True)
    if special.sep in found.ids:
        raise UserError(f"A template ends by itself. Leave the closing token {special.sep} out.")
    if not 0 < len(found.ids) <= most:
        raise UserError(
            f"The template has {len(found.ids)} tokens, and this model writes from 1 to "
            f'{most}. Give one like "Do you _ _ in the UK?".'
        )
    _check_min_length(demand.controls.min_length, len(found.ids))
    _check_blanks(demand.plain, found.ids)
    return found


def _rules(codec: Codec, controls: Controls, length: int) -> Rules:
    temperature = max(controls.temperature or 1.0, _COLDEST)
    sampling = Sampling(temperature, controls.top_k or LARGEST, controls.top_p or 1.0)
    rules = Rules(
        special=codec.special,
        banned=codec.banned,
        no_repeat_ngram=controls.no_repeat_ngram,
        min_length=controls.min_length,
        sampling=sampling if controls.is_sampling else None,
    )
    if controls.template is None:
        return rules
    tokenizer = codec.tokenizer
    continuations: Any = np.pad(tokenizer.continuations, (0, codec.size - tokenizer.size))
    return replace(
        rules,
        min_length=length,  # A template sets the length, so no blank may end the output.
        # A blank is for a word, so it is not spent on a mark.
        banned=(*rules.banned, *range(tokenizer.first_mark, codec.size)),
        blanks=Blanks(continuations, first_starts_word=not tokenizer.keeps_spelling),
    )


def _strategy(model: "Model", given: Given | None) -> strategies.Strategy:
    settings = model.settings
    # Opening somebody's model must never run code that its files name.
    if given is None and ":" in settings.strategy:
        raise UserError(
            f"This model was scored with the custom strategy {settings.strategy}, which is "
            "not imported unasked. Name it, or another one, with --strategy."
        )
    strategy = strategies.resolve(settings.strategy if given is None else given)
    if not model.network.has_placeholders and strategy != strategies.STRATEGIES["left_to_right"]:
        raise UserError(f"A model of the kind {settings.kind} writes only left_to_right.")
    if len(model.strategies) == 1 and strategy.only_slot is not strategies.leftmost:
        if given is None:  # An earlier release saved such a default, and wrote from the left.
            return strategies.STRATEGIES["left_to_right"]
        raise UserError(
            f"This model writes from left to right, and can follow no other order. {_FULL_LAYOUT}"
        )
    return strategy


def _check_min_length(least: int, most: int) -> None:
    if least > most:
        raise UserError(
            f"min_length is {least}, but an output has at most {most} tokens here. Lower it."
        )
