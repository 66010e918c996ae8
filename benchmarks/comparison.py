"""`bison-jax train` with no settings, against T5 or GPT-2 fine-tuned for the same time."""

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

from benchmarks import isolation
from benchmarks.workload import Contest, Entry
from bison_jax.data.examples import Group, Request, references
from bison_jax.scoring import bleu, tally
from bison_jax.tasks import TASKS


class DataSet(NamedTuple):
    train: str
    dev: str
    score: str
    source: str = "source"
    target: str = "target"
    suits_t5: bool = True  # Its vocabulary lacks braces, phonemes and Vietnamese letters.


def _of_the_suite(name: str, score: str, suits_t5: bool = True) -> DataSet:
    files = (f"suite/{name}/{split}.jsonl.gz" for split in ("train", "dev"))
    return DataSet(next(files), next(files), score, suits_t5=suits_t5)


DATA_SETS = {
    "snips_json": _of_the_suite("snips_json", "exact_match", suits_t5=False),
    "g2p_fre": _of_the_suite("g2p_fre", "exact_match", suits_t5=False),
    "webnlg": _of_the_suite("webnlg", "bleu_4"),
    "canard": _of_the_suite("canard", "bleu_4"),
    "squad_qg": _of_the_suite("squad_qg", "rouge_l"),
    "e2e": DataSet("e2e/trainset.csv", "e2e/devset.csv", "bleu_4", "mr", "ref"),
    "vilexnorm": DataSet(
        "vilexnorm/train.csv", "vilexnorm/dev.csv", "sacrebleu", "original", "normalized", False
    ),
}
DEV_FILE = "dev.json"  # in the workdir: each source and its references
_CONTENDERS = ("bison_jax", "t5-small", "gpt2")
_PILOT_DEV_PAIRS = 128


def ours(data_set: DataSet, data: Path, minutes: float, keep: Path) -> Entry:
    """As a user runs it for the first time: reading, compiling and scoring are within the time."""
    flags = {"dev": data / data_set.dev, "source": data_set.source, "target": data_set.target}
    with tempfile.TemporaryDirectory() as folder:
        flags |= {"minutes": str(minutes), "workdir": (run := Path(folder, "run"))}
        command = [sys.executable, "-m", "bison_jax.train", str(data / data_set.train)]
        command += [f"--{name}={value}" for name, value in flags.items()]
        env, start = os.environ | {"JAX_COMPILATION_CACHE_DIR": folder}, time.perf_counter()
        subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=True)
        return entry_of(run, time.perf_counter() - start, keep)


def entry_of(run: Path, seconds: float, keep: Path) -> Entry:
    shutil.copytree(run / "model", keep, dirs_exist_ok=True)
    train = json.loads((run / "config.json").read_bytes())["train"]
    rows = map(json.loads, (run / "dev_predictions.jsonl").read_bytes().splitlines())
    outputs = [row["output"] or "" for row in rows]
    return Entry(outputs, train["steps"] * train["batch_size"], seconds, train["learning_rate"])


def cell(entry: Entry, dev: Sequence[Group], score: str) -> str:
    """The score of all that it wrote, with the interval where there is one."""
    gold = list(map(references, dev[: len(entry.outputs)]))
    found = f"{bleu.pairs_scores(entry.outputs, gold)[score]:.1f}"
    if interval := tally.intervals(bleu.pairs_tally(entry.outputs, gold)).get(score):
        found += " ({:.1f} to {:.1f})".format(*interval)
    return f"{found} in {entry.training_seconds / 60:.1f} minutes"


def _read(data_set: DataSet, folder: Path) -> tuple[Contest, list[Group]]:
    task = TASKS["pairs"]
    train, dev_rows = (
        list(task.read(str(folder / name), Request(split, data_set.source, data_set.target)))
        for split, name in (("train", data_set.train), ("dev", data_set.dev))
    )
    train_pairs, dev_pairs = (
        list(zip([example.source for example in rows], references(rows), strict=True))
        for rows in (train, dev_rows)
    )
    dev, few = task.group(dev_rows), dev_pairs[:: max(1, len(dev_pairs) // _PILOT_DEV_PAIRS)]
    return Contest(train_pairs, few, [group[0].source for group in dev]), dev


def _kept(path: Path, function: Callable[..., Any], *arguments: Any) -> Any:
    """What the function gives, from the file if an earlier command measured it."""
    if not path.exists():
        path.write_text(json.dumps(function(*arguments)))
    return json.loads(path.read_text())


def _row(name: str, arguments: argparse.Namespace) -> list[str]:
    data_set, minutes, folder = DATA_SETS[name], arguments.minutes, arguments.workdir / name
    contest, dev = _read(data_set, arguments.data)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / DEV_FILE).write_text(json.dumps([(x[0].source, references(x)) for x in dev]))
    cells = []
    for contender in arguments.contenders:
        model = folder / f"{contender}-{minutes:g}-minutes"
        record = folder / f"{model.name}.json"
        if contender == "bison_jax":
            entry = Entry(*_kept(record, ours, data_set, arguments.data, minutes, model))
            # Of a large dev set it scores only the start, and so do the peers.
            contest = contest._replace(sources=contest.sources[: len(entry.outputs)])
        elif contender == "t5-small" and not data_set.suits_t5:
            cells.append("cannot spell it")
            continue
        else:
            pilots = (isolation.run, "fine_tuning.best_rate", contender, contest)
            rate = arguments.rate or _kept(folder / f"{contender}-rate.json", *pilots)
            how = ("fine_tuning.compete", contender, contest, rate, 60 * minutes, model)
            entry = Entry(*_kept(record, isolation.run, *how))
        entry = entry._replace(outputs=entry.outputs[: len(contest.sources)])
        cells.append(cell(entry, dev, data_set.score))
    return [name, f"{len(contest.sources):,}", data_set.score, *cells]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="the folder with suite/, e2e/ and vilexnorm/")
    add("workdir", type=Path, help="keeps results and models; what it has is not measured again")
    add("--minutes", type=float, default=5, help="for each; default: 5")
    add("--tasks", nargs="+", choices=DATA_SETS, default=list(DATA_SETS), help="default: all")
    add("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS[:2])
    add("--rate", type=float, help="the peers' learning rate; default: the best of three pilots")
    arguments = parser.parse_args()
    titles = ["task", "dev sources", "score", *arguments.contenders]
    print(f"| {' | '.join(titles)} |\n{len(titles) * '|---'}|")
    for name in arguments.tasks:
        print(f"| {' | '.join(_row(name, arguments))} |", flush=True)


if __name__ == "__main__":
    main()
