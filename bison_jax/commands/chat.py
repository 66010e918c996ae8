"""The `chat` command."""

import argparse
import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Callable

from bison_jax.commands import flags
from bison_jax.inference.generation import Generation, uncovering
from bison_jax.runtime.log import printable
from bison_jax.tasks.conversation import Conversation, Source

_log = logging.getLogger(__name__)
_SECONDS_A_STEP = 0.15  # of --show, in a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR [--show] [--strategy NAME] [CONTROLS]"
    flags.add_model(parser, required=True)
    parser.add_argument("--show", action="store_true", help="show the placeholders being uncovered")
    flags.add_strategy(parser)
    flags.add_controls(parser, without=("samples", "best", "template"))


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    saved = find_model(arguments.model)
    model = saved.load()
    decoder = model.decoder(arguments.strategy, **flags.controls(arguments))

    def answer(source: str) -> str:
        (generation,) = model.attempts([source], decoder)
        if generation.error:
            _log.error("%s", generation.error)
            return ""
        if not generation.finished:
            _log.warning("The output reached a limit before the model ended it.")
        if generation.truncated:
            lost = "start" if model.codec.keeps_source_end else "end"
            _log.warning("This is more than the model can read, so its %s was cut.", lost)
        if arguments.show:
            _show(generation)
        print("model:", printable(generation.text, keep="\n\t"), flush=True)
        return generation.text

    _log.info("Type /reset to start again, and /quit or Ctrl-D to leave.")
    with contextlib.suppress(EOFError):
        while True:
            _hold(model.codec.task.conversation(model.settings.source_columns), answer)


def _hold(conversation: Conversation, answer: Callable[[str], str]) -> None:
    """Until the conversation ends, or is reset."""
    with contextlib.suppress(StopIteration):
        turn = next(conversation)
        while True:
            if isinstance(turn, Source):
                turn = conversation.send(answer(str(turn)))
            elif (line := _ask(turn)) == "/reset":
                return
            else:
                turn = conversation.send(line)


def _ask(prompt: str) -> str:
    prompt = f"{printable(prompt)}: "
    if sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing.)
        line = input(prompt)
    else:
        print(prompt, end="", file=sys.stderr, flush=True)
        line = input()
    if line.strip() == "/quit":
        raise EOFError
    # Bytes that are not UTF-8 must not end the conversation.
    return line.strip().encode(errors="replace").decode()


def _show(generation: Generation) -> None:
    blank = " ".join(itertools.repeat("_", len(generation.tokens)))
    for slots in (blank, *uncovering(generation.tokens, generation.order).values()):
        print(f"       {printable(slots)}", flush=True)
        if sys.stdout.isatty():
            time.sleep(_SECONDS_A_STEP)
