"""Answers what page.js asks of the server. None of it is a public interface."""

import asyncio
import math
from collections.abc import Iterator
from dataclasses import replace

from bison_jax.codec import Codec
from bison_jax.data.files import checked_text
from bison_jax.inference import documents
from bison_jax.inference.documents import Document
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.serving import limits
from bison_jax.serving.bodies import JsonObject
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import SourceText

_WHITE_SPACE_SIGNS = str.maketrans({" ": "␣", "\n": "↵", "\r": "↵", "\t": "⇥"})
_LINE_END_SIGN = "↵"
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_REPLACEMENT_CHARACTER = "\ufffd"
_PARTIAL_CHARACTER_LABEL = "…"
_SHARE_DIGITS = 3


def describe_model(model: Model, name: str) -> JsonObject:
    settings = model.settings
    task = model.codec.task
    statistics = model.codec.statistics
    return {
        "name": name,
        "task": task.title,
        "strategies": model.strategies,
        "strategy": settings.strategy,
        "example_replies": task.example_replies,
        "max_characters": limits.MAX_CHARACTERS,
        "max_replies": limits.MAX_TEXTS,
        # The exported page finds these in settings.json, under the same names.
        "about": settings.about,
        "example": settings.example,
        "source_columns": _columns(model),
        "target_column": settings.target_column,
        "is_editing": statistics.split_above > 0,
        "json_keys": model.codec.json_keys,
    }


def _columns(model: Model) -> list[str]:
    """Returns the columns that the page asks for, or none if the model holds a conversation."""
    reads_more_of_a_chat = model.settings.chat not in (None, "last")
    if model.codec.task.is_of_pairs and not reads_more_of_a_chat:
        return model.settings.source_columns
    return []


def next_turn(model: Model, replies: list[str]) -> JsonObject:
    """Replays a conversation, and says whose turn it is.

    The answer has a `source` if it is the model's turn, and a `prompt` if it is the user's. It is
    empty if the conversation has ended.
    """
    columns = _columns(model)
    conversation = model.codec.task.begin_conversation(model.settings)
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
    """Generates one output, and says of each token which piece of the source it is for.

    If there is only one piece, `origins` says what each token drew on in it. If the source is too
    long, `readable` is its text up to the limit, and there is no output.
    """
    codec = engine.model.codec
    is_whole = "template" in controls
    checked_text(source, "The source")
    document = await asyncio.to_thread(documents.read, codec, source, cut=True, is_whole=is_whole)
    readable = None if codec.settings.cuts_sources else _readable_part(codec, document)
    if readable is None:
        generation = await engine.generate(source, controls)
    else:
        generation = Generation(source, "", [], [], truncated=False, finished=False)

    by_piece = list(_by_piece(generation, document))
    tokens = []
    for piece, of_piece in enumerate(by_piece):
        tokens += _tokens(codec, of_piece, piece)
    origins = await engine.sources_of(by_piece[0]) if len(by_piece) == 1 else []
    return {
        "text": generation.text,
        "finished": generation.finished,
        "truncated": generation.truncated,
        "p_correct": generation.p_correct,
        "p_fields": generation.p_fields,
        "unfamiliar": generation.unfamiliar,
        "error": generation.error,
        "readable": readable,
        "is_in_pieces": codec.statistics.split_above > 0 and not is_whole,
        "pieces": document.texts,
        "segments": _source_segments(codec, document),
        "tokens": tokens,
        "origins": [
            {"copied": is_copied, "shares": shares.astype(float).round(_SHARE_DIGITS).tolist()}
            for is_copied, shares in origins
        ],
    }


def _readable_part(codec: Codec, document: Document) -> str | None:
    """Returns the source up to where a piece first passes the limit, or None if all pieces fit."""
    before = ""
    for gap, text, encoded in zip(document.gaps, document.texts, document.read, strict=False):
        before += gap
        if encoded.was_cut:
            _, _, end = codec.located_tokens(text)[: documents.max_piece_tokens(codec)][-1]
            return before + text[:end]
        before += text
    return None


def _by_piece(generation: Generation, document: Document) -> Iterator[Generation]:
    """Yields the generation's tokens for each piece, with that piece as their source."""
    start = 0
    for text, length in zip(document.texts, generation.piece_lengths, strict=False):
        span = slice(start, start + length)
        yield replace(
            generation,
            source=text,
            token_ids=generation.token_ids[span],
            codes=generation.codes[span],
            tokens=generation.tokens[span],
            order=generation.order[span],
            log_probs=generation.log_probs[span],
            piece_scores=[0.0],
        )
        start += length


def _tokens(codec: Codec, generation: Generation, piece: int) -> list[JsonObject]:
    labels = _token_labels(codec, generation)
    return [
        {
            "label": label,
            "ends_line": label.endswith(_LINE_END_SIGN),
            "step": generation.order[index],
            "probability": math.exp(generation.log_probs[index]),
            "piece": piece,
            "index": index,  # in its piece
        }
        for index, label in enumerate(labels)
    ]


def _token_labels(codec: Codec, generation: Generation) -> list[str]:
    """Labels each token with the text that it adds to the output. White space becomes a sign."""
    if generation.text in codec.answers:
        # A fixed answer is not decoded token by token, so the vocabulary's spellings stand in.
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


def _source_segments(codec: Codec, document: Document) -> list[JsonObject]:
    """Splits the whole source into stretches that the page can light up as one."""
    segments = [_segment(document.gaps[0], piece=None)]
    for piece, (text, gap) in enumerate(zip(document.texts, document.gaps[1:], strict=False)):
        segments += _piece_segments(codec, text, piece)
        segments.append(_segment(gap, piece=None))
    return segments


def _piece_segments(codec: Codec, text: str, piece: int) -> list[JsonObject]:
    """Splits a piece into the stretches of its tokens, and the gaps between them.

    "a b" gives "a" at [1], " " at [], "b" at [2] and "" at []. Several tokens share a segment
    where they are the bytes of one character.
    """
    spans = codec.located_tokens(text)
    max_tokens = documents.max_piece_tokens(codec)
    spans = spans[-max_tokens:] if codec.keeps_source_end else spans[:max_tokens]

    segments = []
    offset = 0  # The segments so far hold text[:offset].
    for position, (_, start, end) in enumerate(spans, 1):  # Position 0 is a special token.
        if start > offset:
            segments.append(_segment(text[offset:start], piece))
        if end > offset or not segments:
            segments.append(_segment(text[max(start, offset) : end], piece))
        segments[-1]["positions"].append(position)
        offset = max(offset, end)
    segments.append(_segment(text[offset:], piece))
    return segments


def _segment(text: str, piece: int | None) -> JsonObject:
    """The positions will be those of its tokens in the encoded piece."""
    return {"text": text, "piece": piece, "positions": []}
