"""The `serve` command answers HTTP requests with a model."""

import argparse
import contextlib
import logging
import os
import signal
import socket
import typing
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePath

from bison_jax.commands import flags, teaching
from bison_jax.config import ChatParts
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError
from bison_jax.runtime.imports import import_required
from bison_jax.serving import limits

if typing.TYPE_CHECKING:
    from bison_jax.inference.saved_model import SavedModel
    from bison_jax.serving.fallback import Fallback

_log = logging.getLogger(__name__)

_FLAGS_OF_A_FALLBACK = {
    "fallback_model": str,
    "below": float,
    "fallback_seconds": float,
    "keep": str,
    "examples": str,
}
_USUAL_BELOW = 0.9
_USUAL_FALLBACK_SECONDS = 10.0
_MAX_FALLBACK_SECONDS = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR [--host ADDRESS] [--port N] [options]"
    parser.epilog = (
        "With --fallback: --fallback_model NAME, --below 0.9, --fallback_seconds 10, --keep "
        "FILE.jsonl, --examples FILE, and its key in BISON_TEACHER_KEY. With BISON_API_KEY set, "
        "requests must send that as a bearer token."
    )
    flags.add_model(parser, required=True)
    parser.add_argument("--host", default="127.0.0.1", metavar="ADDRESS", help="default: 127.0.0.1")
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )
    parser.add_argument(
        "--allow_origin",
        default="",
        metavar="URL",
        help="sites whose pages may call it, with commas",
    )
    parser.add_argument(
        "--allow_anyone", action="store_true", help="serve other machines without a key"
    )
    flags.add_strategy(parser)
    flags.add_batch_size(parser)
    parser.add_argument(
        "--chat",
        choices=typing.get_args(ChatParts),
        help="what of a chat is the source (as in training)",
    )
    flags.add_description(parser)
    add = parser.add_argument
    add("--fallback", metavar="URL", help="a server with OpenAI's chat route, for unsure sources")
    for flag, value_type in _FLAGS_OF_A_FALLBACK.items():
        add(f"--{flag}", type=value_type, help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> None:
    uvicorn = import_required("uvicorn", "serve", extra="serve")
    import_required("fastapi", "serve", extra="serve")

    from bison_jax.inference.saved_model import find_model
    from bison_jax.serving.access import Access, is_loopback_host, origin_of
    from bison_jax.serving.app import make_app
    from bison_jax.serving.connection import StallTimeoutProtocol
    from bison_jax.serving.engine import Engine

    saved = find_model(arguments.model)
    settings = flags.with_description(saved.settings, arguments)
    saved = saved._replace(settings=replace(settings, chat=arguments.chat or settings.chat))
    key = os.environ.get("BISON_API_KEY", "").strip()
    is_public = not is_loopback_host(_host_in_url(arguments.host))
    if is_public and not (key or arguments.allow_anyone):
        raise UserError(
            f"Anyone who can reach {arguments.host} could use the model. Set BISON_API_KEY, or if "
            "that is what you want, add --allow_anyone."
        )

    # The port is bound first, so that one in use shows before the wait for the model.
    address_family = socket.AF_INET6 if _is_ipv6(arguments.host) else socket.AF_INET
    with (
        _opened_fallback(arguments, saved) as fallback,
        socket.socket(address_family, proto=socket.IPPROTO_TCP) as listener,
    ):
        with _refusing_address(arguments.host, arguments.port):
            listener.setsockopt(socket.SOL_SOCKET, _option_to_hold_a_port(), 1)
            listener.bind((arguments.host, arguments.port))

        # 1. Load the model, and build the server.
        origins = tuple(origin_of(url) for url in arguments.allow_origin.split(",") if url)
        defaults = {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
        engine = Engine(saved.load(), defaults, fallback)
        app = make_app(engine, _model_name(arguments.model), Access(key, origins, is_public))
        config = uvicorn.Config(
            app,
            http=StallTimeoutProtocol,
            log_level="warning",
            timeout_graceful_shutdown=limits.DRAINING_SECONDS,
        )
        server = uvicorn.Server(config)
        config.load()  # This would be slower later, while programs compile in the background.

        # 2. Compile.
        _log.info("Compiling. That takes a while, the first time.")
        with engine.warming_up():
            # 3. Accept connections. On SIGTERM, uvicorn finishes the requests that it has
            # accepted, and then hands the signal on to the handler that is set here.
            signal.signal(signal.SIGTERM, server.handle_exit)
            with _refusing_address(arguments.host, arguments.port):
                listener.listen()  # Another server that started meanwhile may have been quicker.
            host, port = listener.getsockname()[:2]
            _log.info("Ready at http://%s:%d/", _host_in_url(host), port)
            server.run([listener])


@contextlib.contextmanager
def _opened_fallback(
    arguments: argparse.Namespace, saved: "SavedModel"
) -> Iterator["Fallback | None"]:
    if arguments.fallback is None:
        flags.refuse_unused(arguments, list(_FLAGS_OF_A_FALLBACK), "without --fallback")
        yield None
        return
    from bison_jax.labelling import answers_file
    from bison_jax.labelling.prompt import Prompt
    from bison_jax.labelling.teacher import Address, Teacher
    from bison_jax.serving.fallback import Fallback

    address = Address.checked(arguments.fallback, arguments.fallback_model, "--fallback")
    below = _USUAL_BELOW if arguments.below is None else arguments.below
    seconds = arguments.fallback_seconds
    if seconds is None:
        seconds = _USUAL_FALLBACK_SECONDS
    if not 0 <= below <= 1:
        raise UserError(f"--below is a chance from 0 to 1, not {below:g}.")
    if not 0 < seconds <= _MAX_FALLBACK_SECONDS:
        raise UserError(f"--fallback_seconds must be above 0, and at most {_MAX_FALLBACK_SECONDS}.")
    model = saved.without_weights()
    if model.confidence.outputs is None:
        raise UserError(
            f"{arguments.model} has no p_correct, so it cannot tell what to pass on. Train it anew "
            "with `bison-jax train FILE`, on 50 rows or more."
        )

    # A client could talk the fallback into repeating the pairs, so it gets none unasked.
    settings = saved.settings
    pairs = []
    if arguments.examples:
        request = ReadRequest(source=settings.source_column, chat=settings.chat)
        request = request.with_targets(settings.target_column, settings.fields, settings.lists)
        pairs = teaching.read_pairs(arguments.examples, request)
    if not (pairs or settings.about):
        _log.warning("The fallback is told nothing of the task. Add --about or --examples.")
    prompt = Prompt(settings.about, pairs, teaching.outline_of_model(model))
    teacher = Teacher(address, prompt, seconds, retries=0)
    _log.info(f"Sources that are unfamiliar or below {below:g} go to {teacher.destination}.")
    with contextlib.ExitStack() as stack:
        kept = None
        if arguments.keep:
            kept = stack.enter_context(answers_file.opened(arguments.keep, "--keep"))
        yield Fallback(teacher, below, seconds, kept)


def _model_name(model_path: str) -> str:
    """Returns the name that clients see: "pairs" for both runs/pairs and runs/pairs/model."""
    return PurePath(model_path.removesuffix("/model")).name or "model"


def _is_ipv6(host: str) -> bool:
    return ":" in host


def _host_in_url(host: str) -> str:
    return f"[{host}]" if _is_ipv6(host) else host


def _option_to_hold_a_port() -> int:
    """SO_REUSEADDR lets a server restart at once. On Windows it would take a port in use."""
    return getattr(socket, "SO_EXCLUSIVEADDRUSE", socket.SO_REUSEADDR)


@contextlib.contextmanager
def _refusing_address(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, OverflowError, TypeError) as error:
        raise UserError(
            f"Cannot serve at {host}:{port}: {error}. Give another --host or --port."
        ) from error
