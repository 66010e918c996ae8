"""The `chat` command."""

import argparse
import contextlib
import itertools
import logging
import sys
import time
from collections.abc import Callable, Sequence

from bison_jax import api, cli
from bison_jax.conversation import Conversation, Source
from bison_jax.generation import Generation, printable, uncovering

_log = logging.getLogger("bison_jax.chat")
_SECONDS_A_STEP = 0.15  # of --show, in a terminal


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("chat")
    parser.usage = "%(prog)s --model DIR [--show] [--strategy NAME] [CONTROLS]"
    cli.add_model(parser, required=True)
    parser.add_argument("--show", action="store_true", help="show the placeholders being uncovered")
    cli.add_strategy(parser)
    cli.add_controls(parser, without=("samples", "template"))
    arguments = parser.parse_args(argv)
    return cli.run(lambda: _chat(arguments))


def _chat(arguments: argparse.Namespace) -> None:
    from bison_jax.saved_model import find_model
    from bison_jax.tasks import TASKS

    controls = cli.controls(arguments)
    folder, settings = find_model(arguments.model)
    model = api.load(folder)
    model.generate(
        [], strategy=arguments.strategy, **controls
    )  # A mistake shows before any typing.

    def answer(source: str) -> str:
        (generation,) = model.generate([source], strategy=arguments.strategy, **controls)
        if generation.truncated:
            lost = "start" if settings.keeps_source_end else "end"
            _log.warning("This is more than the model can read, so its %s was cut.", lost)
        if arguments.show:
            _show(generation)
        print(f"model: {printable(generation.text)}", flush=True)
        return generation.text

    _log.info("Type /reset to start again, and /quit or Ctrl-D to leave.")
    columns = [name.strip() for name in settings.source_column.split(",")]
    with contextlib.suppress(EOFError):
        while True:
            _hold(TASKS[settings.task].conversation(columns), answer)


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
    for draft in (blank, *uncovering(generation.tokens, generation.order).values()):
        print(f"       {printable(draft)}", flush=True)
        time.sleep(_SECONDS_A_STEP * sys.stdout.isatty())


if __name__ == "__main__":
    raise SystemExit(main())
