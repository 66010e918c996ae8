"""What the page asks of the server. None of it is a public interface."""

import math
from typing import Any

from bison_jax.decoding.strategies import STRATEGIES
from bison_jax.inference.model import Model
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import Source


def about(model: Model, name: str) -> dict[str, Any]:
    settings, task = model.settings, model.codec.task
    has_orders = model.network.slots_per_block(settings.max_target_length) > 1
    return {
        "name": name,
        "task": task.title,
        "strategies": list(STRATEGIES) if has_orders else ["left_to_right"],
        "strategy": settings.strategy,
        "examples": task.example_replies,
    }


def next_turn(model: Model, replies: list[str]) -> dict[str, str]:
    conversation = model.codec.task.conversation(model.settings.source_columns)
    turn = next(conversation)
    try:
        for reply in replies:
            turn = conversation.send(reply)
    except StopIteration:
        return {}
    return {"source" if isinstance(turn, Source) else "prompt": turn}


async def explained(engine: Engine, source: str, controls: dict[str, Any]) -> dict[str, Any]:
    """One output, with what each of its tokens drew on."""
    ((generation, *_),) = await engine.generate([source], controls)
    warnings = engine.warnings(controls, generation)
    if generation.truncated:
        warnings.append("The source is longer than the model can read, and was cut.")
    if not generation.finished:
        warnings.append("The output is unfinished: it reached a limit before the model ended it.")
    tokens = [
        {"label": label, "step": step, "probability": math.exp(log_prob), "shares": []}
        for label, step, log_prob in zip(
            generation.tokens, generation.order, generation.log_probs, strict=True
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
        "warnings": warnings,
    }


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
