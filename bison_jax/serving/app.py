"""Defines the server's routes. Each takes a JSON object and gives one.

FastAPI publishes the name, the docstring and the return type of a route's function in
/openapi.json, so those are part of the released interface.
"""

import importlib.resources
import json
import math

from fastapi import APIRouter, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from starlette.exceptions import HTTPException

from bison_jax.inference.generation import to_row
from bison_jax.runtime import VERSION
from bison_jax.serving import bodies, completions, page, refusals
from bison_jax.serving.access import Access
from bison_jax.serving.bodies import JsonObject
from bison_jax.serving.engine import Engine
from bison_jax.serving.guard import guarded_router

# Each route of the page has a file in the package, and a media type.
_PAGE_FILES = {
    "/": ("serving/page.html", "text/html"),
    "/page.css": ("serving/page.css", "text/css"),
    "/page.js": ("serving/page.js", "text/javascript"),
    "/explanation.js": ("serving/explanation.js", "text/javascript"),
    "/common.css": ("web/common.css", "text/css"),
    "/common.mjs": ("web/common.mjs", "text/javascript"),
}
# Nothing is fetched from elsewhere, and no text in the page can become a script.
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:"}


def make_app(engine: Engine, model_name: str, access: Access) -> FastAPI:
    # FastAPI's pages that show the schema are off, because they load scripts from other sites.
    app = FastAPI(title="bison_jax", version=VERSION, docs_url=None, redoc_url=None)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.exception_handler(HTTPException)(refusals.error_response)

    router = guarded_router(access)
    _add_native_routes(router, engine)
    _add_openai_routes(router, engine, model_name)
    _add_page_routes(router, engine, model_name)
    app.include_router(router)
    _add_unguarded_routes(app, engine)
    return app


def _add_native_routes(router: APIRouter, engine: Engine) -> None:
    @router.post("/generate")
    async def generate(body: bodies.Generate) -> Response:
        controls = body.controls()
        rows = []
        for generations in await engine.answer(body.sources, controls):
            for generation in generations:
                row = to_row(generation, controls, body.log_probs)
                if engine.fallback:
                    row["answered_by"] = generation.answered_by
                rows.append(row)
        return _json_response({"generations": rows})

    @router.post("/score")
    async def score(body: bodies.Score) -> JsonObject:
        likelihoods = await engine.score(body.sources, body.targets, body.cut)
        log_probs = []
        for likelihood in likelihoods:
            log_probs.append([_finite_or_none(value) for value in likelihood.log_probs])
        return {
            "scores": [_finite_or_none(likelihood.score) for likelihood in likelihoods],
            "tokens": [likelihood.tokens for likelihood in likelihoods],
            "log_probs": log_probs,
            "truncated": [likelihood.truncated for likelihood in likelihoods],
        }


def _add_openai_routes(router: APIRouter, engine: Engine, model_name: str) -> None:
    model_card = {"id": model_name, "object": "model", "created": 0, "owned_by": "bison_jax"}

    @router.post("/v1/completions")
    async def complete(body: bodies.Completion) -> Response:
        answer = await completions.complete(engine, model_name, body)
        return _stream_response(answer) if body.stream else _json_response(answer)

    @router.post("/v1/chat/completions")
    async def chat(body: bodies.Chat) -> Response:
        answer = await completions.chat(engine, model_name, body)
        return _stream_response(answer) if body.stream else _json_response(answer)

    @router.get("/v1/models")
    async def models() -> JsonObject:
        return {"object": "list", "data": [model_card]}

    @router.get("/v1/models/{id:path}")
    async def model(id: str) -> JsonObject:
        if id != model_name:
            raise HTTPException(404, f"This server has only the model {model_name}.")
        return model_card


def _add_page_routes(router: APIRouter, engine: Engine, model_name: str) -> None:
    @router.post("/page/explain", include_in_schema=False)
    async def explain(body: bodies.PageExplain) -> JsonObject:
        return await page.explain(engine, body.source, body.controls())

    @router.post("/page/turn", include_in_schema=False)
    async def turn(body: bodies.PageTurn) -> JsonObject:
        description = page.describe_model(engine.model, model_name)
        return description | page.next_turn(engine.model, body.replies)


def _add_unguarded_routes(app: FastAPI, engine: Engine) -> None:
    """Adds the routes that need no key, as they do not use the model."""

    @app.get("/health")
    async def health() -> JsonObject:
        shares = engine.fallback.shares() if engine.fallback else {}
        return {"status": "ready", **shares}

    async def page_file(request: Request) -> Response:
        file_name, media_type = _PAGE_FILES[request.scope["route"].path]
        content = (importlib.resources.files("bison_jax") / file_name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    for path in _PAGE_FILES:
        app.get(path, include_in_schema=False)(page_file)


def _json_response(answer: JsonObject) -> Response:
    return Response(json.dumps(answer), media_type="application/json")


def _stream_response(answer: JsonObject) -> Response:
    """Sends the whole answer as one event, because tokens are uncovered in any order."""
    content = f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n"
    return Response(content, media_type="text/event-stream")


def _finite_or_none(value: float) -> float | None:
    # JSON has no -inf.
    return value if math.isfinite(value) else None
