"""The flags that several commands share, and the reading of their values."""

import argparse
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.config import Config, override
from bison_jax.data import files, plain_lines
from bison_jax.data.examples import Example, Request
from bison_jax.decoding.controls import CONTROLS
from bison_jax.errors import UserError, check_choice
from bison_jax.settings import Settings
from bison_jax.training import configs

if TYPE_CHECKING:
    from bison_jax.tasks.base import Task

_log = logging.getLogger(__name__)


def add_config(parser: argparse.ArgumentParser, required: bool = True) -> None:
    summary = "a Python file, or pairs, dd[_fast], sharc[_fast], e2e_cleaned, demo"
    parser.add_argument("--config", required=required, metavar="FILE_OR_NAME", help=summary)
    parser.set_defaults(overrides=[])


def config(arguments: argparse.Namespace) -> Config:
    return overridden(configs.read(arguments.config), arguments.overrides)


def overridden(chosen: Config, words: Sequence[str]) -> Config:
    for flag, value in settings(words):
        if not flag.startswith("config."):
            raise UserError(f"Unknown argument --{flag}. Did you mean --config.{flag}?")
        override(chosen, flag.removeprefix("config."), value)
    configs.validate(chosen)
    return chosen


def add_model(parser: "argparse._ActionsContainer", required: bool) -> None:
    summary = "a workdir, model folder or hub name"
    parser.add_argument("--model", required=required, metavar="DIR", help=summary)


def add_strategy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy",
        metavar="NAME",
        help="such as right_to_left, lowest_entropy, one_step_greedy, confidence@0.9 or "
        "module:function",
    )


def add_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--limit", type=positive, metavar="N", help="take the first N examples")


def add_batch_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--batch_size", type=positive, metavar="N", help="examples at work at once")


def add_controls(parser: argparse.ArgumentParser, without: Sequence[str] = ()) -> None:
    """Listed in one paragraph, so that the help fits a screen."""
    shown = []
    for name, control in CONTROLS.items():
        if name not in without:
            kind = control.metadata["kind"]
            how = {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": kind}
            parser.add_argument(f"--{name}", help=argparse.SUPPRESS, **how)
            shown.append(f"--{name} {control.metadata['shown']}".strip())
    parser.epilog = f"controls: {', '.join(shown)}"


def controls(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given."""
    return {k: value for k, value in vars(arguments).items() if k in CONTROLS and value is not None}


def task(name: str) -> "Task":
    from bison_jax.tasks import TASKS  # Its libraries take a second, which `--help` need not wait.

    check_choice("--task", name, TASKS)
    return TASKS[name]


def add_input_format(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--task", metavar="TASK", help="the input's: sharc, dailydialog or pairs")
    add("--source", metavar="COLUMN", help="for pairs, the column, or several: subject,body")
    add_reading(parser)


def add_reading(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="such as cp1252 (UTF-8, 16 or 32)")
    parser.add_argument("--sheet", metavar="NAME", help="of a workbook (the one that fits)")


def request(arguments: argparse.Namespace, source: str, target: str | None) -> Request:
    return Request("test", arguments.source or source, target, arguments.encoding, arguments.sheet)


def refuse_unused(arguments: argparse.Namespace, names: Sequence[str], where: str) -> None:
    for name in names:
        if getattr(arguments, name) is not None:
            raise UserError(f"--{name} has no effect {where}. Drop it.")


def read_sources(
    arguments: argparse.Namespace, model: Settings, column: str | None = None
) -> Iterator[Example]:
    """The rows of --input, with that column as their target.

    Most faults of a file show at once, before any weights are loaded.
    """
    from bison_jax.tasks import as_read_by

    is_own = files.extension(arguments.input) in task(model.task).extensions
    read = as_read_by(model.task, task(arguments.task or (model.task if is_own else "pairs"))).read
    if column and read is not task("pairs").read:
        raise UserError(f"Only a file of pairs has a column {column!r}. Add --task pairs.")
    if read is not task("pairs").read:
        refuse_unused(arguments, ("source", "sheet"), "on a data set's own files")
    rows = read(arguments.input, request(arguments, model.source_column, column))
    first = next(rows, None)
    if first is None:
        raise UserError(f"{arguments.input} has no examples. Check the file.")
    return itertools.chain([first], rows)


def inputs(arguments: argparse.Namespace, model: Settings) -> list[str | None]:
    """The files that --input stands for."""
    wanted = request(arguments, model.source_column, None)
    return [arguments.input, *(plain_lines.parallel_files(arguments.input or "", wanted) or [])]


def settings(words: Sequence[str]) -> list[tuple[str, str]]:
    """("config.train.steps", "3") for each --config.train.steps=3."""
    found = []
    for word in words:
        flag, equals, value = word.partition("=")
        if not (flag.startswith("--") and "." in flag):
            raise UserError(f"Unknown argument {word}. A setting is written --config.KEY=VALUE.")
        if not equals:
            raise UserError(f"{flag} needs a value: {flag}=VALUE.")
        found.append((flag.removeprefix("--"), value))
    return found


def protect_inputs(output: str, inputs: list[str | None], flag: str = "--output") -> None:
    path = Path(os.path.expanduser(output))
    for given in filter(None, inputs):
        place = Path(os.path.expanduser(given))
        taken = place.rglob("*") if place.is_dir() else [place]
        if path.exists() and any(file.exists() and path.samefile(file) for file in taken):
            raise UserError(f"{flag} {output} would overwrite {given}. Choose another name.")


def warn_of_limits(cut: int, unfinished: int) -> None:
    if cut:
        _log.warning("%d sources were longer than the model's limit, and were cut.", cut)
    if unfinished:
        _log.warning("%d outputs reached a limit before the model ended them.", unfinished)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not {text!r}")
    return int(text)


def positives(text: str) -> list[int]:
    return [positive(part.strip()) for part in text.split(",")]
