"""The `serve` command."""

import argparse
import logging
import os
import signal
import socket
from pathlib import PurePath

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.runtime.imports import needed
from bison_jax.serving import limits

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR [--host ADDRESS] [--port N] [options]"
    parser.epilog = "With BISON_API_KEY set, requests must send it as a bearer token."
    flags.add_model(parser, required=True)
    add = parser.add_argument
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    add("--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one")
    add(
        "--allow_origin",
        default="",
        metavar="URL",
        help="sites whose pages may call it, with commas",
    )
    add("--allow_anyone", action="store_true", help="serve other machines without a key")
    flags.add_strategy(parser)
    flags.add_batch_size(parser)


def run(arguments: argparse.Namespace) -> None:
    uvicorn, _ = (needed(name, "serve", extra="serve") for name in ("uvicorn", "fastapi"))
    from bison_jax.inference.saved_model import find_model
    from bison_jax.serving.access import Access, is_this_machine, origin_of
    from bison_jax.serving.app import make_app
    from bison_jax.serving.connection import Impatient
    from bison_jax.serving.engine import Engine

    saved, key = find_model(arguments.model), os.environ.get("BISON_API_KEY", "").strip()
    is_public = not is_this_machine(
        f"[{arguments.host}]" if ":" in arguments.host else arguments.host
    )
    if is_public and not (key or arguments.allow_anyone):
        raise UserError(
            f"Anyone who can reach {arguments.host} could use the model. Set BISON_API_KEY, or if "
            "that is what you want, add --allow_anyone."
        )
    with _bound(arguments.host, arguments.port) as listener:
        host, port = listener.getsockname()[:2]
        origins = tuple(map(origin_of, filter(None, arguments.allow_origin.split(","))))
        defaults = {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
        engine = Engine(saved.load(), defaults)
        name = PurePath(arguments.model.removesuffix("/model")).name or "model"
        app = make_app(engine, name, Access(key, origins, is_public))
        config = uvicorn.Config(
            app,
            http=Impatient,
            log_level="warning",
            timeout_graceful_shutdown=limits.DRAINING_SECONDS,
        )
        server = uvicorn.Server(config)
        config.load()  # Once the compiling goes on in the background, all else is slower.
        _log.info("Compiling. That takes a while, the first time.")
        engine.warm_up()
        # uvicorn finishes what it has accepted, and then hands the signal on to this handler.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen()
        _log.info("Ready at http://%s:%d/", f"[{host}]" if ":" in host else host, port)
        server.run([listener])


def _bound(host: str, port: int) -> socket.socket:
    """Taken at once, so that a port in use shows before the wait. It listens only when ready."""
    listener = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((host, port))
    except (OSError, OverflowError, TypeError) as error:
        listener.close()
        raise UserError(
            f"Cannot serve at {host}:{port}: {error}. Give another --host or --port."
        ) from error
    return listener
