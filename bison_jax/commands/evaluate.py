"""The `evaluate` command."""

import argparse
import dataclasses
import functools
import json
import re
from pathlib import Path
from typing import Any

from bison_jax.commands import flags, output_file
from bison_jax.data import predictions, sheets
from bison_jax.data.examples import Request, references
from bison_jax.errors import UserError
from bison_jax.scoring.alignment import align, one_by_one

_LIST = re.compile(r"""\s*\[\s*['"].*['"]\s*\]\s*""", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --task TASK --gold FILE (--predictions FILE | --model DIR)\n"
    parser.usage += "                          [options]"
    add = parser.add_argument
    add("--task", required=True, metavar="TASK", help="sharc, dailydialog or pairs")
    add("--gold", required=True, metavar="FILE", help="the examples, with their right answers")
    scored = parser.add_mutually_exclusive_group(required=True)
    scored.add_argument("--predictions", metavar="FILE", help="generate's, plain lines, or ShARC's")
    flags.add_model(scored, required=False)
    add("--train", metavar="FILE", help="adds the lookup's scores, and those on the novel part")
    add("--compare", metavar="FILE", help="other predictions: adds the paired difference")
    add("--source", metavar="COLUMN", help="for pairs (the model's, or else 'source')")
    add("--target", metavar="COLUMN", help="for pairs (the model's, or else 'target')")
    flags.add_reading(parser)
    add("--tokenize", metavar="NAME", help="sacreBLEU's, such as 13a or zh (by the script)")
    add("--rows", metavar="FILE", help="write each example, worst first: .jsonl or .xlsx")
    flags.add_limit(parser)
    add("--json", action="store_true", help="print one JSON object")
    add("--strategy", help=argparse.SUPPRESS)
    add("--batch_size", type=flags.positive, help=argparse.SUPPRESS)
    flags.add_controls(parser, without=("samples", "best"))
    parser.epilog = "With --model: --strategy NAME, --batch_size N, and generate's controls."


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.scoring import bleu, display
    from bison_jax.tasks import as_read_by, context

    task, saved, columns = flags.task(arguments.task), None, Request()
    controls = flags.controls(arguments)
    controls |= {} if arguments.strategy is None else {"strategy": arguments.strategy}
    if arguments.model is None:
        flags.refuse_unused(arguments, [*controls, "batch_size"], "on --predictions")
    if not task.is_of_pairs:
        flags.refuse_unused(arguments, ("source", "target", "sheet"), f"on {task.title}")
    if arguments.rows is not None:
        _check_rows(arguments)
    if arguments.tokenize is not None:
        if task.metrics is not bleu.pairs_scores:
            raise UserError(f"--tokenize is for sacreBLEU, which {task.title} lacks. Drop it.")
        bleu.check_tokenizer(arguments.tokenize)
        metrics = functools.partial(bleu.pairs_scores, tokenize=arguments.tokenize)
        task = dataclasses.replace(task, metrics=metrics)
    if arguments.model is not None:
        from bison_jax.inference.saved_model import find_model

        saved = find_model(arguments.model)
        task = as_read_by(saved.settings.task, task)
        columns = Request(source=saved.settings.source_column, target=saved.settings.target_column)
    request = flags.request(arguments, columns.source, arguments.target or columns.target)
    rows = list(task.read(arguments.gold, request))
    if not rows:
        raise UserError(f"{arguments.gold} has no examples. Check the file.")
    groups = task.group(rows)
    scored, by_id = groups[: arguments.limit], task.has_own_ids
    train = None
    if arguments.train is not None:
        of_train = dataclasses.replace(request, split="train")
        train = functools.partial(task.read, arguments.train, of_train)
        next(train(), None)  # A fault of this file shows before the wait for the model.
    paths = [path for path in (arguments.predictions, arguments.compare) if path is not None]
    given = (predictions.read(path, arguments.encoding) for path in paths)
    aligned = [align(file, rows, groups, len(scored), by_id) for file in given]
    if saved:
        sources = [group[0].source for group in scored]
        generations = saved.load().generate(
            sources, batch_size=arguments.batch_size, progress=True, **controls
        )
        aligned.insert(0, [[generation.text] for generation in generations])
        cut = sum(generation.truncated for generation in generations)
        flags.warn_of_limits(cut, sum(not (x.finished or x.error) for x in generations))
    scored, (outputs, *others) = one_by_one(scored, *aligned)
    _check_lists(arguments.gold, references(rows), outputs)
    scores = task.score(outputs, scored) | context.context(task, outputs, scored, train)
    if arguments.compare is not None:
        scores["difference"] = context.difference(task, outputs, others[0], scored)
    if arguments.rows is not None:
        _write_rows(arguments.rows, context.worst_first(task, outputs, scored))
    print(json.dumps(scores) if arguments.json else display.as_text(scores))


def _check_lists(path: str, golds: list[str], outputs: list[str]) -> None:
    """pandas saves a list of references as its spelling in Python."""
    if all(map(_LIST.fullmatch, golds)) and not any(x.startswith("[") for x in outputs):
        raise UserError(
            f"The targets in {path} look like lists, and no output does. For several references, "
            "save the file as .jsonl, or give each a column, as in --target ref0,ref1."
        )


def _check_rows(arguments: argparse.Namespace) -> None:
    path = Path(arguments.rows).expanduser()
    if path.suffix.lower() in (".csv", ".tsv", ".xls", ".json") or path.is_dir():
        raise UserError(f"--rows writes JSON Lines or a workbook. End {path} in .jsonl or .xlsx.")
    path.parent.mkdir(parents=True, exist_ok=True)
    inputs = ("gold", "predictions", "model", "train", "compare")
    flags.protect_inputs(arguments.rows, [getattr(arguments, name) for name in inputs], "--rows")


def _write_rows(path: str, rows: list[dict[str, Any]]) -> None:
    if path.lower().endswith(".xlsx"):
        Path(path).expanduser().write_bytes(sheets.workbook({"rows": rows}))
        return
    with output_file.opened(path) as (output, record):
        if record:
            output.truncate()
        output.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
