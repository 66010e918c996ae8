"""The `generate` command writes a row for each output of a text, or of a file of sources."""

import argparse
import dataclasses
import inspect
import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import flags, input_files, output_file, output_table
from bison_jax.data.examples import Example
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation, to_json_line, to_row
from bison_jax.inference.journal import Journal
from bison_jax.runtime import VERSION
from bison_jax.runtime.imports import import_function

if TYPE_CHECKING:
    from bison_jax.inference.model import Model
    from bison_jax.inference.saved_model import SavedModel

_log = logging.getLogger(__name__)

_FLAGS_FOR_FILES = ("task", "source", "encoding", "sheet", "limit")


@dataclasses.dataclass
class _ProblemCounts:
    """Counts what went wrong while the rows were written, to report it at the end."""

    truncated_sources: int = 0
    unfinished_outputs: int = 0
    failed_outputs: int = 0
    first_error: str = ""

    def add(self, generation: Generation, row_number: int) -> None:
        if generation.truncated and generation.sample == 0:
            self.truncated_sources += 1
        if generation.error:
            self.failed_outputs += 1
            if not self.first_error:
                self.first_error = f"The first is row {row_number}: {generation.error}"
        elif not generation.finished:
            self.unfinished_outputs += 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR (--text TEXT | --input FILE) [options]"
    flags.add_model(parser, required=True)
    text_or_input = parser.add_mutually_exclusive_group(required=True)
    text_or_input.add_argument("--text", help="one source")
    text_or_input.add_argument("--input", metavar="FILE", help="a file of sources")
    parser.add_argument("--output", metavar="FILE", help=".jsonl, .csv, .tsv, .xlsx or .parquet")
    flags.add_input_format(parser)
    flags.add_strategy(parser)
    flags.add_limit(parser)
    flags.add_batch_size(parser)
    parser.add_argument(
        "--log_probs", action="store_true", help="add log-probabilities, and their sum"
    )
    flags.add_controls(parser)
    parser.add_argument("--template_column", help=argparse.SUPPRESS)
    parser.epilog = f"{parser.epilog}, --template_column COLUMN"


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    # 1. Check the flags and the input before any weights are loaded.
    controls = flags.given_controls(arguments)
    if arguments.input is None:
        flags.refuse_unused(arguments, _FLAGS_FOR_FILES, "on --text")
    saved = find_model(arguments.model)
    if arguments.output:
        inputs = [*input_files.paths_of_input(arguments, saved.settings), str(saved.folder)]
        input_files.refuse_overwriting(arguments.output, inputs)
    if arguments.template_column and ("template" in controls or arguments.input is None):
        raise UserError("--template_column needs --input, and no --template beside it.")
    table = output_table.table_for(arguments.output)
    examples = _read_examples(arguments, saved, keeps_cells=table is not None)

    # 2. Generate and write. The model reads ahead of the writing, so each has its own iterator.
    examples_to_write, examples_for_model = itertools.tee(examples)
    problems = _ProblemCounts()
    to_bytes = table.to_bytes if table else None
    with output_file.open_output(arguments.output or "-", to_bytes) as destination:
        journal = None
        if destination.journal is not None:
            journal = Journal(destination.journal, _job_identity(saved, arguments, controls))
        model = dataclasses.replace(saved.load(), journal=journal)
        if table:
            table.fields = output_table.field_names(model)
        generations = _generate(model, examples_for_model, arguments, controls)
        row_number = 0
        for generation in generations:
            if row_number == 0:
                destination.discard_old_rows()
            if generation.sample == 0:  # Further samples belong to the same example.
                example = next(examples_to_write)
                row_number += 1
            problems.add(generation, row_number)
            row = to_row(generation, controls, arguments.log_probs)
            if table:
                table.add(example, row)
            destination.rows.write(to_json_line(row, example.id))
            destination.rows.flush()

    # 3. Report what went wrong.
    warn_of_limits(problems.truncated_sources, problems.unfinished_outputs)
    if problems.failed_outputs:
        raise UserError(
            f"{problems.failed_outputs} rows have an error in place of an output. "
            f"{problems.first_error}"
        )


def warn_of_limits(truncated_sources: int, unfinished_outputs: int) -> None:
    if truncated_sources:
        _log.warning(
            "%d sources were longer than the model's limit, and were cut.", truncated_sources
        )
    if unfinished_outputs:
        _log.warning("%d outputs reached a limit before the model ended them.", unfinished_outputs)


def _read_examples(
    arguments: argparse.Namespace, saved: "SavedModel", keeps_cells: bool
) -> Iterable[Example]:
    """Returns the examples to write for. With --template_column, a target holds the template."""
    if arguments.input is None:
        return [Example(arguments.text)]
    examples = input_files.read_examples(
        arguments, saved.settings, arguments.template_column, keeps_cells
    )
    return itertools.islice(examples, arguments.limit)


def _generate(
    model: "Model",
    examples: Iterator[Example],
    arguments: argparse.Namespace,
    controls: dict[str, Any],
) -> Iterable[Generation]:
    """Returns the generations lazily, so that a large file is never held in memory."""
    if arguments.template_column:
        examples, examples_for_templates = itertools.tee(examples)
        templates = (example.target for example in examples_for_templates)
        controls = controls | {"template": templates}
    decoder = model.decoder(arguments.strategy, arguments.batch_size, **controls)
    sources = (example.source for example in examples)
    return model.attempts(sources, decoder, progress=arguments.input is not None)


def _job_identity(
    saved: "SavedModel", arguments: argparse.Namespace, controls: dict[str, Any]
) -> tuple[object, ...]:
    """Returns all that the outputs depend on, apart from the sources."""
    options = controls | {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
    strategy_code = _strategy_source_code(arguments.strategy)
    return VERSION, saved.fingerprint(), sorted(options.items()), strategy_code


def _strategy_source_code(strategy: str | None) -> bytes | None:
    """Returns the file that defines a user's `module:function`, and None for other strategies."""
    if strategy is None or ":" not in strategy:
        return None
    module = inspect.getmodule(import_function(strategy, "strategy"))
    path = getattr(module, "__file__", None)
    return Path(path).read_bytes() if path else None
