"""OpenAI's completions format. The prompt is the source, and the completion is the output."""

import secrets
import time
from typing import Any

from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.serving.engine import Engine, texts

_CONTROLS = {"max_tokens": "max_length", "n": "samples"}
_CONTROLS |= {name: name for name in ("temperature", "top_p", "seed")}
_OTHERS = {"model", "prompt", "stop", "logprobs", "stream", "stream_options", "user"}
# The only values that these can have here.
_NEUTRAL = {"best_of": 1, "echo": False, "suffix": "", "logit_bias": {}}
_NEUTRAL |= {"frequency_penalty": 0, "presence_penalty": 0}


async def complete(engine: Engine, name: str, body: dict[str, Any]) -> dict[str, Any]:
    """Further fields are our own controls, which a client sends as its `extra_body`."""
    for key in body.keys() & _NEUTRAL:
        if body[key] != _NEUTRAL[key]:
            raise UserError(f"This server has no {key}. Leave it out.")
    controls = {_CONTROLS.get(k, k): x for k, x in body.items() if k not in {*_OTHERS, *_NEUTRAL}}
    is_sampling = (
        controls.get("temperature") or "top_p" in controls or controls.get("samples", 1) != 1
    )
    if is_sampling:  # Without a seed, these clients expect another sample each time.
        controls.setdefault("seed", secrets.randbelow(2**31))
    prompts = texts("prompt", _listed(body.get("prompt")))
    stops = texts("stop", _listed(body["stop"])) if body.get("stop") else []
    groups = await engine.generate(prompts, controls)
    generations = [generation for group in groups for generation in group]
    most = min(engine.spec.settings.max_target_length, controls.get("max_length", 2**31))
    read = sum(len(each.ids) for each in engine.spec.encode_sources(prompts))
    written = sum(len(generation.token_ids) for generation in generations)
    return {
        "id": f"cmpl-{secrets.token_hex(12)}",
        "object": "text_completion",
        "created": int(time.time()),
        "model": name,
        "choices": [
            {"index": index, **_choice(generation, stops, most, "logprobs" in body)}
            for index, generation in enumerate(generations)
        ],
        "usage": {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
        },
    }


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _choice(generation: Generation, stops: list[str], most: int, logprobs: bool) -> dict[str, Any]:
    text = generation.text
    end = min((text.index(stop) for stop in stops if stop and stop in text), default=None)
    tokens = {"tokens": generation.tokens, "token_logprobs": generation.log_probs}
    return {
        "text": text[:end],
        "finish_reason": "length" if end is None and len(generation.tokens) >= most else "stop",
        "logprobs": tokens if logprobs else None,
    }
