"""OpenAI's formats. A prompt, or what the user said in a chat, is the source."""

import bisect
import contextlib
import secrets
import time
from dataclasses import replace
from typing import Any

from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.serving.bodies import Chat, Completion, OpenAi
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import Source, without_history

Json = dict[str, Any]


async def complete(engine: Engine, name: str, body: Completion) -> Json:
    def choice(generation: Generation) -> Json:
        tokens = {"tokens": generation.tokens, "token_logprobs": generation.log_probs}
        return {"text": generation.text, "logprobs": None if body.logprobs is None else tokens}

    generations, answer = await _answer(engine, name, body, body.prompt)
    choices = [_ending(i, each) | choice(each) for i, each in enumerate(generations)]
    kind = {"id": f"cmpl-{secrets.token_hex(12)}", "object": "text_completion"}
    return kind | answer | {"choices": choices}


async def chat(engine: Engine, name: str, body: Chat) -> Json:
    def choice(generation: Generation) -> Json:
        tokens: list[Json] = [
            {"token": token, "logprob": log_prob, "bytes": None, "top_logprobs": []}
            for token, log_prob in zip(generation.tokens, generation.log_probs, strict=True)
        ]
        return {
            "delta" if body.stream else "message": {
                "role": "assistant",
                "content": generation.text,
            },
            "logprobs": {"content": tokens} if body.logprobs else None,
        }

    generations, answer = await _answer(engine, name, body, [_source(engine.model, body)])
    choices = [_ending(i, each) | choice(each) for i, each in enumerate(generations)]
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    return {"id": f"chatcmpl-{secrets.token_hex(12)}", "object": kind, **answer, "choices": choices}


def _source(model: Model, body: Chat) -> str:
    """The last message, or for a model that holds conversations all turns. It takes no orders."""
    turns = [message for message in body.messages if message.role in ("user", "assistant")]
    if not turns or turns[-1].role != "user":
        raise UserError("The last message must have the role user.")
    if model.codec.task.conversation is without_history:
        return turns[-1].text
    conversation = model.codec.task.conversation([])
    with contextlib.suppress(StopIteration):
        asked = next(conversation)
        for number, turn in enumerate(turns, 1):
            if isinstance(asked, Source) != (turn.role == "assistant"):
                wanted = "the assistant's" if isinstance(asked, Source) else f"the user's: {asked}"
                raise UserError(f"Turn {number} must be {wanted}.")
            asked = conversation.send(turn.text)
        if not isinstance(asked, Source):
            raise UserError(f"This model needs one more message from the user: {asked}.")
        return asked
    raise UserError("This conversation has had its final answer. Begin a new one.")


async def _answer(
    engine: Engine, name: str, body: OpenAi, sources: list[str]
) -> tuple[list[Generation], Json]:
    controls = body.controls()
    copies = 1 if "samples" in controls else body.n
    groups = await engine.generate(sources, controls)
    for failed in (each for group in groups for each in group if each.error):
        raise UserError(failed.error)
    generations = [_stopped(engine.model, x, body.stop) for group in groups for x in group * copies]
    read = (documents.read(engine.model.codec, text, cut=True).read for text in sources)
    given = sum(len(piece.ids) for pieces in read for piece in pieces)
    written = sum(len(generation.tokens) for generation in generations)
    usage = {"prompt_tokens": given, "completion_tokens": written, "total_tokens": given + written}
    return generations, {"created": int(time.time()), "model": name, "usage": usage}


def _ending(index: int, generation: Generation) -> Json:
    reason = "stop" if generation.finished else "length"
    return {"index": index, "finish_reason": reason, "truncated": generation.truncated}


def _stopped(model: Model, generation: Generation, stops: list[str]) -> Generation:
    """Up to the first of these texts, with only the tokens that the rest needs."""
    text = generation.text
    ends = [text.index(stop) for stop in stops if stop and stop in text]
    if not ends:
        return generation

    def letters(count: int) -> int:
        """Of so many tokens. White space between a document's pieces is in none."""
        return len("".join(model.codec.decode(generation.codes[:count], generation.source).split()))

    kept = text[: min(ends)]
    count = bisect.bisect_left(
        range(len(generation.codes)), len("".join(kept.split())), key=letters
    )
    tokens, log_probs = generation.tokens[:count], generation.log_probs[:count]
    return replace(generation, text=kept, tokens=tokens, log_probs=log_probs, finished=True)
