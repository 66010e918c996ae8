"""Turns errors into HTTP responses, each with a status and a message."""

import json
import logging

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from bison_jax.errors import RunError, UserError, is_out_of_memory
from bison_jax.serving.batcher import ServerBusy

_log = logging.getLogger(__name__)

_NOT_AN_OBJECT = 'The body must be a JSON object, such as {"sources": ["..."]}.'
_OUT_OF_MEMORY = "The device ran out of memory. Start the server with a lower --batch_size."
# A person at the page can cause these faults, by pydantic's names for them.
_PLAIN_WORDS = {
    "string_too_long": "A text may have at most {max_length:,} characters. Shorten it ({field}).",
    "too_long": "A request may have at most {max_length} {field}. Send fewer.",
    "string_unicode": "A text has a broken character, such as half an emoji. Remove it ({field}).",
}
_ERROR_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
}


def as_refusal(error: Exception, request: Request) -> HTTPException:
    """Returns the HTTP error for whatever was raised while the request was handled."""
    refusal = _as_http_error(error)
    if refusal.status_code == 422 and _is_openai_route(request):
        refusal.status_code = 400  # This is the status that OpenAI's clients catch.
    return refusal


async def error_response(request: Request, error: HTTPException) -> Response:
    """Writes a refusal in the format of OpenAI's errors."""
    status = error.status_code
    fields = {
        "message": error.detail,
        "type": _ERROR_TYPE_BY_STATUS.get(status, "invalid_request_error"),
        "param": None,
        "code": str(status) if _is_openai_route(request) else status,
    }
    # The JSON is ASCII, since the message may quote half a character, which UTF-8 cannot encode.
    content = json.dumps({"error": fields})
    return Response(content, status, error.headers, "application/json")


def _is_openai_route(request: Request) -> bool:
    return request.url.path.startswith("/v1/")


def _as_http_error(error: Exception) -> HTTPException:
    if isinstance(error, RequestValidationError):
        return HTTPException(422, _validation_message(error))
    if isinstance(error, HTTPException):
        if error.status_code == 400:  # FastAPI raises this for a body that it cannot parse.
            return HTTPException(422, _NOT_AN_OBJECT)
        return error
    if isinstance(error, (UserError, ClientDisconnect)):
        return HTTPException(422, str(error))
    if isinstance(error, ServerBusy):
        return HTTPException(429, str(error), {"Retry-After": "1"})
    if is_out_of_memory(error):
        error = RunError(_OUT_OF_MEMORY)
    _log.error("A request failed: %r", error)
    message = str(error) if isinstance(error, RunError) else "See the server's log."
    return HTTPException(500, message)


def _validation_message(error: RequestValidationError) -> str:
    """Describes the first fault that pydantic found in the body."""
    fault = error.errors()[0]
    if fault["type"] == "value_error":  # One of our own validators raised it, with a full message.
        return str(fault["ctx"]["error"])
    field_path = ".".join(str(part) for part in fault["loc"][1:])  # The first part is "body".
    if fault["type"] == "json_invalid" or not field_path:
        return _NOT_AN_OBJECT
    if fault["type"] in _PLAIN_WORDS:
        return _PLAIN_WORDS[fault["type"]].format(field=field_path, **fault.get("ctx", {}))
    return f"{field_path}: {fault['msg']}."
