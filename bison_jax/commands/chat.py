"""The `chat` command holds conversations with a model in the terminal."""

import argparse
import contextlib
import logging
import sys
import time
from collections.abc import Callable

from bison_jax.commands import flags
from bison_jax.inference.generation import PLACEHOLDER_SIGN, Generation, uncovering
from bison_jax.runtime.log import printable
from bison_jax.tasks.conversation import Conversation, SourceText

_log = logging.getLogger(__name__)

_SECONDS_PER_SHOWN_STEP = 0.15  # the pace of --show in a terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR [--show] [--strategy NAME] [CONTROLS]"
    flags.add_model(parser, required=True)
    parser.add_argument("--show", action="store_true", help="show the placeholders being uncovered")
    flags.add_strategy(parser)
    flags.add_controls(parser, without=("samples", "best", "template"))


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    model = find_model(arguments.model).load()
    decoder = model.decoder(arguments.strategy, **flags.given_controls(arguments))

    def answer(source: str) -> str:
        """Prints the model's answer, and returns it."""
        (generation,) = model.attempts([source], decoder)
        if generation.error:
            _log.error("%s", generation.error)
            return ""
        if not generation.finished:
            _log.warning("The output reached a limit before the model ended it.")
        if generation.truncated:
            lost_side = "start" if model.codec.keeps_source_end else "end"
            _log.warning("This is more than the model can read, so its %s was cut.", lost_side)
        if arguments.show:
            _show_uncovering(generation)
        print("model:", printable(generation.text, keep="\n\t"), flush=True)
        return generation.text

    _log.info("Type /reset to start again, and /quit or Ctrl-D to leave.")
    with contextlib.suppress(EOFError):
        while True:
            conversation = model.codec.task.begin_conversation(model.settings)
            _hold_conversation(conversation, answer)


def _hold_conversation(conversation: Conversation, answer: Callable[[str], str]) -> None:
    """Gives each turn to the user or the model, until the conversation ends or is reset."""
    with contextlib.suppress(StopIteration):
        turn = next(conversation)
        while True:
            if isinstance(turn, SourceText):
                reply = answer(str(turn))
            else:
                reply = _ask_user(turn)
                if reply == "/reset":
                    return
            turn = conversation.send(reply)


def _ask_user(prompt: str) -> str:
    """Returns the line that the user types. Both /quit and Ctrl-D raise EOFError."""
    prompt = f"{printable(prompt)}: "
    if sys.stdin.isatty() and sys.stdout.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (It gives `input` line editing.)
        line = input(prompt)
    else:
        print(prompt, end="", file=sys.stderr, flush=True)
        line = input()
    line = line.strip()
    if line == "/quit":
        raise EOFError
    # Bytes that are not UTF-8 must not end the conversation.
    return line.encode(errors="replace").decode()


def _show_uncovering(generation: Generation) -> None:
    """Prints the slots as they are before the first step, and after each step."""
    all_covered = " ".join(PLACEHOLDER_SIGN for _ in generation.tokens)
    slots_by_step = uncovering(generation.tokens, generation.order)
    for slots in (all_covered, *slots_by_step.values()):
        print(f"       {printable(slots)}", flush=True)
        if sys.stdout.isatty():
            time.sleep(_SECONDS_PER_SHOWN_STEP)
