"""Wraps the routes that use the model in what they all need.

A request is admitted before its body is read, the body's size is limited, the work is dropped if
the client leaves, and every error becomes a refusal with a message.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import Response
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bison_jax.serving import limits, refusals
from bison_jax.serving.access import Access


def guarded_router(access: Access) -> APIRouter:
    """Returns a router that guards each route that is added to it."""

    class GuardedRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handler = super().get_route_handler()

            async def guarded_handler(request: Request) -> Response:
                access.check(request)
                try:
                    body = await _read_body(request)
                    work = handler(_as_json_request(request, body))
                    return await _cancel_on_disconnect(request, work)
                except Exception as error:
                    raise refusals.as_refusal(error, request) from error

            return guarded_handler

    return APIRouter(route_class=GuardedRoute)


async def _read_body(request: Request) -> bytes:
    """Returns the body, and refuses it as soon as it is known to be too large."""
    too_large = HTTPException(413, f"The body is larger than {limits.MAX_BODY_BYTES:,} bytes.")
    if int(request.headers.get("content-length", 0)) > limits.MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limits.MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _as_json_request(request: Request, body: bytes) -> Request:
    """Copies the request with its body declared as JSON, since `curl -d` declares a form."""

    async def receive() -> dict[str, Any]:
        return {"type": "http.request", "body": body}

    headers = [(b"content-type", b"application/json")]
    return Request({**request.scope, "headers": headers}, receive)


async def _cancel_on_disconnect(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Returns the work's response, or raises ClientDisconnect if the client leaves first."""
    response = asyncio.ensure_future(work)
    # The body has been read, so the only message that can still come is the disconnect.
    disconnect = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([response, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not response.done():
            raise ClientDisconnect
        return response.result()
    finally:
        response.cancel()
        disconnect.cancel()
