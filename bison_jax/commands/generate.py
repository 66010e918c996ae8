"""The `generate` command."""

import argparse
import inspect
import itertools
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import flags, output_file
from bison_jax.data.examples import Example
from bison_jax.inference.generation import to_line
from bison_jax.inference.journal import Journal
from bison_jax.runtime import VERSION
from bison_jax.runtime.imports import import_function

if TYPE_CHECKING:
    from bison_jax.inference.saved_model import SavedModel

_log = logging.getLogger(__name__)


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


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    controls = flags.controls(arguments)
    saved = find_model(arguments.model)
    if arguments.output:
        flags.protect_inputs(
            arguments.output, [*flags.inputs(arguments, saved.settings), str(saved.folder)]
        )
    is_file = arguments.input is not None
    given = flags.read_sources(arguments, saved.settings) if is_file else [Example(arguments.text)]
    rows, ahead = itertools.tee(itertools.islice(given, arguments.limit))
    controls |= {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
    samples, best = controls.get("samples", 1), controls.get("best", 1)
    cut = empty = 0
    with output_file.opened(arguments.output or "-") as (output, record):
        model = saved.load(Journal(record, _purpose(saved, controls)) if record else None)
        generations = model.stream((row.source for row in ahead), progress=is_file, **controls)
        for number, generation in enumerate(generations):
            if record and number == 0:
                output.truncate()
            if generation.sample == 0:
                row = next(rows)
                cut, empty = cut + generation.truncated, empty + (not row.source.strip())
            extra: dict[str, object] = {"sample": generation.sample} if samples * best > 1 else {}
            if arguments.log_probs:
                extra["log_probs"] = [round(value, 4) for value in generation.log_probs]
            if arguments.log_probs or "beams" in controls or best > 1:
                extra["score"] = round(generation.score, 4)
            output.write(to_line(generation, row.id, **extra))
            output.flush()
    flags.warn_of_cut_sources(cut)
    if empty:
        _log.warning("%d sources were empty.", empty)


def _purpose(saved: "SavedModel", controls: dict[str, Any]) -> tuple[object, ...]:
    """What the outputs depend on, beside the sources."""
    code = None
    if ":" in (strategy := controls["strategy"] or ""):
        module = inspect.getmodule(import_function(strategy, "strategy"))
        code = Path(file).read_bytes() if (file := getattr(module, "__file__", None)) else None
    return VERSION, saved.fingerprint(), sorted(controls.items()), code
