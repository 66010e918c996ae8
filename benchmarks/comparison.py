"""Compares `bison-jax train` with no settings against T5 or GPT-2 fine-tuned for the same time."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import isolation, markdown
from benchmarks.workload import Contest, Entry
from bison_jax.data.examples import Example, Group, ReadRequest, references
from bison_jax.scoring import bleu, tally
from bison_jax.tasks import TASKS

DEV_FILE = "dev.json"  # in each data set's folder of the workdir: each source and its references
_CONTENDERS = ("bison_jax", "t5-small", "gpt2")
_DEFAULT_CONTENDERS = ("bison_jax", "t5-small")
_PILOT_DEV_PAIRS = 128


class DataSet(NamedTuple):
    """Names a data set's files, its columns, and the score that it is judged by."""

    train: str
    dev: str
    score: str
    source: str = "source"
    target: str = "target"
    suits_t5: bool = True  # T5's vocabulary lacks braces, phonemes and Vietnamese letters.


def in_suite_folder(name: str, score: str, suits_t5: bool = True) -> DataSet:
    return DataSet(
        f"suite/{name}/train.jsonl.gz", f"suite/{name}/dev.jsonl.gz", score, suits_t5=suits_t5
    )


DATA_SETS = {
    "snips_json": in_suite_folder("snips_json", "exact_match", suits_t5=False),
    "g2p_fre": in_suite_folder("g2p_fre", "exact_match", suits_t5=False),
    "webnlg": in_suite_folder("webnlg", "bleu_4"),
    "canard": in_suite_folder("canard", "bleu_4"),
    "squad_qg": in_suite_folder("squad_qg", "rouge_l"),
    "e2e": DataSet("e2e/trainset.csv", "e2e/devset.csv", "bleu_4", source="mr", target="ref"),
    "vilexnorm": DataSet(
        "vilexnorm/train.csv",
        "vilexnorm/dev.csv",
        "sacrebleu",
        source="original",
        target="normalized",
        suits_t5=False,
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder with suite/, e2e/ and vilexnorm/")
    add("workdir", type=Path, help="keeps results and models; what it has is not measured again")
    add("--minutes", type=float, default=5, help="for each; default: 5")
    add("--tasks", nargs="+", choices=DATA_SETS, default=list(DATA_SETS), help="default: all")
    add("--contenders", nargs="+", choices=_CONTENDERS, default=_DEFAULT_CONTENDERS)
    add("--rate", type=float, help="the peers' learning rate; default: the best of three pilots")
    arguments = parser.parse_args()

    print(markdown.header("task", "dev sources", "score", *arguments.contenders))
    for name in arguments.tasks:
        print(markdown.row(*_compare_on(name, arguments)), flush=True)


def cell(entry: Entry, dev: Sequence[Group], score: str) -> str:
    """Returns the score of all that the entry wrote, with the interval where there is one."""
    golds = [references(group) for group in dev[: len(entry.outputs)]]
    text = f"{bleu.pairs_scores(entry.outputs, golds)[score]:.1f}"
    interval = tally.intervals(bleu.pairs_tally(entry.outputs, golds)).get(score)
    if interval:
        low, high = interval
        text += f" ({low:.1f} to {high:.1f})"
    return f"{text} in {entry.training_seconds / 60:.1f} minutes"


def _compare_on(name: str, arguments: argparse.Namespace) -> list[str]:
    """Trains each contender on a data set, and returns the cells of its row in the table."""
    data_set = DATA_SETS[name]
    contest, dev = read_data_set(data_set, arguments.data)
    folder = arguments.workdir / name
    folder.mkdir(parents=True, exist_ok=True)
    dev_rows = [(group[0].source, references(group)) for group in dev]
    (folder / DEV_FILE).write_text(json.dumps(dev_rows))

    cells = []
    for contender in arguments.contenders:
        if contender == "t5-small" and not data_set.suits_t5:
            cells.append("cannot spell it")
            continue
        model_folder = folder / f"{contender}-{arguments.minutes:g}-minutes"
        if contender == "bison_jax":
            entry = _our_entry(data_set, model_folder, arguments)
            # Of a large dev set it scores only the start, and so do the peers.
            contest = contest._replace(sources=contest.sources[: len(entry.outputs)])
        else:
            entry = _peer_entry(contender, contest, model_folder, arguments)
        entry = entry._replace(outputs=entry.outputs[: len(contest.sources)])
        cells.append(cell(entry, dev, data_set.score))
    return [name, f"{len(contest.sources):,}", data_set.score, *cells]


def read_data_set(data_set: DataSet, data_folder: Path) -> tuple[Contest, list[Group]]:
    """Returns what the peers are given, and the dev examples grouped by their source."""
    task = TASKS["pairs"]

    def read(split: str, file: str) -> list[Example]:
        request = ReadRequest(split, data_set.source, data_set.target)
        return list(task.read(str(data_folder / file), request))

    train_rows = read("train", data_set.train)
    dev_rows = read("dev", data_set.dev)
    dev_groups = task.group(dev_rows)
    stride = max(1, len(dev_rows) // _PILOT_DEV_PAIRS)
    contest = Contest(
        train=_as_pairs(train_rows),
        dev=_as_pairs(dev_rows[::stride]),
        sources=[group[0].source for group in dev_groups],
    )
    return contest, dev_groups


def _as_pairs(rows: list[Example]) -> list[tuple[str, str]]:
    return [(row.source, row.target or "") for row in rows]


def _our_entry(data_set: DataSet, model_folder: Path, arguments: argparse.Namespace) -> Entry:
    def train() -> Entry:
        return _train_ours(data_set, arguments.data, arguments.minutes, model_folder)

    return _cached_entry(model_folder, train)


def _peer_entry(
    peer: str, contest: Contest, model_folder: Path, arguments: argparse.Namespace
) -> Entry:
    def run_pilots() -> float:
        return isolation.run("fine_tuning.best_rate", peer, contest)

    rate = arguments.rate or cached(model_folder.parent / f"{peer}-rate.json", run_pilots)
    seconds = 60 * arguments.minutes

    def train() -> Entry:
        return isolation.run("fine_tuning.compete", peer, contest, rate, seconds, model_folder)

    return _cached_entry(model_folder, train)


def _train_ours(data_set: DataSet, data_folder: Path, minutes: float, model_folder: Path) -> Entry:
    """Trains as a user does for the first time: reading, compiling and scoring are in the time."""
    with tempfile.TemporaryDirectory() as folder:
        workdir = Path(folder, "run")
        command = [
            sys.executable,
            "-m",
            "bison_jax.train",
            str(data_folder / data_set.train),
            f"--dev={data_folder / data_set.dev}",
            f"--source={data_set.source}",
            f"--target={data_set.target}",
            f"--minutes={minutes}",
            f"--workdir={workdir}",
        ]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}
        start = time.perf_counter()
        subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
        seconds = time.perf_counter() - start
        shutil.copytree(workdir / "model", model_folder, dirs_exist_ok=True)
        return _read_entry(workdir, seconds)


def _read_entry(workdir: Path, seconds: float) -> Entry:
    train_config = json.loads((workdir / "config.json").read_bytes())["train"]
    lines = (workdir / "dev_predictions.jsonl").read_bytes().splitlines()
    return Entry(
        outputs=[json.loads(line)["output"] or "" for line in lines],
        examples_seen=train_config["steps"] * train_config["batch_size"],
        training_seconds=seconds,
        learning_rate=train_config["learning_rate"],
    )


def _cached_entry(model_folder: Path, train: Callable[[], Entry]) -> Entry:
    """Returns the entry that is recorded beside the model, after training it if there is none."""
    file = model_folder.parent / f"{model_folder.name}.json"
    return Entry(*cached(file, train))


def cached(file: Path, measure: Callable[[], Any]) -> Any:
    """Returns what `measure` gives, from the file if an earlier command has measured it."""
    if not file.exists():
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


if __name__ == "__main__":
    main()
