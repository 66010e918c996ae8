"""Reads the files that a command is given, and keeps its output from overwriting them."""

import argparse
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from bison_jax.commands import flags
from bison_jax.config import DataConfig
from bison_jax.data import files, plain_lines
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.errors import UserError, check_choice
from bison_jax.formats import RowRules
from bison_jax.settings import Settings

if TYPE_CHECKING:
    from bison_jax.tasks.base import Task


def task_named(name: str) -> "Task":
    from bison_jax.tasks import TASKS  # Its libraries take a second, which `--help` need not wait.

    check_choice("--task", name, TASKS)
    return TASKS[name]


def request_from_flags(
    arguments: argparse.Namespace, settings: Settings | None, target: str | None
) -> ReadRequest:
    """Returns what to take from a file: what the flags say, and else what the model was given."""
    request = ReadRequest(target=target, encoding=arguments.encoding, sheet=arguments.sheet)
    if settings is not None:
        # A model that does not know which parts of a chat it learnt from had all of them.
        chat = task_named(settings.task).chat_reading(settings.chat or "all")
        request = replace(request, source=settings.source_column, chat=chat)
    return replace(request, source=arguments.source or request.source)


def request_for_pairs(arguments: argparse.Namespace, settings: Settings | None) -> ReadRequest:
    """Returns what to take from a file with targets. The columns default to the model's."""
    target = arguments.target or DataConfig.target
    fields = arguments.fields
    if settings and not (arguments.target or fields):
        target = settings.target_column
        fields = settings.fields
    lists = arguments.lists or (settings.lists if settings else None)
    return request_from_flags(arguments, settings, target).with_targets(target, fields, lists)


def read_examples(
    arguments: argparse.Namespace,
    settings: Settings,
    target_column: str | None = None,
    keeps_cells: bool = False,
) -> Iterator[Example]:
    """Returns the rows of --input, for a model with these settings.

    The first row is read at once, so that most faults of a file show before any weights are loaded.
    """
    from bison_jax.tasks import as_read_by

    # Without --task, a file is in the format of the model's task if its extension fits that.
    has_task_extension = files.extension(arguments.input) in task_named(settings.task).extensions
    default_task = settings.task if has_task_extension else "pairs"
    task = as_read_by(settings.task, task_named(arguments.task or default_task))

    if task.read is not task_named("pairs").read:
        if target_column:
            raise UserError(
                f"Only a file of pairs has a column {target_column!r}. Add --task pairs."
            )
        flags.refuse_unused(arguments, ("source", "sheet"), "on a data set's own files")

    # A row needs an output even if its old target was rejected.
    rules = RowRules(skips_rejected=False)
    request = request_from_flags(arguments, settings, target_column)
    request = replace(request, rules=rules, keeps_cells=keeps_cells)
    rows = task.read(arguments.input, request)
    first_row = next(rows, None)
    if first_row is None:
        raise UserError(f"{arguments.input} has no examples. Check the file.")
    return itertools.chain([first_row], rows)


def paths_of_input(arguments: argparse.Namespace, settings: Settings) -> list[str | None]:
    """Returns --input, and the parallel files of plain lines that it may stand for."""
    request = request_from_flags(arguments, settings, None)
    parallel_paths = plain_lines.parallel_files(arguments.input or "", request) or []
    return [arguments.input, *parallel_paths]


def refuse_overwriting(output: str, inputs: Sequence[str | None], flag: str = "--output") -> None:
    """Raises if the output is one of the inputs, or a file in an input that is a folder."""
    output_path = Path(os.path.expanduser(output))
    if not output_path.exists():
        return
    for name in inputs:
        if not name:
            continue
        input_path = Path(os.path.expanduser(name))
        paths = input_path.rglob("*") if input_path.is_dir() else [input_path]
        if any(path.exists() and output_path.samefile(path) for path in paths):
            raise UserError(f"{flag} {output} would overwrite {name}. Choose another name.")
