"""The routes. Each takes a JSON object and gives one, and every refusal has a message."""

import importlib.resources
import json
import logging
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bison_jax.errors import RunError, UserError, is_out_of_memory
from bison_jax.inference.generation import to_row
from bison_jax.serving import completions, limits, page
from bison_jax.serving.batcher import Busy
from bison_jax.serving.engine import Engine

_log = logging.getLogger(__name__)
_FILES = {
    "/": ("page.html", "html"),
    "/page.css": ("page.css", "css"),
    "/page.js": ("page.js", "javascript"),
}
# Nothing is fetched from elsewhere, and no text in the page can become a script.
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:"}
Body = dict[str, Any]


def make_app(engine: Engine, name: str, key: str | None) -> FastAPI:
    app = FastAPI(openapi_url=None)

    def authorize(request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        is_right = secrets.compare_digest(given.strip().encode("latin-1"), (key or "").encode())
        if key and not (is_right and scheme.lower() == "bearer"):
            advice = "Send the API key as the header 'Authorization: Bearer KEY'."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def post(path: str) -> Callable[[Callable[[Body], Awaitable[Body | Response]]], None]:
        def add(answer: Callable[[Body], Awaitable[Body | Response]]) -> None:
            @app.post(path)
            async def route(request: Request) -> Response:
                authorize(request)
                try:
                    found = await answer(await _body(request))
                except Exception as error:
                    raise _as_refusal(error) from error
                return found if isinstance(found, Response) else JSONResponse(found)

        return add

    @post("/generate")
    async def generate(body: Body) -> Body:
        sources, log_probs = body.pop("sources", None), body.pop("log_probs", False)
        if not isinstance(log_probs, bool):
            raise UserError("log_probs must be true or false.")
        groups = await engine.generate(sources, body)
        return {"generations": [to_row(x, body, log_probs) for group in groups for x in group]}

    @post("/score")
    async def score(body: Body) -> Body:
        sources, targets = body.pop("sources", None), body.pop("targets", None)
        if body:
            raise UserError("Give only sources and targets.")
        found = await engine.score(sources, targets)
        return {
            "scores": [_finite(each.score) for each in found],
            "tokens": [each.tokens for each in found],
            "log_probs": [list(map(_finite, each.log_probs)) for each in found],
        }

    @post("/v1/completions")
    async def complete(body: Body) -> Body | Response:
        completion = await completions.complete(engine, name, body)
        if not body.get("stream"):
            return completion
        # Tokens come in any order, so the stream is one event.
        events = f"data: {json.dumps(completion)}\n\ndata: [DONE]\n\n"
        return Response(events, media_type="text/event-stream")

    @post("/page/explain")
    async def explain(body: Body) -> Body:
        return await page.explained(engine, body)

    @post("/page/turn")
    async def turn(body: Body) -> Body:
        return page.about(engine.spec, name) | page.next_turn(engine.spec, body.get("replies"))

    @app.get("/v1/models")
    async def models(request: Request) -> Body:
        authorize(request)
        model = {"id": name, "object": "model", "created": 0, "owned_by": "bison_jax"}
        return {"object": "list", "data": [model]}

    @app.get("/health")
    async def health() -> Body:
        return {"status": "ready"}

    async def file(request: Request) -> Response:
        file_name, kind = _FILES[request.scope["route"].path]
        content = (importlib.resources.files(__package__) / file_name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=f"text/{kind}")

    for path in _FILES:
        app.get(path)(file)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        """In OpenAI's form. As ASCII, since the message may quote half a character."""
        content = json.dumps({"error": {"message": error.detail, "code": error.status_code}})
        return Response(content, error.status_code, error.headers, "application/json")

    return app


async def _body(request: Request) -> Body:
    """Without the fields that are null."""
    too_large = HTTPException(413, f"The body is larger than {limits.BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > limits.BODY_BYTES:
            raise too_large
    try:
        body = json.loads(content)
    except (ValueError, RecursionError):
        body = None
    if not isinstance(body, dict):
        raise UserError('The body must be a JSON object, such as {"sources": ["..."]}.')
    return {key: value for key, value in body.items() if value is not None}


def _as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, HTTPException):
        return error
    if isinstance(error, (UserError, ClientDisconnect)):
        return HTTPException(422, str(error))
    if isinstance(error, Busy):
        return HTTPException(429, str(error), {"Retry-After": "1"})
    if is_out_of_memory(error):
        error = RunError(
            "The device ran out of memory. Start the server with a lower --batch_size."
        )
    _log.error("A request failed: %r", error)
    return HTTPException(
        500, str(error) if isinstance(error, RunError) else "See the server's log."
    )


def _finite(value: float) -> float | None:
    """JSON has no -inf."""
    return value if math.isfinite(value) else None
