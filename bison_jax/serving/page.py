"""What the page asks of the server. None of it is a public interface."""

import math
from typing import Any

from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import Source

_SIGNS = str.maketrans({" ": "␣", "\n": "↵", "\r": "↵", "\t": "⇥"})


def about(model: Model, name: str) -> dict[str, Any]:
    settings, task = model.settings, model.codec.task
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


def next_turn(model: Model, replies: list[str]) -> dict[str, Any]:
    conversation = model.codec.task.conversation(model.settings.source_columns)
    turn = next(conversation)
    try:
        for reply in replies:
            turn = conversation.send(reply)
    except StopIteration:
        return {}
    if isinstance(turn, Source):
        return {"source": turn}
    # Of several columns any may be empty, as long as one is not.
    others = len(model.settings.source_columns) - 1
    is_optional = "may be empty" in turn or len(replies) < others or (others and any(replies))
    return {"prompt": turn, "optional": bool(is_optional)}


async def explained(engine: Engine, source: str, controls: dict[str, Any]) -> dict[str, Any]:
    """One output, with what each of its tokens drew on."""
    ((generation, *_),) = await engine.generate([source], controls)
    warnings = []
    if generation.truncated:
        warnings.append("The source is longer than the model can read, and was cut.")
    if generation.error:
        warnings.append(generation.error)
    elif not generation.finished:
        warnings.append("The output is unfinished: it reached a limit before the model ended it.")
    tokens = [
        {"label": label, "step": step, "probability": math.exp(log_prob), "shares": []}
        for label, step, log_prob in zip(
            _labels(engine.model, generation), generation.order, generation.log_probs, strict=True
        )
    ]
    for token, (is_copied, shares) in zip(
        tokens, await engine.sources_of(generation), strict=False
    ):
        token |= {"copied": is_copied, "shares": [round(share, 3) for share in shares.tolist()]}
    return {
        "output": generation.text,
        "tokens": tokens,
        "source": _pieces(engine.model, generation.source),
        "finished": generation.finished,
        "p_correct": generation.p_correct,
        "warnings": warnings,
    }


def _labels(model: Model, generation: Generation) -> list[str]:
    """Each token as the text that it stands for, and white space as a sign."""
    codec, labels, before = model.codec, [], ""
    if generation.pieces > 1 or (codec.answers and generation.text in codec.answers):
        return [label.removeprefix("##") or label for label in generation.tokens]
    for count, token in enumerate(generation.tokens, 1):
        text = codec.decode(generation.codes[:count], generation.source).rstrip("\ufffd")
        added = text[len(before) :]
        label = (added.strip(" ") or added).translate(_SIGNS) or "…"  # a part of a character
        labels.append(label.replace(token, "\ufffd") if token in ("[UNK]", "<unk>") else label)
        before = text
    return labels


def _pieces(model: Model, source: str) -> list[tuple[str, list[int]]]:
    """The text in parts, each with the positions of its tokens. Bytes may share a character."""
    located = model.codec.located(source)
    room = model.settings.max_source_length - 2
    located = located[-room:] if model.codec.keeps_source_end else located[:room]
    pieces: list[tuple[str, list[int]]] = []
    reached = 0
    for position, (_, start, end) in enumerate(located, 1):
        if start > reached:
            pieces.append((source[reached:start], []))
        if end > reached or not pieces:
            pieces.append((source[max(start, reached) : end], []))
        pieces[-1][1].append(position)
        reached = max(reached, end)
    return [*pieces, (source[reached:], [])]
