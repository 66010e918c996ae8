"""The `analyze` command measures a model's attention, and saves the numbers and figures."""

import argparse
import itertools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import flags, input_files
from bison_jax.errors import UserError
from bison_jax.runtime.imports import import_required

if TYPE_CHECKING:
    from bison_jax.inference.analysis.analysis import Analysis
    from bison_jax.inference.analysis.figures import Figure

_log = logging.getLogger(__name__)

_NUMBERS_FILE = "attention.json"
_DEFAULT_EXAMPLE_COUNT = 3
_DOTS_PER_INCH = 200
_TRUETYPE_FONTS = {"pdf.fonttype": 42}  # Publishers refuse the default, Type 3.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR --input FILE --output DIR [options]"
    flags.add_model(parser, required=True)
    parser.add_argument("--input", required=True, metavar="FILE", help="a file of sources")
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="for attention.json and the figures"
    )
    flags.add_input_format(parser)
    flags.add_limit(parser)
    parser.add_argument("--layer", type=flags.positive_int, metavar="N", help="from 1 (the last)")
    parser.add_argument(
        "--head", type=flags.positive_int, metavar="N", help="of the heat maps (the one most ahead)"
    )
    parser.add_argument(
        "--examples",
        type=flags.positive_ints,
        metavar="1,2,3",
        help="the rows to draw (the first 3)",
    )
    parser.add_argument("--format", choices=("png", "pdf"), default="png")


def run(arguments: argparse.Namespace) -> None:
    matplotlib = import_required("matplotlib", "analyze")

    from bison_jax.inference.saved_model import find_model

    # 1. Check all that can be checked before the long wait.
    saved = find_model(arguments.model)
    rows = input_files.read_examples(arguments, saved.settings)
    sources = [row.source for row in itertools.islice(rows, arguments.limit)]
    examples = _examples_to_draw(arguments.examples, len(sources))
    folder = Path(os.path.expanduser(arguments.output))
    input_files.refuse_overwriting(str(folder / _NUMBERS_FILE), [arguments.input])
    model = saved.load()
    if arguments.head:
        # This raises if the model has no such head.
        model.analyze(sources[:1], arguments.layer).attention(head=arguments.head)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {folder}: {error.strerror}. Give a folder.") from error

    # 2. Measure and draw.
    analysis = model.analyze(sources, arguments.layer)
    numbers = _collect_numbers(analysis, examples, arguments.head)
    figures = _draw_figures(analysis, examples, arguments.head)

    # 3. Save and print the results.
    (folder / _NUMBERS_FILE).write_text(json.dumps(numbers) + "\n")
    with matplotlib.rc_context(_TRUETYPE_FONTS):
        for name, figure in figures.items():
            figure.savefig(folder / f"{name}.{arguments.format}", dpi=_DOTS_PER_INCH)
    _log.info("Wrote %s and %d figures to %s.", _NUMBERS_FILE, len(figures), folder)
    if analysis.has_slots:
        _print_table(analysis.table(), len(sources))


def _examples_to_draw(requested: list[int] | None, source_count: int) -> Sequence[int]:
    """Returns the numbers of the examples, counted from 1."""
    if not requested:
        return range(1, min(source_count, _DEFAULT_EXAMPLE_COUNT) + 1)
    if max(requested) > source_count:
        raise UserError(f"There is no example {max(requested)}. Choose from 1 to {source_count}.")
    return requested


def _collect_numbers(
    analysis: "Analysis", examples: Sequence[int], head: int | None
) -> dict[str, Any]:
    """Returns the content of attention.json."""
    numbers: dict[str, Any] = {}
    if analysis.has_slots:
        numbers.update(analysis.table())
        numbers["heat_maps"] = [analysis.attention(example, head) for example in examples]
    if analysis.has_source_map:
        numbers["source_maps"] = [analysis.source_weights(example) for example in examples]
    return numbers


def _draw_figures(
    analysis: "Analysis", examples: Sequence[int], head: int | None
) -> dict[str, "Figure"]:
    """Returns the figures by the names of their files."""
    figures: dict[str, Figure] = {}
    if analysis.has_slots:
        figures["heads"] = analysis.head_bars()
        for example in examples:
            figures[f"heat_map_{example}"] = analysis.heat_map(example, head)
            figures[f"orders_{example}"] = analysis.orders(example)
    if analysis.has_source_map:
        for example in examples:
            figures[f"source_map_{example}"] = analysis.source_map(example)
    return figures


def _print_table(table: dict[str, Any], source_count: int) -> None:
    print(f"layer {table['layer']}, {source_count} examples; mean ± deviation over the heads, in %")
    for part, shares in table.items():
        if isinstance(shares, dict):  # The other entries are the layer and the count of examples.
            print(f"{part:<20} {shares['mean']:6.2f} ± {shares['std']:.2f}")
