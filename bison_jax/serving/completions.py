"""Answers in OpenAI's formats. A prompt, or what the user said in a chat, is the source."""

import bisect
import contextlib
import secrets
import time
from dataclasses import replace

from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.serving.bodies import Chat, Completion, JsonObject, Message, OpenAiBody
from bison_jax.serving.engine import Engine
from bison_jax.tasks.conversation import SourceText, without_history

_ID_BYTES = 12


async def complete(engine: Engine, model_name: str, body: Completion) -> JsonObject:
    """Returns the answer of /v1/completions."""
    generations = await _generate(engine, body, body.prompt)
    choices = []
    for index, generation in enumerate(generations):
        logprobs = None
        if body.logprobs is not None:
            logprobs = {"tokens": generation.tokens, "token_logprobs": generation.log_probs}
        choice = _choice_fields(index, generation)
        choice["text"] = generation.text
        choice["logprobs"] = logprobs
        choices.append(choice)
    return {
        "id": f"cmpl-{secrets.token_hex(_ID_BYTES)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": model_name,
        "usage": _usage(engine.model, body.prompt, generations),
        "choices": choices,
    }


async def chat(engine: Engine, model_name: str, body: Chat) -> JsonObject:
    """Returns the answer of /v1/chat/completions."""
    sources = [_source_of_chat(engine.model, body.messages)]
    generations = await _generate(engine, body, sources)
    message_key = "delta" if body.stream else "message"
    choices = []
    for index, generation in enumerate(generations):
        choice = _choice_fields(index, generation)
        choice[message_key] = {"role": "assistant", "content": generation.text}
        choice["logprobs"] = _chat_logprobs(generation) if body.logprobs else None
        choices.append(choice)
    return {
        "id": f"chatcmpl-{secrets.token_hex(_ID_BYTES)}",
        "object": "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": model_name,
        "usage": _usage(engine.model, sources, generations),
        "choices": choices,
    }


def _source_of_chat(model: Model, messages: list[Message]) -> str:
    """Returns the last message, or all turns as one source if the model holds conversations.

    System and developer messages are dropped, since the model follows no instructions.
    """
    turns = [message for message in messages if message.role in ("user", "assistant")]
    if not turns or turns[-1].role != "user":
        raise UserError("The last message must have the role user.")
    if model.codec.task.conversation is without_history:
        return turns[-1].text

    # Replay the turns. The conversation yields a prompt when it expects the user to speak, and a
    # `Source` when it expects the model to.
    conversation = model.codec.task.conversation([])
    with contextlib.suppress(StopIteration):
        expected = next(conversation)
        for number, turn in enumerate(turns, 1):
            expects_model = isinstance(expected, SourceText)
            if expects_model and turn.role != "assistant":
                raise UserError(f"Turn {number} must be the assistant's.")
            if not expects_model and turn.role != "user":
                raise UserError(f"Turn {number} must be the user's: {expected}.")
            expected = conversation.send(turn.text)
        if not isinstance(expected, SourceText):
            raise UserError(f"This model needs one more message from the user: {expected}.")
        return expected
    raise UserError("This conversation has had its final answer. Begin a new one.")


async def _generate(engine: Engine, body: OpenAiBody, sources: list[str]) -> list[Generation]:
    """Returns a generation for each choice of the answer, and raises if one of them failed."""
    controls = body.controls()
    # Without sampling, the n choices for a source are all the same.
    copies = 1 if "samples" in controls else body.n
    generations: list[Generation] = []
    for generations_of_source in await engine.generate(sources, controls):
        generations += generations_of_source * copies
    for generation in generations:
        if generation.error:
            raise UserError(generation.error)
    return [_cut_at_stop(engine.model, generation, body.stop) for generation in generations]


def _cut_at_stop(model: Model, generation: Generation, stops: list[str]) -> Generation:
    """Cuts the text before the first stop text, and keeps only the tokens that the rest needs."""
    stop_offsets = [
        generation.text.index(stop) for stop in stops if stop and stop in generation.text
    ]
    if not stop_offsets:
        return generation
    text = generation.text[: min(stop_offsets)]

    # Lengths leave out white space, because that between a document's pieces is in no token.
    def length_of_prefix(token_count: int) -> int:
        prefix = model.codec.decode(generation.codes[:token_count], generation.source)
        return _length_without_white_space(prefix)

    token_count = bisect.bisect_left(
        range(len(generation.codes)), _length_without_white_space(text), key=length_of_prefix
    )
    return replace(
        generation,
        text=text,
        tokens=generation.tokens[:token_count],
        log_probs=generation.log_probs[:token_count],
        finished=True,
    )


def _length_without_white_space(text: str) -> int:
    return len("".join(text.split()))


def _choice_fields(index: int, generation: Generation) -> JsonObject:
    """Returns the fields that a choice has in both formats."""
    return {
        "index": index,
        "finish_reason": "stop" if generation.finished else "length",
        "truncated": generation.truncated,
    }


def _chat_logprobs(generation: Generation) -> JsonObject:
    tokens: list[JsonObject] = [
        {"token": token, "logprob": log_prob, "bytes": None, "top_logprobs": []}
        for token, log_prob in zip(generation.tokens, generation.log_probs, strict=True)
    ]
    return {"content": tokens}


def _usage(model: Model, sources: list[str], generations: list[Generation]) -> JsonObject:
    """Counts the tokens that were read and written."""
    prompt_tokens = 0
    for source in sources:
        document = documents.read(model.codec, source, cut=True)
        prompt_tokens += sum(len(piece.ids) for piece in document.read)
    completion_tokens = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
