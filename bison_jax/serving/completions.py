"""OpenAI's completions format. The prompt is the source, and the completion is the output."""

import secrets
import time
from typing import Any

from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.serving.bodies import Completion
from bison_jax.serving.engine import Engine


async def complete(engine: Engine, name: str, body: Completion) -> dict[str, Any]:
    controls = body.controls()
    is_sampling = (
        controls.get("temperature") or "top_p" in controls or controls.get("samples", 1) != 1
    )
    if is_sampling:  # Without a seed, these clients expect another sample each time.
        controls.setdefault("seed", secrets.randbelow(2**31))
    groups = await engine.generate(body.prompt, controls)
    generations = [generation for group in groups for generation in group]
    sources = (documents.read(engine.model.codec, text, cut=True) for text in body.prompt)
    read = sum(len(piece.ids) for source in sources for piece in source.read)
    written = sum(len(generation.token_ids) for generation in generations)
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": name,
        "choices": [
            {"index": index, **_choice(generation, body.stop, body.logprobs is not None)}
            for index, generation in enumerate(generations)
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def _choice(generation: Generation, stops: list[str], logprobs: bool) -> dict[str, Any]:
    text = generation.text
    end = min((text.index(stop) for stop in stops if stop and stop in text), default=None)
    tokens = {"tokens": generation.tokens, "token_logprobs": generation.log_probs}
    return {
        "text": text[:end],
        "finish_reason": "stop" if generation.finished or end is not None else "length",
        "truncated": generation.truncated,
        "logprobs": tokens if logprobs else None,
    }
