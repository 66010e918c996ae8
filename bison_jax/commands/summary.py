"""What `train` tells a person at the end: some answers as they were uncovered, and the scores."""

import shlex
import sys
import textwrap
from typing import Any

from bison_jax.config import Config
from bison_jax.data import json_files
from bison_jax.formats import predictions_file
from bison_jax.inference.generation import uncovering
from bison_jax.inference.saved_model import find_model
from bison_jax.runtime.log import printable
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training.judging import selection
from bison_jax.training.workdir import place_of


def closing_lines(config: Config, workdir: str, results: dict[str, Scores]) -> str:
    program, lines = sys.argv[0] if sys.argv[0].endswith("bison-jax") else "bison-jax", [""]
    if split := next((split for split in ("test", "dev") if split in results), None):
        scores = results[split]
        lines += [f"Scores on the {scores['examples']} {split} examples, from 0 to 100:"]
        usual = TASKS[config.data.task].selection
        shown = ("micro_accuracy", selection.name_of(config), usual, "bleu_4")
        for name in dict.fromkeys(shown):
            if name in scores:
                lines += [f"  {name:<15}{scores[name]:6.1f}"]
            baselines = [
                f"{baseline} gets {scores[key][name]:.1f}"
                for key, baseline in selection.BASELINES.items()
                if name in scores.get(key, {})
            ]
            if baselines:
                lines[-1] += "  ({})".format(f";\n{26 * ' '}".join(baselines))
    lines += [
        f"All scores are in {workdir}/results.json. Next, talk to the model, or try your data:",
        f"  {shlex.join([program, 'chat', '--model', workdir, '--show'])}",
        f"  {shlex.quote(program)} train FILE --minutes 5",
    ]
    return "\n".join(lines)


def examples(config: Config, workdir: str) -> str:
    """The first `decode.show` examples with distinct references, right or wrong."""
    folder = place_of(workdir).path
    paths = (folder / predictions_file(split) for split in ("test", "dev"))
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        return "No held-out example was scored, so there is none to show."
    distinct: dict[str, dict[str, Any]] = {}
    for _, record in json_files.parse_lines(path.read_bytes().decode().split("\n"), str(path)):
        distinct.setdefault(record["references"][0], record)
    tokenizer = find_model(folder).without_weights().codec.tokenizer
    lines = ["", f"Held-out answers ({TASKS[config.data.task].title}), step by step:"]
    for reference, record in list(distinct.items())[: config.decode.show]:
        source = textwrap.wrap(f"source     {record['source']}", 79, subsequent_indent=11 * " ")
        steps = uncovering(tokenizer.labels(record["token_ids"]), record["order"])
        lines += ["", *source, *(f"  step {step:<3} {slots}" for step, slots in steps.items())]
        lines += [f"output     {record['output']}", f"reference  {reference}"]
    return "\n".join(map(printable, lines))
