"""The `analyze` command."""

import argparse
import itertools
import json
import logging
import os
from pathlib import Path
from typing import Any

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.runtime.imports import needed

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR --input FILE --output DIR [options]"
    add = parser.add_argument
    flags.add_model(parser, required=True)
    add("--input", required=True, metavar="FILE", help="a file of sources")
    add("--output", required=True, metavar="DIR", help="for attention.json and the figures")
    flags.add_input_format(parser)
    flags.add_limit(parser)
    add("--layer", type=flags.positive, metavar="N", help="from 1 (the last)")
    add("--head", type=flags.positive, metavar="N", help="of the heat maps (the one most ahead)")
    add("--examples", type=flags.positives, metavar="1,2,3", help="the rows to draw (the first 3)")
    add("--format", choices=("png", "pdf"), default="png")


def run(arguments: argparse.Namespace) -> None:
    matplotlib = needed("matplotlib", "analyze")

    from bison_jax.inference.saved_model import find_model

    saved = find_model(arguments.model)
    rows = itertools.islice(flags.read_sources(arguments, saved.settings), arguments.limit)
    sources = [row.source for row in rows]
    examples = arguments.examples or range(1, min(len(sources), 3) + 1)
    if max(examples) > len(sources):
        raise UserError(f"There is no example {max(examples)}. Choose from 1 to {len(sources)}.")
    output = Path(os.path.expanduser(arguments.output))
    flags.protect_inputs(str(output / "attention.json"), [arguments.input])
    model = saved.load()
    if arguments.head:  # A wrong one shows before the long wait.
        model.analyze(sources[:1], arguments.layer).attention(head=arguments.head)
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot make {output}: {error.strerror}. Give a folder.") from error

    analysis = model.analyze(sources, arguments.layer)
    numbers, figures = dict[str, Any](), {}
    if analysis.has_slots:
        heat_maps = [analysis.attention(example, arguments.head) for example in examples]
        numbers = analysis.table() | {"heat_maps": heat_maps}
        figures["heads"] = analysis.head_bars()
        for example in examples:
            figures[f"heat_map_{example}"] = analysis.heat_map(example, arguments.head)
            figures[f"orders_{example}"] = analysis.orders(example)
    if analysis.has_source_map:
        numbers["source_maps"] = list(map(analysis.source_weights, examples))
        figures |= {f"source_map_{example}": analysis.source_map(example) for example in examples}
    (output / "attention.json").write_text(json.dumps(numbers) + "\n")
    with matplotlib.rc_context({"pdf.fonttype": 42}):  # Publishers refuse the default, Type 3.
        for name, figure in figures.items():
            figure.savefig(output / f"{name}.{arguments.format}", dpi=200)
    _log.info("Wrote attention.json and %d figures to %s.", len(figures), output)
    if not analysis.has_slots:
        return
    print(
        f"layer {numbers['layer']}, {len(sources)} examples; mean ± deviation over the heads, in %"
    )
    for part, shares in analysis.table().items():
        if isinstance(shares, dict):
            print(f"{part:<20} {shares['mean']:6.2f} ± {shares['std']:.2f}")
