"""The `evaluate` command."""

import argparse
import dataclasses
import functools
import json
import typing
from collections.abc import Sequence

from bison_jax import api, cli
from bison_jax.config import DataConfig, TaskName
from bison_jax.data import predictions
from bison_jax.data.examples import Request
from bison_jax.errors import UserError
from bison_jax.scoring.alignment import align


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("evaluate")
    parser.usage = "%(prog)s --task TASK --gold FILE (--predictions FILE | --model DIR)\n"
    parser.usage += "                          [options]"
    add = parser.add_argument
    add(
        "--task",
        required=True,
        choices=typing.get_args(TaskName),
        metavar="TASK",
        help="sharc, dailydialog or pairs",
    )
    add("--gold", required=True, metavar="FILE", help="the examples, with their right answers")
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument(
        "--predictions", metavar="FILE", help="generate's output, plain lines, or ShARC's JSON"
    )
    cli.add_model(scored, required=False)
    add("--train", metavar="FILE", help="adds the lookup's scores, and those on the novel part")
    add("--compare", metavar="FILE", help="other predictions: adds the paired difference")
    add("--source", metavar="COLUMN", help="for pairs (the model's, or else 'source')")
    add("--target", metavar="COLUMN", help="for pairs (the model's, or else 'target')")
    cli.add_strategy(parser)
    cli.add_limit(parser)
    add("--json", action="store_true", help="print one JSON object")
    arguments = parser.parse_args(argv)
    return cli.run(lambda: _evaluate(arguments))


def _evaluate(arguments: argparse.Namespace) -> None:
    from bison_jax.scoring import context, display
    from bison_jax.tasks import TASKS

    task = TASKS[arguments.task]
    source, target = _default_columns(arguments.model)
    request = Request(source=arguments.source or source, target=arguments.target or target)
    rows = list(task.read(arguments.gold, request))
    if not rows:
        raise UserError(f"{arguments.gold} has no examples. Check the file.")
    groups = task.group(rows)
    scored = groups[: arguments.limit]
    train = None
    if arguments.train is not None:
        train = functools.partial(
            task.read, arguments.train, dataclasses.replace(request, split="train")
        )
        next(train(), None)  # A fault of this file shows before the wait for the model.
    if arguments.compare is not None:
        others = align(predictions.read(arguments.compare), rows, groups, len(scored))
    if arguments.model is not None:
        generations = api.load(arguments.model).generate(
            [group[0].source for group in scored], strategy=arguments.strategy, progress=True
        )
        outputs = [generation.text for generation in generations]
        cli.warn_of_cut_sources(sum(generation.truncated for generation in generations))
    elif arguments.strategy:
        raise UserError("--strategy has no effect on --predictions. Drop it, or give --model.")
    else:
        outputs = align(predictions.read(arguments.predictions), rows, groups, len(scored))
    scores = task.score(outputs, scored) | context.context(task, outputs, scored, train)
    if arguments.compare is not None:
        scores["difference"] = context.difference(task, outputs, others, scored)
    print(json.dumps(scores) if arguments.json else display.as_text(scores))


def _default_columns(model: str | None) -> tuple[str, str]:
    if model is None:
        return DataConfig.source, DataConfig.target
    from bison_jax.saved_model import find_model

    _, settings = find_model(model)
    return settings.source_column, settings.target_column


if __name__ == "__main__":
    raise SystemExit(main())
