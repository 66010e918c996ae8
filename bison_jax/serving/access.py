"""Decides who may use the model.

With an API key, that is whoever sends it. Without one, the pages of other sites are refused,
unless the server was started with their addresses.
"""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request
from starlette.exceptions import HTTPException

from bison_jax.errors import UserError

_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_MAX_QUOTED_CHARACTERS = 80  # of a header, in a refusal
_ORIGIN_ADVICE = "To allow it, start the server with --allow_origin and that address."


@dataclass(frozen=True)
class Access:
    """Holds the rules by which a server admits requests."""

    key: str = ""
    origins: tuple[str, ...] = ()  # the sites whose pages may call the server
    is_public: bool = False  # whether other machines reach it, by names that it does not know

    def check(self, request: Request) -> None:
        """Raises an HTTP error if the request may not use the model."""
        if self.key:
            self._check_key(request.headers.get("authorization", ""))
            return
        host = request.headers.get("host", "").lower()
        self._check_host(host)
        self._check_origin(request.headers.get("origin"), host)

    def _check_key(self, authorization: str) -> None:
        scheme, _, token = authorization.partition(" ")
        # Headers are decoded as Latin-1, so this gives back the bytes that the client sent.
        is_right_key = secrets.compare_digest(token.strip().encode("latin-1"), self.key.encode())
        if not (is_right_key and scheme.lower() == "bearer"):
            advice = "Send the API key as the header 'Authorization: Bearer KEY'."
            raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})

    def _check_host(self, host: str) -> None:
        # A site can make its own name lead to this machine (DNS rebinding). Its pages are then of
        # the same origin as the server, and only the name gives them away.
        is_allowed_site = any(host == urlsplit(origin).netloc for origin in self.origins)
        if not (self.is_public or is_allowed_site or is_loopback_host(host)):
            quoted = host[:_MAX_QUOTED_CHARACTERS]
            raise HTTPException(403, f"This server is not called {quoted}. {_ORIGIN_ADVICE}")

    def _check_origin(self, origin: str | None, host: str) -> None:
        if origin is None or origin in self.origins:
            return
        is_servers_own_page = origin.partition("://")[2] == host
        if not is_servers_own_page:
            quoted = origin[:_MAX_QUOTED_CHARACTERS]
            raise HTTPException(403, f"Pages of {quoted} may not use this server. {_ORIGIN_ADVICE}")


def origin_of(url: str) -> str:
    """Returns the origin as a browser sends it: HTTPS://a.example:443/app is https://a.example."""
    scheme, _, rest = url.strip().lower().partition("://")
    host = rest.partition("/")[0].removesuffix(_DEFAULT_PORTS.get(scheme, ""))
    if not scheme or not host or "*" in host:
        raise UserError(
            f"--allow_origin {url} is no site's address. Give one like https://a.example."
        )
    return f"{scheme}://{host}"


def is_loopback_host(host: str) -> bool:
    """Tells whether a URL's host, such as "localhost:8000" or "[::1]", is this machine."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
