"""Writes what `train` tells a person at the end: some answers step by step, and the scores."""

import shlex
import sys
import textwrap
from typing import Any

from etils import epath

from bison_jax.config import Config
from bison_jax.data import json_files
from bison_jax.formats import predictions_file
from bison_jax.inference.generation import uncovering
from bison_jax.inference.saved_model import find_model
from bison_jax.runtime.log import printable
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training.choosing.recipe import score_name
from bison_jax.training.judging import selection
from bison_jax.training.workdir import place_of

_SPLITS_BY_PREFERENCE = ("test", "dev")
_LINE_WIDTH = 79
_SOURCE_INDENT = " " * 11  # to where the text starts after the label "source"
_BASELINE_INDENT = " " * 26  # to where the first baseline starts after a score


def closing_lines(config: Config, workdir: str, results: dict[str, Scores]) -> str:
    """Returns the main scores, and the commands to try next."""
    lines = [""]
    for split in _SPLITS_BY_PREFERENCE:
        if split in results:
            lines += _score_lines(config, split, results[split])
            break
    program = sys.argv[0] if sys.argv[0].endswith("bison-jax") else "bison-jax"
    lines += [
        f"All scores are in {workdir}/results.json. Next, talk to the model, or try your data:",
        f"  {shlex.join([program, 'chat', '--model', workdir, '--show'])}",
        f"  {shlex.quote(program)} train FILE --minutes 5",
    ]
    return "\n".join(lines)


def _score_lines(config: Config, split: str, scores: Scores) -> list[str]:
    """Returns a heading, and a line for each main metric with the baselines' scores beside it."""
    lines = [f"Scores on the {scores['examples']} {split} examples, from 0 to 100:"]
    task_metric = TASKS[config.data.task].selection
    metrics = ("micro_accuracy", score_name(config), task_metric, "bleu_4")
    for metric in dict.fromkeys(metrics):  # without repeats
        if metric in scores:
            lines.append(f"  {metric:<15}{scores[metric]:6.1f}")
        baselines = [
            f"{description} gets {scores[key][metric]:.1f}"
            for key, description in selection.BASELINES.items()
            if metric in scores.get(key, {})
        ]
        if baselines:
            separator = ";\n" + _BASELINE_INDENT
            lines[-1] += f"  ({separator.join(baselines)})"
    return lines


def answers_step_by_step(config: Config, workdir: str) -> str:
    """Shows the first `decode.show` held-out examples with distinct references, right or wrong."""
    folder = place_of(workdir).path
    path = _find_predictions(folder)
    if path is None:
        return "No held-out example was scored, so there is none to show."
    records = _records_with_distinct_references(path)
    tokenizer = find_model(folder).without_weights().codec.tokenizer

    lines = ["", f"Held-out answers ({TASKS[config.data.task].title}), step by step:"]
    for record in records[: config.decode.show]:
        lines.append("")
        source_line = f"source     {record['source']}"
        lines += textwrap.wrap(source_line, _LINE_WIDTH, subsequent_indent=_SOURCE_INDENT)
        tokens = tokenizer.labels(record["token_ids"])
        for step, slots in uncovering(tokens, record["order"]).items():
            lines.append(f"  step {step:<3} {slots}")
        lines.append(f"output     {record['output']}")
        lines.append(f"reference  {record['references'][0]}")
    return "\n".join(printable(line) for line in lines)


def _find_predictions(folder: epath.Path) -> epath.Path | None:
    for split in _SPLITS_BY_PREFERENCE:
        path = folder / predictions_file(split)
        if path.exists():
            return path
    return None


def _records_with_distinct_references(path: epath.Path) -> list[dict[str, Any]]:
    """Returns the first record for each reference in a file of predictions."""
    lines = path.read_bytes().decode().split("\n")
    record_by_reference: dict[str, dict[str, Any]] = {}
    for _, record in json_files.parse_lines(lines, str(path)):
        record_by_reference.setdefault(record["references"][0], record)
    return list(record_by_reference.values())
