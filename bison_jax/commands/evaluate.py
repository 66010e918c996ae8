"""The `evaluate` command scores a file of predictions, or a model, against a gold file."""

import argparse
import dataclasses
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bison_jax.commands import flags, input_files, output_file
from bison_jax.commands.generate import warn_of_limits
from bison_jax.data import predictions, sheets
from bison_jax.data.examples import Example, Group, ReadRequest, references
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.records.values import parse_record
from bison_jax.scoring.alignment import align, examples_to_score

if TYPE_CHECKING:
    from bison_jax.inference.saved_model import SavedModel
    from bison_jax.tasks.base import Task

_PYTHON_LIST_OF_STRINGS = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)
_REFUSED_ROWS_SUFFIXES = (".csv", ".tsv", ".xls", ".json")  # formats that --rows does not write


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --task TASK --gold FILE (--predictions FILE | --model DIR)\n"
        "                          [options]"
    )
    parser.add_argument("--task", required=True, metavar="TASK", help="sharc, dailydialog or pairs")
    parser.add_argument(
        "--gold", required=True, metavar="FILE", help="the examples, with their right answers"
    )
    predictions_or_model = parser.add_mutually_exclusive_group(required=True)
    predictions_or_model.add_argument(
        "--predictions", metavar="FILE", help="generate's, plain lines, or ShARC's"
    )
    flags.add_model(predictions_or_model, required=False)
    parser.add_argument(
        "--train", metavar="FILE", help="adds the lookup's scores, and those on the novel part"
    )
    parser.add_argument(
        "--compare", metavar="FILE", help="other predictions: adds the paired difference"
    )
    parser.add_argument(
        "--source", metavar="COLUMN", help="for pairs (the model's, or else 'source')"
    )
    parser.add_argument(
        "--target", metavar="COLUMN", help="for pairs (the model's, or else 'target')"
    )
    flags.add_fields_and_lists(parser, hidden=True)
    flags.add_encoding_and_sheet(parser)
    parser.add_argument(
        "--tokenize", metavar="NAME", help="sacreBLEU's, such as 13a or zh (by the script)"
    )
    parser.add_argument(
        "--rows", metavar="FILE", help="write each example, worst first: .jsonl or .xlsx"
    )
    flags.add_limit(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--strategy", help=argparse.SUPPRESS)
    parser.add_argument("--batch_size", type=flags.positive_int, help=argparse.SUPPRESS)
    flags.add_controls(parser, without=("samples", "best"))
    parser.epilog = (
        "For pairs: --fields and --lists, as for train. "
        "With --model: --strategy NAME, --batch_size N, and generate's controls."
    )


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.scoring import display
    from bison_jax.tasks import as_read_by, context

    # 1. Check the flags.
    task = input_files.task_named(arguments.task)
    controls = flags.given_controls(arguments)
    if arguments.strategy is not None:
        controls["strategy"] = arguments.strategy
    if arguments.model is None:
        flags.refuse_unused(arguments, [*controls, "batch_size"], "on --predictions")
    if not task.is_of_pairs:
        flags.refuse_unused(
            arguments, ("source", "target", "fields", "lists", "sheet"), f"on {task.title}"
        )
    if arguments.fields:
        flags.refuse_unused(arguments, ("target",), "beside --fields")
    if arguments.rows is not None:
        _prepare_rows_path(arguments)
    if arguments.tokenize is not None:
        task = _with_bleu_tokenizer(task, arguments.tokenize)

    # 2. Read the gold file, in the way that the model, if there is one, read its own data.
    saved = None
    if arguments.model is not None:
        from bison_jax.inference.saved_model import find_model

        saved = find_model(arguments.model)
        task = as_read_by(saved.settings.task, task)
    request = input_files.request_for_pairs(arguments, saved.settings if saved else None)
    rows = list(task.read(arguments.gold, request))
    if not rows:
        raise UserError(f"{arguments.gold} has no examples. Check the file.")
    all_groups = task.group(rows)
    groups = all_groups[: arguments.limit]
    read_train = None
    if arguments.train is not None:
        read_train = _train_reader(task, arguments.train, request)

    # 3. Collect the outputs of each system: the one to score, and then the one of --compare.
    # The files are read first, so that their faults show before the wait for the model.
    systems = []
    gold_record = parse_record(rows[0].target or "")
    errors: dict[str, str] = {}  # by source, for the system to score
    for path in (arguments.predictions, arguments.compare):
        if path is not None:
            file = predictions.read(path, gold_record)
            systems.append(align(file, rows, all_groups, len(groups), task.has_own_ids))
            if path == arguments.predictions:
                errors = _errors_by_source(file.predictions)
    if saved is not None:
        generations = _generate(saved, groups, arguments.batch_size, controls)
        systems.insert(0, [[generation.text] for generation in generations])
        errors = _errors_by_source(generations)
    groups, outputs_by_system = examples_to_score(groups, *systems)
    outputs = outputs_by_system[0]

    # 4. Score them.
    if request.lists != "answer":
        _refuse_lists_as_targets(arguments.gold, references(rows), outputs)
    scores = task.score(outputs, groups) | context.context(task, outputs, groups, read_train)
    if arguments.compare is not None:
        scores["difference"] = context.difference(task, outputs, outputs_by_system[1], groups)
    if arguments.rows is not None:
        scored_rows = context.worst_first(task, outputs, groups)
        _write_rows(arguments.rows, [_with_error(row, errors) for row in scored_rows])
    print(json.dumps(scores) if arguments.json else display.as_text(scores))


def _with_bleu_tokenizer(task: "Task", tokenizer_name: str) -> "Task":
    from bison_jax.scoring import bleu

    if task.metrics is not bleu.pairs_scores:
        raise UserError(f"--tokenize is for sacreBLEU, which {task.title} lacks. Drop it.")
    bleu.check_tokenizer(tokenizer_name)
    metrics = functools.partial(bleu.pairs_scores, tokenize=tokenizer_name)
    return dataclasses.replace(task, metrics=metrics)


def _train_reader(
    task: "Task", path: str, gold_request: ReadRequest
) -> Callable[[], Iterator[Example]]:
    """Returns a function that reads the training rows."""
    train_request = dataclasses.replace(gold_request, split="train")
    read_train = functools.partial(task.read, path, train_request)
    next(read_train(), None)  # A fault of this file shows before the wait for the model.
    return read_train


def _generate(
    saved: "SavedModel", groups: list[Group], batch_size: int | None, controls: dict[str, Any]
) -> list[Generation]:
    sources = [group[0].source for group in groups]
    generations = saved.load().generate(sources, batch_size=batch_size, progress=True, **controls)
    truncated = sum(generation.truncated for generation in generations)
    unfinished = sum(not (generation.finished or generation.error) for generation in generations)
    warn_of_limits(truncated, unfinished)
    return generations


def _errors_by_source(
    outputs: Sequence[Generation | predictions.PredictionEntry],
) -> dict[str, str]:
    return {each.source: each.error for each in outputs if each.error and each.source is not None}


def _with_error(row: dict[str, Any], errors_by_source: dict[str, str]) -> dict[str, Any]:
    """Tells a failed output from an empty one, which is what it was scored as."""
    error = errors_by_source.get(row["source"])
    if error is None or row["output"]:
        return row
    return row | {"output": None, "error": error}


def _refuse_lists_as_targets(path: str, targets: list[str], outputs: list[str]) -> None:
    """Raises if each target looks like "['a', 'b']", which is how pandas saves a list."""
    targets_are_lists = all(_PYTHON_LIST_OF_STRINGS.fullmatch(target) for target in targets)
    if targets_are_lists and not any(output.startswith("[") for output in outputs):
        raise UserError(
            f"The targets in {path} look like lists, and no output does. For several references, "
            "save the file as .jsonl, or give each a column, as in --target ref0,ref1."
        )


def _prepare_rows_path(arguments: argparse.Namespace) -> None:
    """Checks the path of --rows, and makes its folder."""
    path = Path(arguments.rows).expanduser()
    if path.suffix.lower() in _REFUSED_ROWS_SUFFIXES or path.is_dir():
        raise UserError(f"--rows writes JSON Lines or a workbook. End {path} in .jsonl or .xlsx.")
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = [
        arguments.gold,
        arguments.predictions,
        arguments.model,
        arguments.train,
        arguments.compare,
    ]
    input_files.refuse_overwriting(arguments.rows, inputs, "--rows")


def _write_rows(path: str, rows: list[dict[str, Any]]) -> None:
    if path.lower().endswith(".xlsx"):
        Path(path).expanduser().write_bytes(sheets.to_xlsx({"rows": rows}))
        return
    with output_file.open_output(path) as destination:
        destination.discard_old_rows()
        destination.rows.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
