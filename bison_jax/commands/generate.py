"""The `generate` command."""

import argparse
import contextlib
import itertools
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from bison_jax.commands import flags
from bison_jax.data.examples import Example
from bison_jax.errors import RunError, UserError
from bison_jax.inference.generation import to_line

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
    add("--batch_size", type=flags.positive, metavar="N", help="examples at work at once")
    add("--log_probs", action="store_true", help="add log-probabilities, and their sum")
    flags.add_controls(parser)


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.inference.saved_model import find_model

    controls = flags.controls(arguments)
    saved = find_model(arguments.model)
    if arguments.output:
        flags.protect_inputs(arguments.output, [arguments.input, str(saved.folder)])
    is_file = arguments.input is not None
    given = flags.read_sources(arguments, saved.settings) if is_file else [Example(arguments.text)]
    rows, ahead = itertools.tee(itertools.islice(given, arguments.limit))
    controls |= {"strategy": arguments.strategy, "batch_size": arguments.batch_size}
    generations = saved.load().stream((row.source for row in ahead), progress=is_file, **controls)
    samples, best = controls.get("samples", 1), controls.get("best", 1)
    cut = empty = 0
    with _writing(arguments.output or "-") as output:
        for generation in generations:
            if generation.sample == 0:
                row = next(rows)
                cut, empty = cut + generation.truncated, empty + (not row.source.strip())
            extra: dict[str, object] = {"sample": generation.sample} if samples * best > 1 else {}
            if arguments.log_probs:
                extra["log_probs"] = [round(value, 4) for value in generation.log_probs]
            if arguments.log_probs or "beams" in controls or best > 1:
                extra["score"] = round(generation.score, 4)
            output.write(to_line(generation, row.id, **extra))
    flags.warn_of_cut_sources(cut)
    if empty:
        _log.warning("%d sources were empty.", empty)


@contextlib.contextmanager
def _writing(output: str) -> Iterator[TextIO]:
    """An earlier file is replaced only by a whole one; a broken-off one stays beside it."""
    if output in ("-", "/dev/stdout", "/dev/fd/1"):
        yield sys.stdout
        return
    path = Path(os.path.expanduser(output))
    is_device = path.exists() and not path.is_file()  # such as a pipe; a folder fails below
    partial = path if is_device else Path(f"{path.resolve()}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        file = partial.open("w", encoding="utf-8")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another path.") from error
    try:
        with file:
            yield file
        if not is_device:
            partial.replace(path.resolve())
    except OSError as error:
        raise RunError(f"Cannot write {output}: {error.strerror}.") from error
    finally:
        if not is_device and partial.exists():
            if partial.stat().st_size:
                _log.info("The rows done so far are in %s.", partial)
            else:
                partial.unlink()
