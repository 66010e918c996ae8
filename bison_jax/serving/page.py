"""Answers what page.js asks of the server. None of it is a public interface."""

import math
from typing import NamedTuple

from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.serving.bodies import JsonObject
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import SourceText

_WHITE_SPACE_SIGNS = str.maketrans({" ": "␣", "\n": "↵", "\r": "↵", "\t": "⇥"})
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_REPLACEMENT_CHARACTER = "\ufffd"  # what the bytes of an incomplete character decode to
_PARTIAL_CHARACTER_LABEL = "…"
_SPECIAL_TOKENS_PER_SOURCE = 2  # one before the text, and one after it
_SHARE_DIGITS = 3


class _SourceSegment(NamedTuple):
    """Holds a stretch of the source's text, which the page can light up as one."""

    text: str
    positions: list[int]  # of its tokens in the encoded source; none for a gap between tokens


def describe_model(model: Model, name: str) -> JsonObject:
    settings = model.settings
    task = model.codec.task
    return {
        "name": name,
        "task": task.title,
        "strategies": model.strategies,
        "strategy": settings.strategy,
        "examples": task.example_replies,
        "columns": settings.source_columns if task.is_of_pairs else [],
        "target": settings.target_column,
        "edits": model.codec.statistics.split_above > 0,
    }


def next_turn(model: Model, replies: list[str]) -> JsonObject:
    """Replays a conversation, and says whose turn it is.

    The answer has a `source` if it is the model's turn, and a `prompt` if it is the user's. It is
    empty if the conversation has ended.
    """
    columns = model.settings.source_columns
    conversation = model.codec.task.conversation(columns)
    turn = next(conversation)
    try:
        for reply in replies:
            turn = conversation.send(reply)
    except StopIteration:
        return {}
    if isinstance(turn, SourceText):
        return {"source": turn}

    # Any of several columns may be empty, as long as one is not.
    more_columns_follow = len(replies) < len(columns) - 1
    another_column_has_text = len(columns) > 1 and any(replies)
    is_optional = "may be empty" in turn or more_columns_follow or another_column_has_text
    return {"prompt": turn, "optional": is_optional}


async def explain(engine: Engine, source: str, controls: JsonObject) -> JsonObject:
    """Generates one output, and says what each of its tokens drew on in the source."""
    (generations,) = await engine.generate([source], controls)
    generation = generations[0]

    labels = _token_labels(engine.model, generation)
    tokens: list[JsonObject] = [
        {"label": label, "step": step, "probability": math.exp(log_prob), "shares": []}
        for label, step, log_prob in zip(
            labels, generation.order, generation.log_probs, strict=True
        )
    ]
    # There are no attributions for a baseline, or for a source that was read in pieces.
    attributions = await engine.sources_of(generation)
    for token, (is_copied, shares) in zip(tokens, attributions, strict=False):
        token["copied"] = is_copied
        token["shares"] = [round(share, _SHARE_DIGITS) for share in shares.tolist()]

    return {
        "output": generation.text,
        "tokens": tokens,
        "source": _source_segments(engine.model, generation.source),
        "finished": generation.finished,
        "p_correct": generation.p_correct,
        "warnings": _warnings(generation),
    }


def _warnings(generation: Generation) -> list[str]:
    warnings = []
    if generation.truncated:
        warnings.append("The source is longer than the model can read, and was cut.")
    if generation.error:
        warnings.append(generation.error)
    elif not generation.finished:
        warnings.append("The output is unfinished: it reached a limit before the model ended it.")
    return warnings


def _token_labels(model: Model, generation: Generation) -> list[str]:
    """Labels each token with the text that it adds to the output. White space becomes a sign."""
    codec = model.codec
    is_fixed_answer = codec.answers and generation.text in codec.answers
    if generation.pieces > 1 or is_fixed_answer:
        # Such a text is not decoded token by token, so the vocabulary's spellings stand in.
        return [token.removeprefix("##") or token for token in generation.tokens]

    labels = []
    previous_text = ""
    for count, token in enumerate(generation.tokens, 1):
        text = codec.decode(generation.codes[:count], generation.source)
        text = text.rstrip(_REPLACEMENT_CHARACTER)
        labels.append(_label_of(token, added_text=text[len(previous_text) :]))
        previous_text = text
    return labels


def _label_of(token: str, added_text: str) -> str:
    if not added_text:  # The token is a byte that does not complete its character.
        return _PARTIAL_CHARACTER_LABEL
    # Spaces around a word are dropped, but a token of only spaces keeps them.
    label = added_text.strip(" ") or added_text
    label = label.translate(_WHITE_SPACE_SIGNS)
    if token in _UNKNOWN_TOKENS:
        return label.replace(token, _REPLACEMENT_CHARACTER)
    return label


def _source_segments(model: Model, source: str) -> list[_SourceSegment]:
    """Splits the whole source into the stretches of its tokens, and the gaps between them.

    "a b" gives ("a", [1]), (" ", []), ("b", [2]) and ("", []). Several tokens share a segment
    where they are the bytes of one character.
    """
    spans = model.codec.located_tokens(source)
    max_tokens = model.settings.max_source_length - _SPECIAL_TOKENS_PER_SOURCE
    spans = spans[-max_tokens:] if model.codec.keeps_source_end else spans[:max_tokens]

    segments: list[_SourceSegment] = []
    offset = 0  # The segments so far hold source[:offset].
    for position, (_, start, end) in enumerate(spans, 1):  # Position 0 is a special token.
        if start > offset:
            segments.append(_SourceSegment(source[offset:start], []))
        if end > offset or not segments:
            segments.append(_SourceSegment(source[max(start, offset) : end], []))
        segments[-1].positions.append(position)
        offset = max(offset, end)
    segments.append(_SourceSegment(source[offset:], []))
    return segments
