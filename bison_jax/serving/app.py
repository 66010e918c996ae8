"""The routes. Each takes a JSON object and gives one, and every refusal has a message."""

import asyncio
import importlib.resources
import json
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bison_jax.errors import RunError, UserError, is_out_of_memory
from bison_jax.inference.generation import to_row
from bison_jax.runtime import VERSION
from bison_jax.serving import bodies, completions, limits, page
from bison_jax.serving.access import Access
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
_NO_OBJECT = 'The body must be a JSON object, such as {"sources": ["..."]}.'
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}
Json = dict[str, Any]


def make_app(engine: Engine, name: str, access: Access) -> FastAPI:
    class Guarded(APIRoute):
        """Wants the key before it reads a body, and turns each error into a refusal."""

        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                access.check(request)
                try:
                    return await _unless_left(request, handle(await _as_json(request)))
                except Exception as error:
                    refusal = _as_refusal(error)
                    if refusal.status_code == 422 and request.url.path.startswith("/v1/"):
                        refusal.status_code = 400  # which is what OpenAI's clients catch
                    raise refusal from error

            return guarded

    # The pages that would show the schema load scripts from other sites.
    app = FastAPI(title="bison_jax", version=VERSION, docs_url=None, redoc_url=None)
    guarded = APIRouter(route_class=Guarded)
    if access.origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"]
        )

    @guarded.post("/generate")
    async def generate(body: bodies.Generate) -> Response:
        groups = await engine.generate(body.sources, controls := body.controls())
        rows = [to_row(each, controls, body.log_probs) for group in groups for each in group]
        return _answer({"generations": rows})

    @guarded.post("/score")
    async def score(body: bodies.Score) -> Json:
        found = await engine.score(body.sources, body.targets, body.cut)
        return {
            "scores": [_finite(each.score) for each in found],
            "tokens": [each.tokens for each in found],
            "log_probs": [list(map(_finite, each.log_probs)) for each in found],
            "truncated": [each.truncated for each in found],
        }

    @guarded.post("/v1/completions")
    async def complete(body: bodies.Completion) -> Response:
        return _answer(await completions.complete(engine, name, body), body.stream)

    @guarded.post("/v1/chat/completions")
    async def chat(body: bodies.Chat) -> Response:
        return _answer(await completions.chat(engine, name, body), body.stream)

    @guarded.post("/page/explain", include_in_schema=False)
    async def explain(body: bodies.Explain) -> Json:
        return await page.explained(engine, body.source, body.controls())

    @guarded.post("/page/turn", include_in_schema=False)
    async def turn(body: bodies.Turn) -> Json:
        return page.about(engine.model, name) | page.next_turn(engine.model, body.replies)

    card = {"id": name, "object": "model", "created": 0, "owned_by": "bison_jax"}

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{id:path}")
    async def model(id: str) -> Json:
        if id != name:
            raise HTTPException(404, f"This server has only the model {name}.")
        return card

    app.include_router(guarded)

    @app.get("/health")
    async def health() -> Json:
        return {"status": "ready"}

    async def file(request: Request) -> Response:
        file_name, kind = _FILES[request.scope["route"].path]
        content = (importlib.resources.files(__package__) / file_name).read_bytes()
        return Response(content, headers=_PAGE_HEADERS, media_type=f"text/{kind}")

    for path in _FILES:
        app.get(path, include_in_schema=False)(file)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> Response:
        """In OpenAI's form. As ASCII, since the message may quote half a character."""
        kind = _ERROR_TYPES.get(error.status_code, "invalid_request_error")
        code = str(error.status_code) if request.url.path.startswith("/v1/") else error.status_code
        refusal = {"message": error.detail, "type": kind, "param": None, "code": code}
        content = json.dumps({"error": refusal})
        return Response(content, error.status_code, error.headers, "application/json")

    return app


async def _unless_left(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Drops the work of a client that leaves. Its body has been read, so that is all that comes."""
    answer = asyncio.ensure_future(work)
    tasks: list[asyncio.Future[Any]] = [answer, asyncio.ensure_future(request.receive())]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if not answer.done():
            raise ClientDisconnect
        return answer.result()
    finally:
        for task in tasks:
            task.cancel()


def _answer(answer: Json, is_stream: bool = False) -> Response:
    """Tokens come in any order, so a stream is one event."""
    if not is_stream:
        return Response(json.dumps(answer), media_type="application/json")
    content = f"data: {json.dumps(answer)}\n\ndata: [DONE]\n\n"
    return Response(content, media_type="text/event-stream")


async def _as_json(request: Request) -> Request:
    """With a body within the limit, which is JSON whatever its type: `curl -d` calls it a form."""
    too_large = HTTPException(413, f"The body is larger than {limits.BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise too_large
    content = bytearray()
    async for part in request.stream():
        content += part
        if len(content) > limits.BODY_BYTES:
            raise too_large

    async def receive() -> Json:
        return {"type": "http.request", "body": bytes(content)}

    headers = [(b"content-type", b"application/json")]
    return Request({**request.scope, "headers": headers}, receive)


def _complaint(error: RequestValidationError) -> str:
    first = error.errors()[0]
    place = ".".join(map(str, first["loc"][1:]))
    if first["type"] == "value_error":
        return str(first["ctx"]["error"])
    if first["type"] == "json_invalid" or not place:
        return _NO_OBJECT
    return f"{place}: {first['msg']}."


def _as_refusal(error: Exception) -> HTTPException:
    if isinstance(error, RequestValidationError):
        return HTTPException(422, _complaint(error))
    if isinstance(error, HTTPException):  # FastAPI's 400 is for a body that it cannot parse.
        return HTTPException(422, _NO_OBJECT) if error.status_code == 400 else error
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
