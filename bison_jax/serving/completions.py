"""Answers in OpenAI's formats. A prompt, or what the user said in a chat, is the source."""

import asyncio
import bisect
import secrets
import time
from dataclasses import replace

from bison_jax.data import chats
from bison_jax.errors import UserError
from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.records import tool_calls
from bison_jax.records.values import json_text
from bison_jax.serving.bodies import Chat, Completion, JsonObject, Message, OpenAiBody, Tool
from bison_jax.serving.engine import Engine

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
        "usage": await asyncio.to_thread(_usage, engine.model, body.prompt, generations),
        "choices": choices,
        "bison": _confidence_in_all(generations),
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
        calls = _tool_calls(engine.model, body, generation)
        if calls:
            choice[message_key] |= {"content": None, "tool_calls": calls}
            choice["finish_reason"] = "tool_calls"
        choice["logprobs"] = _chat_logprobs(generation) if body.logprobs else None
        choices.append(choice)
    return {
        "id": f"chatcmpl-{secrets.token_hex(_ID_BYTES)}",
        "object": "chat.completion.chunk" if body.stream else "chat.completion",
        "created": int(time.time()),
        "model": model_name,
        "usage": await asyncio.to_thread(_usage, engine.model, sources, generations),
        "choices": choices,
        "bison": _confidence_in_all(generations),
    }


def _tool_calls(model: Model, body: Chat, generation: Generation) -> list[JsonObject]:
    """Returns the calls that an output makes, unless the request wants it as text.

    A model cannot be steered to other tools, so a call that the request rules out is refused.
    """
    is_unasked = not body.tools and body.tool_choice == "auto"
    wants_text = body.tool_choice == "none" or body.response_format.type != "text"
    if wants_text or not generation.finished or (is_unasked and not model.codec.field_tokens):
        return []
    calls = tool_calls.in_output(generation.text)
    if not calls and body.tool_choice != "auto":
        raise UserError("The model called no tool for this message, which tool_choice demands.")
    offered = [body.tool_choice] if isinstance(body.tool_choice, Tool) else body.tools
    for call in calls:
        if offered and call["name"] not in [tool.function.name for tool in offered]:
            raise UserError(
                f"The model called {call['name']!r}, which the request does not allow. It knows "
                "only the tools of its training rows. Offer those, or leave tools out."
            )
    return [
        {
            "index": index,
            "id": f"call_{secrets.token_hex(_ID_BYTES)}",
            "type": "function",
            "function": {"name": call["name"], "arguments": json_text(call["arguments"])},
        }
        for index, call in enumerate(calls)
    ]


def _source_of_chat(model: Model, messages: list[Message]) -> str:
    """Returns the source that the same chat would have had as a training row."""
    turns = chats.read_turns([message.model_dump() for message in messages], "messages")
    roles = [turn.role for turn in turns if turn.role != chats.SYSTEM]
    if not roles or roles[-1] != chats.USER:
        raise UserError("The last message must have the role user.")
    return chats.source_of(turns, model.codec.task.chat_reading(model.settings.chat or "last"))


async def _generate(engine: Engine, body: OpenAiBody, sources: list[str]) -> list[Generation]:
    """Returns a generation for each choice of the answer, and raises if all of them failed."""
    writes_json = engine.model.codec.json_keys is not None
    if body.response_format.type != "text" and not writes_json:
        raise UserError("This model was not trained to write JSON. Leave response_format out.")
    asks_for_tools = body.tools or body.tool_choice not in ("auto", "none")
    if asks_for_tools and not isinstance(body, Chat):
        raise UserError("This route has no tools. Leave them out, or use the chat route.")
    controls = body.controls()
    generations: list[Generation] = []
    for generations_of_source in await engine.answer(sources, controls):
        # Without sampling, the n choices for a source are all the same.
        copies = 1 if "samples" in controls else body.n
        if len(generations_of_source) == 1 and generations_of_source[0].error:
            # A client finds a source's choices by counting, so a failed one has as many.
            copies *= controls.get("samples", 1) * controls.get("best", 1)
        generations += generations_of_source * copies
    if all(generation.error for generation in generations):
        raise UserError(generations[0].error)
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
        p_correct=None,  # It was that of the whole text.
    )


def _length_without_white_space(text: str) -> int:
    return len("".join(text.split()))


def _choice_fields(index: int, generation: Generation) -> JsonObject:
    """Returns the fields that a choice has in both formats."""
    fields = {
        "index": index,
        "finish_reason": "stop" if generation.finished else "length",
        "truncated": generation.truncated,
        "bison": _confidence_in_all([generation]),
    }
    if generation.error:
        return fields | {"finish_reason": "error", "error": {"message": generation.error}}
    return fields


def _confidence_in_all(generations: list[Generation]) -> JsonObject:
    """Returns what OpenAI's formats have no place for. The least sure choice counts."""
    chances = [generation.p_correct for generation in generations]
    known = [chance for chance in chances if chance is not None]
    is_own = all(generation.answered_by == "model" for generation in generations)
    return {
        "p_correct": min(known) if len(known) == len(chances) else None,
        "unfamiliar": any(generation.unfamiliar for generation in generations),
        "answered_by": "model" if is_own else "fallback",
    }


def _chat_logprobs(generation: Generation) -> JsonObject:
    tokens: list[JsonObject] = [
        {"token": token, "logprob": log_prob, "bytes": None, "top_logprobs": []}
        for token, log_prob in zip(generation.tokens, generation.log_probs, strict=True)
    ]
    return {"content": tokens}


def _usage(model: Model, sources: list[str], generations: list[Generation]) -> JsonObject:
    """Counts the tokens that were read and written."""
    answered = {generation.source for generation in generations if not generation.error}
    prompt_tokens = 0
    for source in sources:
        if source in answered:
            document = documents.read(model.codec, source, cut=True)
            prompt_tokens += sum(len(piece.ids) for piece in document.read)
    completion_tokens = sum(len(generation.tokens) for generation in generations)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
