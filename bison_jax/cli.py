"""`bison-jax`, and what its commands share: logs on standard error, and one-message errors."""

import argparse
import importlib
import io
import logging
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import bison_jax
from bison_jax import reporting
from bison_jax.errors import RunError, Stopped, UserError

_log = logging.getLogger(__name__)
_COMMANDS = {
    "train": "train a model, or resume a run, and score it",
    "generate": "write outputs for a text or a file",
    "evaluate": "score predictions, or a model, against a gold file",
    "chat": "talk with a model in the terminal",
}
_CONTROLS = {
    "temperature": (float, "T"),
    "top_k": (int, "K"),
    "top_p": (float, "P"),
    "samples": (int, "N"),
    "seed": (int, "N"),
    "min_length": (int, "TOKENS"),
    "no_repeat_ngram": (int, "N"),
    "template": (str, '"Do you _ _?"'),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="bison-jax", description="BiSon: BERT as a generator.")
    parser.add_argument("--version", action="version", version=bison_jax.__version__)
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command = parser.parse_args(argv[:1]).command
    return int(importlib.import_module(f"bison_jax.{command}").main(argv[1:]))


def make_parser(command: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        prog=f"bison-jax {command}",
        description=_COMMANDS[command].capitalize() + ".",
        allow_abbrev=False,  # An abbreviation would break as soon as a flag is added.
    )


def add_model(parser: "argparse._ActionsContainer", required: bool) -> None:
    summary = "a workdir, model folder or hub name"
    parser.add_argument("--model", required=required, metavar="DIR", help=summary)


def add_strategy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        metavar="NAME",
        help="left_to_right, right_to_left, highest_probability, lowest_entropy, "
        "one_step_greedy, no_look_ahead, confidence[@0.9] or module:function",
    )


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive, metavar="N", help="take the first N examples")


def add_controls(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    """Listed in one paragraph, so that the help fits a screen."""
    flags = {name: flag for name, flag in _CONTROLS.items() if name not in without}
    for name, (kind, _) in flags.items():
        parser.add_argument(f"--{name}", type=kind, help=argparse.SUPPRESS)
    listed = ", ".join(f"--{name} {value}" for name, (_, value) in flags.items())
    parser.epilog = f"controls: {listed}"


def controls(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {
        k: value for k, value in vars(arguments).items() if k in _CONTROLS and value is not None
    }


def warn_of_cut_sources(count: int) -> None:
    if count:
        _log.warning("%d sources were longer than the model's limit, and were cut.", count)


def format_scores(scores: dict[str, Any]) -> str:
    width = max(map(len, scores))
    return "\n".join(
        f"{name:<{width}}  {value:{'.2f' if isinstance(value, float) else ''}}"
        for name, value in scores.items()
    )


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


@reporting.to_standard_error()
def run(command: Callable[[], None]) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
    try:
        command()
        sys.stdout.flush()
        return 0
    except (UserError, RunError) as error:
        _log.error("%s", error)
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt as stop:
        _log.info("Stopped. %s", stop)
        return 128 + (stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:
        reporting.discard(sys.stdout)  # The reader, say `head`, has had enough.
        return 141
    except OSError as error:  # a full disk or a folder that cannot be read, which it names
        _log.error("%s", error)
        return 2 if isinstance(error, PermissionError) else 1
