"""Scores `bison-jax train FILE` on few rows, beside a small decoder and a tagger at equal time."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import comparison, isolation, markdown
from benchmarks.comparison import DataSet, in_suite_folder
from benchmarks.workload import Contest
from bison_jax.data.examples import Group, references
from bison_jax.runtime.imports import import_optional
from bison_jax.scoring.overlap import is_exact

DATA_SETS = {
    "snips_json": in_suite_folder("snips_json", "exact_match"),
    "ingredients_json": in_suite_folder("ingredients_json", "exact_match"),
    "xsid_deu_json": in_suite_folder("xsid_deu_json", "exact_match"),
    "disfl_qa": DataSet(
        "disfl_qa/train.json", "disfl_qa/dev.json", "exact_match", "disfluent", "original"
    ),
    "textnorm": in_suite_folder("textnorm", "exact_match"),
}
_OURS = "bison_jax"
_PEER_RATES = {"SmolLM2": 3e-4, "tagger": 2e-4}
_SURE_CHANCE = 0.8
_CHART_FILE = "few_rows.png"

# It has the minutes, and under "outputs" a row as `generate` writes it for each dev source.
Run = dict[str, Any]
Scores = dict[str, dict[str, dict[int, float]]]  # by the task, the contender and the rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.few_rows", description=__doc__)
    contenders = [_OURS, *_PEER_RATES]
    add = parser.add_argument
    add("data", type=Path, help="the folder with suite/ and disfl_qa/")
    add("workdir", type=Path, help="keeps the outputs; what it has is not measured again")
    add("--rows", nargs="+", type=int, default=[50, 200, 1000])
    add("--seeds", type=int, default=3, help="each draws other rows; default: 3")
    add("--minutes", type=float, default=5, help="for each; default: 5")
    add("--tasks", nargs="+", choices=DATA_SETS, default=list(DATA_SETS), help="default: all")
    add("--contenders", nargs="+", choices=contenders, default=contenders)
    arguments = parser.parse_args()
    arguments.workdir.mkdir(parents=True, exist_ok=True)

    titles = [
        "minutes",
        "mean `p_correct`",
        f"above {_SURE_CHANCE}",
        "of those, right",
        "unfamiliar",
    ]
    print(markdown.header("exact match on dev", "rows", *arguments.contenders, *titles))
    scores: Scores = {}
    for task in arguments.tasks:
        for line in _lines_of(task, arguments, scores.setdefault(task, {})):
            print(line, flush=True)
    if import_optional("matplotlib", "The chart"):
        _draw_chart(scores).savefig(arguments.workdir / _CHART_FILE, dpi=110)
        print(f"\nThe chart is in {arguments.workdir / _CHART_FILE}.")


def _lines_of(
    task: str, arguments: argparse.Namespace, scores: dict[str, dict[int, float]]
) -> Iterator[str]:
    """Yields a line of the table for each number of rows, and notes its scores."""
    contest, dev = comparison.read_data_set(DATA_SETS[task], arguments.data)
    for row_count in sorted({min(rows, len(contest.train)) for rows in arguments.rows}):
        cells = []
        our_runs: list[Run] = []
        for contender in arguments.contenders:
            if contender == "tagger" and not task.endswith("_json"):
                cells.append("")
                continue
            seeds = range(1, arguments.seeds + 1)
            runs = [_run(contender, task, contest, row_count, seed, arguments) for seed in seeds]
            score = statistics.mean(_percent(_are_right(run, dev)) for run in runs)
            scores.setdefault(contender, {})[row_count] = score
            cells.append(f"{score:.1f}")
            if contender == _OURS:
                our_runs = runs
        yield markdown.row(f"`{task}`", f"{row_count:,}", *cells, *confidence_cells(our_runs, dev))


def confidence_cells(runs: list[Run], dev: list[Group]) -> list[str]:
    """Returns the minutes, and how far the chances could be believed, over all the runs."""
    if not runs:
        return [""] * 5
    rows = [row for run in runs for row in run["outputs"]]
    are_right = [is_right for run in runs for is_right in _are_right(run, dev)]
    chances = [row["p_correct"] or 0 for row in rows]
    are_sure = [chance > _SURE_CHANCE for chance in chances]
    of_the_sure = [right for right, is_sure in zip(are_right, are_sure, strict=True) if is_sure]
    return [
        f"{statistics.mean(run['minutes'] for run in runs):.1f}",
        f"{_percent(chances):.1f}",
        f"{_percent(are_sure):.0f}%",
        f"{_percent(of_the_sure):.0f}%" if of_the_sure else "",
        f"{_percent([row['unfamiliar'] for row in rows]):.1f}%",
    ]


def _are_right(run: Run, dev: list[Group]) -> list[bool]:
    pairs = zip(run["outputs"], dev, strict=True)
    return [is_exact(row["output"] or "", references(group)) for row, group in pairs]


def _percent(shares: list[Any]) -> float:
    return 100 * statistics.fmean(shares)


def _run(
    contender: str, task: str, contest: Contest, rows: int, seed: int, arguments: argparse.Namespace
) -> Run:
    """Returns a contender's run on some of the rows. A larger sample holds the smaller ones."""
    shuffled = random.Random(seed).sample(contest.train, len(contest.train))
    contest = contest._replace(train=shuffled[:rows])

    def measure() -> Run:
        if contender == _OURS:
            return _run_ours(contest, arguments.minutes)
        rate = _PEER_RATES[contender]
        seconds = 60 * arguments.minutes
        entry = isolation.run("fine_tuning.compete", contender, contest, rate, seconds, None)
        outputs = [{"output": output} for output in entry.outputs]
        return {"minutes": entry.training_seconds / 60, "outputs": outputs}

    name = f"{task}-{contender}-{rows}-rows-{arguments.minutes:g}-minutes-{seed}.json"
    return dict(comparison.cached(arguments.workdir / name, measure))


def _run_ours(contest: Contest, minutes: float) -> Run:
    """Trains as a user does for the first time. The run sees nothing of dev."""
    with tempfile.TemporaryDirectory() as folder:

        def write(name: str, rows: list[dict[str, str]]) -> str:
            Path(folder, name).write_text("".join(json.dumps(row) + "\n" for row in rows))
            return f"{folder}/{name}"

        def command(*words: str) -> bytes:
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
            words = (sys.executable, "-m", "bison_jax", *words)
            return subprocess.run(words, env=environment, stdout=subprocess.PIPE, check=True).stdout

        pairs = [{"source": source, "target": target} for source, target in contest.train]
        start = time.perf_counter()
        command(
            "train", write("train.jsonl", pairs), f"--minutes={minutes}", f"--workdir={folder}/run"
        )
        seconds = time.perf_counter() - start
        dev_file = write("dev.jsonl", [{"source": source} for source in contest.sources])
        lines = command("generate", f"--model={folder}/run", f"--input={dev_file}").splitlines()
    return {"minutes": seconds / 60, "outputs": [json.loads(line) for line in lines]}


def _draw_chart(scores: Scores) -> Any:
    """Returns a figure of the score against the rows, with a panel for each task."""
    from matplotlib.figure import Figure

    figure = Figure((3.2 * len(scores), 3.2), layout="constrained")
    for panel, (task, by_contender) in enumerate(scores.items(), start=1):
        axes = figure.add_subplot(1, len(scores), panel, title=task, xscale="log", ylim=(0, 100))
        row_counts = sorted({rows for by_rows in by_contender.values() for rows in by_rows})
        for contender, by_rows in by_contender.items():
            axes.plot(list(by_rows), list(by_rows.values()), "-o", label=contender)
        axes.set_xticks(row_counts, [f"{rows:,}" for rows in row_counts])
        axes.minorticks_off()
        axes.set(xlabel="training rows", ylabel="exact match on dev")
        axes.legend(fontsize="small")
    return figure


if __name__ == "__main__":
    main()
