"""Who may use the model. Without a key, that is no site but those that are named."""

import ipaddress
import secrets
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import Request
from starlette.exceptions import HTTPException

from bison_jax.errors import UserError


@dataclass(frozen=True)
class Access:
    key: str = ""
    origins: tuple[str, ...] = ()  # the sites whose pages may call it
    is_public: bool = False  # whether other machines reach it, by names that it does not know

    def check(self, request: Request) -> None:
        if self.key:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            is_right = secrets.compare_digest(given.strip().encode("latin-1"), self.key.encode())
            if not (is_right and scheme.lower() == "bearer"):
                advice = "Send the API key as the header 'Authorization: Bearer KEY'."
                raise HTTPException(401, advice, {"WWW-Authenticate": "Bearer"})
            return
        host, origin = request.headers.get("host", "").lower(), request.headers.get("origin")
        cure = "To allow it, start the server with --allow_origin and that address."
        # A site can make its own name lead to this machine, and is then of the same origin.
        is_named = host in (urlsplit(each).netloc for each in self.origins)
        if not (self.is_public or is_named or is_this_machine(host)):
            raise HTTPException(403, f"This server is not called {host[:80]}. {cure}")
        if origin not in (None, *self.origins) and str(origin).partition("://")[2] != host:
            raise HTTPException(403, f"Pages of {origin!s:.80} may not use this server. {cure}")


def origin_of(url: str) -> str:
    """As a browser sends it."""
    scheme, _, rest = url.strip().lower().partition("://")
    place = rest.partition("/")[0].removesuffix({"http": ":80", "https": ":443"}.get(scheme, ""))
    if not (scheme and place) or "*" in place:
        raise UserError(
            f"--allow_origin {url} is no site's address. Give one like https://a.example."
        )
    return f"{scheme}://{place}"


def is_this_machine(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
