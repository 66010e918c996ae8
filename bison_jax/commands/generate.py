"""The `generate` command."""

import argparse
import dataclasses
import inspect
import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import flags, output_file
from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.inference.generation import to_line, to_row
from bison_jax.inference.journal import Journal
from bison_jax.runtime import VERSION
from bison_jax.runtime.imports import import_function

if TYPE_CHECKING:
    from bison_jax.inference.saved_model import SavedModel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    parser.usage = "%(prog)s --model DIR (--text TEXT | --input FILE) [options]"
    flags.add_model(parser, required=True)
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--text", help="one source")
    given.add_argument("--input", metavar="FILE", help="a file of sources")
    add("--output", metavar="FILE.jsonl", help="default: standard output")
    flags.add_input_format(parser)
    flags.add_strategy(parser)
    flags.add_limit(parser)
    flags.add_batch_size(parser)
    add("--log_probs", action="store_true", help="add log-probabilities, and their sum")
    flags.add_controls(parser)
    add("--template_column", help=argparse.SUPPRESS)
    parser.epilog = f"{parser.epilog}, --template_column COLUMN"


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    controls = flags.controls(arguments)
    if arguments.input is None:
        flags.refuse_unused(
            arguments, ("task", "source", "encoding", "sheet", "limit"), "on --text"
        )
    saved = find_model(arguments.model)
    if arguments.output:
        flags.protect_inputs(
            arguments.output, [*flags.inputs(arguments, saved.settings), str(saved.folder)]
        )
    is_file, column = arguments.input is not None, arguments.template_column
    if column and ("template" in controls or not is_file):
        raise UserError("--template_column needs --input, and no --template beside it.")
    given: Iterable[Example] = [Example(arguments.text)]
    if is_file:
        given = flags.read_sources(arguments, saved.settings, column)
    rows, ahead = itertools.tee(itertools.islice(given, arguments.limit))
    numbered = enumerate(rows, 1)
    how = {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
    cut = unfinished = failed = 0
    first_error = ""
    with output_file.opened(arguments.output or "-") as (output, record):
        journal = Journal(record, _purpose(saved, controls | how)) if record else None
        model = dataclasses.replace(saved.load(), journal=journal)
        if column:
            ahead, templates = itertools.tee(ahead)
            controls["template"] = (row.target for row in templates)
        decoder = model.decoder(arguments.strategy, arguments.batch_size, **controls)
        generations = model.attempts((row.source for row in ahead), decoder, progress=is_file)
        for number, generation in enumerate(generations):
            if record and number == 0:
                output.truncate()
            if generation.sample == 0:
                place, row = next(numbered)
                if generation.truncated:
                    cut += 1
            if generation.error:
                failed += 1
                first_error = first_error or f"The first is row {place}: {generation.error}"
            elif not generation.finished:
                unfinished += 1
            output.write(to_line(to_row(generation, controls, arguments.log_probs), row.id))
            output.flush()
    flags.warn_of_limits(cut, unfinished)
    if failed:
        raise UserError(f"{failed} rows have an error in place of an output. {first_error}")


def _purpose(saved: "SavedModel", controls: dict[str, Any]) -> tuple[object, ...]:
    """What the outputs depend on, beside the sources."""
    code = None
    if ":" in (strategy := controls["strategy"] or ""):
        module = inspect.getmodule(import_function(strategy, "strategy"))
        code = Path(file).read_bytes() if (file := getattr(module, "__file__", None)) else None
    return VERSION, saved.fingerprint(), sorted(controls.items()), code
