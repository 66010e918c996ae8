"""A decode request holds the checked arguments of one call, and gives the search that serves it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import Array

from bison_jax.codec import Codec
from bison_jax.config import check_value
from bison_jax.data.files import checked_text
from bison_jax.decoding import strategies
from bison_jax.decoding.controls import MAX_INT32, Controls
from bison_jax.decoding.rules import Blanks, Rules, Sampling
from bison_jax.decoding.searches import SEARCHES, Search
from bison_jax.decoding.searches.deciding import Deciding
from bison_jax.decoding.searches.forced import Forced
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.decoding.strategies import StrategyLike
from bison_jax.errors import UserError
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.network import Network
from bison_jax.text import template

_MIN_TEMPERATURE = 1e-6
_FULL_LAYOUT_ADVICE = "For a model that can, train with --order any."


@dataclass(frozen=True)
class DecodeRequest:
    """This is what one call asks of the decoding loop."""

    controls: Controls
    uncover: Uncover  # the paper's search, on which the others build
    batch_size: int | None = None
    guide: Array | None = None  # the table that drafts are guessed from, if drafts are possible
    allowed_choices: Any = None  # with a decision head: which choices the lengths allow
    is_forced: bool = False  # whether the tokens are given, and only their scores are wanted
    retries_loops: bool = False  # whether an output that loops to its limit is written again

    @property
    def slot_count(self) -> int:
        return self.uncover.slot_count

    @property
    def max_length(self) -> int:
        return self.uncover.length

    @property
    def rules(self) -> Rules:
        return self.uncover.rules

    @property
    def has_templates(self) -> bool:
        return self.is_forced or self.controls.template is not None

    @property
    def writes_from_left(self) -> bool:
        return self.uncover.strategy.only_slot is strategies.leftmost

    def with_slots(self, slot_count: int) -> "DecodeRequest":
        """Returns the request for a program that has only this many slots."""
        rules = self.rules
        if rules.no_repeat_ngram >= slot_count:  # An n-gram of this length cannot occur twice.
            rules = replace(rules, no_repeat_ngram=0)
        length = min(self.max_length, slot_count)
        uncover = replace(self.uncover, rules=rules, slot_count=slot_count, length=length)
        return replace(self, uncover=uncover)

    def with_rules(self, **changes: Any) -> "DecodeRequest":
        rules = replace(self.rules, **changes)
        return replace(self, uncover=replace(self.uncover, rules=rules))

    def search(self, default_drafts: int) -> Search:
        """Returns the search that the compiled loop is to run."""
        search = self._search_for_tokens(default_drafts)
        if self.allowed_choices is None:
            return search
        return Deciding(search, self.rules, self.allowed_choices)

    def _search_for_tokens(self, default_drafts: int) -> Search:
        if self.is_forced:
            return Forced(self.uncover)
        controls = self.controls
        if controls.drafts is None:
            controls = replace(controls, drafts=default_drafts)
        for kind in SEARCHES:
            search = kind.for_call(self.uncover, controls, self.guide)
            if search is not None:
                return search
        return self.uncover


def make_request(
    codec: Codec,
    network: Network,
    guide: Array,
    strategy: StrategyLike | None,
    batch_size: int | None,
    arguments: Mapping[str, Any],  # the controls, as the user gave them
) -> DecodeRequest:
    """Checks the arguments of a call against a model, and returns them as a request."""
    check_value("decode.batch_size", batch_size, name="batch_size")
    controls = Controls.from_arguments(**arguments)
    settings = codec.settings
    slot_count = settings.max_target_length
    max_length = min(slot_count, controls.max_length or slot_count)
    _check_min_length(controls.min_length, max_length)

    uncover = Uncover(
        rules=_rules(codec, controls, max_length),
        length=max_length,
        strategy=_strategy(codec, network, strategy),
        slot_count=slot_count,
        block_size=network.slots_per_block(slot_count),
        vocab_size=codec.size,
    )
    strategies.check(uncover.strategy, uncover.block_size, codec.size)
    if controls.beams > 1 and uncover.strategy.only_slot is not strategies.leftmost:
        raise UserError("Beam search writes from left to right. Add the strategy left_to_right.")

    is_steered = controls.template is not None or uncover.strategy.needs_all_tokens
    allows_drafts = network.uncovers_token_by_token and not is_steered
    if controls.drafts and not (allows_drafts and controls.beams == 1):
        raise UserError(
            "Drafts need a model that writes token by token, and no beams, template or strategy "
            "of your own. Leave drafts out."
        )

    # A user who limits the length or the repeats has decided what becomes of a loop.
    limits_loops = max_length < slot_count or controls.no_repeat_ngram > 0
    return DecodeRequest(
        controls,
        uncover,
        batch_size=int(batch_size) if batch_size else settings.batch_size,
        guide=guide if allows_drafts else None,
        allowed_choices=_allowed_choices(codec, controls.min_length, max_length),
        retries_loops=LAYOUTS[settings.layout].retries_loops and not limits_loops,
    )


def strategy_names(codec: Codec, network: Network) -> list[str]:
    """Returns the names of the strategies that a model can follow."""
    if network.slots_per_block(codec.settings.max_target_length) > 1:
        return list(strategies.STRATEGIES)
    return ["left_to_right"]


def read_template(codec: Codec, request: DecodeRequest, given: Any) -> template.Template:
    """Reads and checks a template, which is a text with blanks or a list of token ids."""
    special = codec.special
    if codec.field_tokens:
        raise UserError(
            "This model writes records field by field, so it cannot fill a template. For one that "
            "spells its JSON out, train with --config.data.records=false."
        )
    if isinstance(given, str):
        parsed = codec.template_of(checked_text(given, "The template"))
    else:
        parsed = template.Template(template.slot_ids(given, special.mask, codec.size), {}, True)
    if special.sep in parsed.ids:
        raise UserError(f"A template ends by itself. Leave the closing token {special.sep} out.")
    if not 0 < len(parsed.ids) <= request.max_length:
        raise UserError(
            f"The template has {len(parsed.ids)} tokens, and this model writes from 1 to "
            f'{request.max_length}. Give one like "Do you _ _ in the UK?".'
        )
    _check_min_length(request.controls.min_length, len(parsed.ids))
    _check_blanks(parsed.ids, special.mask, request.uncover.block_size)
    return parsed


def _check_blanks(template_ids: Sequence[int], placeholder: int, block_size: int) -> None:
    """Refuses a template with words that one of its blanks could not see."""
    is_blank = np.array(template_ids) == placeholder
    if not is_blank.any():
        return
    blocks = np.arange(len(template_ids)) // block_size
    first_blank_block = blocks[is_blank][0]
    if (blocks[~is_blank] > first_blank_block).any():
        place = "it" if block_size == 1 else f"its block of {block_size}"
        raise UserError(
            f"This model cannot look ahead from a template's blank to the words after {place}. "
            f"End the template with its blanks. {_FULL_LAYOUT_ADVICE}"
        )


def _rules(codec: Codec, controls: Controls, max_length: int) -> Rules:
    temperature = max(controls.temperature or 1.0, _MIN_TEMPERATURE)
    sampling = Sampling(temperature, controls.top_k or MAX_INT32, controls.top_p or 1.0)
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
        min_length=max_length,  # A template sets the length, so no blank may end the output.
        # A blank is for a word, so it is not spent on a mark.
        banned=(*rules.banned, *range(tokenizer.first_mark, codec.size)),
        blanks=Blanks(continuations, first_starts_word=not tokenizer.keeps_spelling),
    )


def _strategy(codec: Codec, network: Network, given: StrategyLike | None) -> strategies.Strategy:
    settings = codec.settings
    # Opening somebody's model must never run code that its files name.
    if given is None and ":" in settings.strategy:
        raise UserError(
            f"This model was scored with the custom strategy {settings.strategy}, which is "
            "not imported unasked. Name it, or another one, with --strategy."
        )
    strategy = strategies.resolve(settings.strategy if given is None else given)
    if not network.has_placeholders and strategy != strategies.STRATEGIES["left_to_right"]:
        raise UserError(f"A model of the kind {settings.kind} writes only left_to_right.")
    has_one_order = len(strategy_names(codec, network)) == 1
    if has_one_order and strategy.only_slot is not strategies.leftmost:
        raise UserError(
            "This model writes from left to right, and can follow no other order. "
            + _FULL_LAYOUT_ADVICE
        )
    return strategy


def _allowed_choices(codec: Codec, min_length: int, max_length: int) -> np.ndarray | None:
    """Returns whether each choice is allowed: first to write, and then each fixed answer."""
    if not codec.answers:
        return None
    answer_fits = [min_length <= len(ids) <= max_length for ids in codec.answer_tokens]
    return np.array([True, *answer_fits])


def _check_min_length(min_length: int, max_length: int) -> None:
    if min_length > max_length:
        raise UserError(
            f"min_length is {min_length}, but an output has at most {max_length} tokens here. "
            "Lower it."
        )
