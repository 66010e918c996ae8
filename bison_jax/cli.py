"""`bison-jax`, and what its commands share: logs on standard error, and one-message errors."""

import argparse
import importlib
import io
import itertools
import logging
import os
import signal
import sys
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import bison_jax
from bison_jax import reporting
from bison_jax.config import Config, TaskName, override, validate
from bison_jax.data import files
from bison_jax.data.examples import Example, Request
from bison_jax.errors import RunError, Stopped, UserError

if typing.TYPE_CHECKING:
    from bison_jax.blueprint import Settings

_log = logging.getLogger(__name__)
_COMMANDS = {
    "train": "train a model, or resume a run, and score it",
    "generate": "write outputs for a text or a file",
    "evaluate": "score predictions, or a model, against a gold file",
    "analyze": "measure and draw where a model looks while it writes",
    "chat": "talk with a model in the terminal",
    "reproduce": "run the paper's experiments, and print its tables",
    "plan": "compile for a TPU without having one, and see what fits",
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


def add_config(parser: argparse.ArgumentParser) -> None:
    summary = "a Python file, or pairs, dd[_fast], sharc[_fast], e2e_cleaned, demo"
    parser.add_argument("--config", required=True, metavar="FILE_OR_NAME", help=summary)


def config(name: str, overrides: Sequence[str]) -> Config:
    chosen = bison_jax.get_config(name)
    for flag, value in settings(overrides):
        if not flag.startswith("config."):
            raise UserError(f"Unknown argument --{flag}. Did you mean --config.{flag}?")
        override(chosen, flag.removeprefix("config."), value)
    validate(chosen)
    return chosen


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


def add_input_format(parser: argparse.ArgumentParser) -> None:
    add, tasks = parser.add_argument, typing.get_args(TaskName)
    add("--task", choices=tasks, metavar="TASK", help="the input's: sharc, dailydialog or pairs")
    add("--source", metavar="COLUMN", help="for pairs, the column, or several: subject,body")


def read_sources(arguments: argparse.Namespace, model: "Settings") -> Iterator[Example]:
    """The rows of --input. Most faults of a file show at once, before any weights are loaded."""
    from bison_jax.tasks import TASKS

    is_own = files.extension(arguments.input) in TASKS[model.task].extensions
    task = TASKS[arguments.task or (model.task if is_own else "pairs")]
    request = Request(source=arguments.source or model.source_column, target=None)
    rows = task.read(arguments.input, request)
    first = next(rows, None)
    if first is None:
        raise UserError(f"{arguments.input} has no examples. Check the file.")
    return itertools.chain([first], rows)


def settings(words: Sequence[str]) -> list[tuple[str, str]]:
    """("config.train.steps", "3") for each --config.train.steps=3."""
    found, rest = [], iter(words)
    for word in rest:
        flag, equals, value = word.partition("=")
        if not (flag.startswith("--") and "." in flag):
            raise UserError(f"Unknown argument {word}. A setting is written --config.KEY=VALUE.")
        if not equals and (value := next(rest, "--")).startswith("--"):
            raise UserError(f"{flag} needs a value: {flag}=VALUE.")
        found.append((flag.removeprefix("--"), value))
    return found


def protect_inputs(output: str, inputs: list[str | None]) -> None:
    path = Path(os.path.expanduser(output))
    for given in filter(None, inputs):
        place = Path(os.path.expanduser(given))
        taken = place.rglob("*") if place.is_dir() else [place]
        if path.exists() and any(file.exists() and path.samefile(file) for file in taken):
            raise UserError(f"--output {output} would overwrite {given}. Choose another name.")


def warn_of_cut_sources(count: int) -> None:
    if count:
        _log.warning("%d sources were longer than the model's limit, and were cut.", count)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def positives(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]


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
