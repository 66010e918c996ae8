"""What the page asks of the server. None of it is a public interface."""

import math
from typing import Any

from bison_jax.decoding.strategies import STRATEGIES
from bison_jax.errors import UserError
from bison_jax.inference.spec import ModelSpec
from bison_jax.serving.engine import Engine, texts
from bison_jax.tasks import TASKS
from bison_jax.tasks.conversation import Source
from bison_jax.text import fields


def about(spec: ModelSpec, name: str) -> dict[str, Any]:
    settings, task = spec.settings, TASKS[spec.settings.task]
    has_orders = spec.network.slots_per_block(settings.max_target_length) > 1
    return {
        "name": name,
        "task": task.title,
        "strategies": list(STRATEGIES) if has_orders else ["left_to_right"],
        "strategy": settings.strategy,
        "examples": task.example_replies,
    }


def next_turn(spec: ModelSpec, replies: object) -> dict[str, str]:
    """The server keeps no conversation, so the page sends all that was said, by both sides."""
    columns = [name.strip() for name in spec.settings.source_column.split(",")]
    conversation = TASKS[spec.settings.task].conversation(columns)
    turn = next(conversation)
    try:
        for reply in texts("replies", replies) if replies != [] else ():
            turn = conversation.send(reply)
    except StopIteration:
        return {}
    return {"source" if isinstance(turn, Source) else "prompt": turn}


async def explained(engine: Engine, body: dict[str, Any]) -> dict[str, Any]:
    """One output, with what each of its tokens drew on."""
    source = body.pop("source", None)
    if not body.keys() <= {"strategy", "template"}:
        raise UserError("Give a source, and at most a strategy and a template.")
    ((generation, *_),) = await engine.generate([source], body)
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
        "source": _pieces(engine.spec, generation.source),
        "warnings": engine.warnings(body, generation)
        + ["The source is longer than the model can read, and was cut."] * generation.truncated,
    }


def _pieces(spec: ModelSpec, source: str) -> list[tuple[str, list[int]]]:
    """The text in parts, each with the positions of its tokens. Bytes may share a character."""
    located = fields.located(spec.tokenizer, spec.settings.labels, source)
    room = spec.settings.max_source_length - 2
    located = located[-room:] if spec.settings.keeps_source_end else located[:room]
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
