"""BiSon against T5 and GPT-2 on PyTorch, each trained for the same time."""

import argparse
import copy
import hashlib
import json
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
from sacrebleu.tokenizers.tokenizer_13a import Tokenizer13a

import bison_jax
from benchmarks import e2e_values, isolation
from benchmarks.workload import Contest, Entry
from bison_jax.commands import flags
from bison_jax.config import override
from bison_jax.data.examples import Group, Request, references
from bison_jax.scoring import bleu, tally
from bison_jax.tasks import TASKS

Row = dict[str, str]  # by column


class DataSet(NamedTuple):
    train: str
    dev: str
    source: str
    target: str
    flags: tuple[str, ...]  # ours, beside `--config pairs`
    peers: tuple[str, ...]
    tally: Callable[[Sequence[str], tally.References], tally.Tally]  # its bleu_4 is compared
    peers_write: int | None = None  # only the first so many dev sources


def _sacrebleu_tally(outputs: Sequence[str], golds: tally.References) -> tally.Tally:
    split = Tokenizer13a()
    counts = bleu.ngram_counts([*map(split, outputs)], [[*map(split, each)] for each in golds])
    return tally.Tally(counts, bleu.cumulative)


DATA_SETS = {
    "e2e": DataSet(
        train="trainset.csv",
        dev="devset.csv",
        source="mr",
        target="ref",
        flags=("--config.model.name=google/bert_uncased_L-2_H-128_A-2",),
        peers=("t5-small", "gpt2"),
        tally=bleu.token_tally,
    ),
    "vilexnorm": DataSet(
        train="train.csv",
        dev="dev.csv",
        source="original",
        target="normalized",
        flags=(
            "--config.model.name=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
            "--config.model.layers=2",
        ),
        peers=("gpt2",),  # T5's vocabulary lacks most Vietnamese letters.
        tally=_sacrebleu_tally,
        peers_write=300,  # GPT-2 spells Vietnamese in bytes, and needs most of an hour for all.
    ),
}
DEV_FILE = "dev.json"  # in the workdir: each source and its references
_CONTENDERS = ("bison_jax", "t5-small", "gpt2")
_PILOT_STEPS, _PILOT_DEV_PAIRS = 80, 128


def ours(contest: Contest, config: bison_jax.Config, seconds: float, keep: Path) -> Entry:
    """The time includes reading the data, compiling and saving."""
    with tempfile.TemporaryDirectory() as folder:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/compiled")
        config.train.steps = config.train.steps or _steps_within(seconds, config)
        start = time.perf_counter()
        bison_jax.train_and_evaluate(config, f"{folder}/run")
        training = time.perf_counter() - start
        rate = json.loads(Path(folder, "run/config.json").read_text())["train"]["learning_rate"]
        model = bison_jax.load(shutil.copytree(f"{folder}/run/model", keep, dirs_exist_ok=True))
        model.warm_up(len(contest.sources), beams=contest.beams)
        start = time.perf_counter()
        outputs = [each.text for each in model.generate(contest.sources, beams=contest.beams)]
        seen = config.train.steps * config.train.batch_size
        return Entry(outputs, seen, training, time.perf_counter() - start, rate)


def _steps_within(seconds: float, config: bison_jax.Config) -> int:
    """The schedule needs the number of steps, so a pilot that is thrown away finds the speed."""
    pilot = copy.deepcopy(config)
    pilot.train.steps, pilot.train.log_every = _PILOT_STEPS, 1
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        bison_jax.train_and_evaluate(pilot, folder)
        elapsed = time.perf_counter() - start
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    times = [config.train.batch_size / json.loads(line)["examples_per_second"] for line in lines]
    # The far slower steps are those that compile.
    per_step = statistics.mean(x for x in times if x < 8 * statistics.median(times))
    overhead = elapsed - _PILOT_STEPS * per_step
    return max(1, int((seconds - overhead) / per_step))


def row(name: str, entry: Entry, first: Entry, dev: list[Group], data_set: DataSet) -> Row:
    """The difference is on the sources that both have written."""
    gold = [references(group) for group in dev]
    count, shared = len(entry.outputs), min(len(entry.outputs), len(first.outputs))
    counted = data_set.tally(entry.outputs, gold[:count])
    both = (data_set.tally(each.outputs[:shared], gold[:shared]) for each in (entry, first))
    lead = tally.difference(*both)
    *_, length, gold_length = counted.counts.sum(axis=0)
    return {
        "": name,
        "minutes": f"{entry.training_seconds / 60:.1f}",
        "rate": f"{entry.learning_rate:g}",
        "examples seen": f"{entry.examples_seen:,}",
        "BLEU": f"{counted.scores()['bleu_4']:.1f} {_interval(tally.intervals(counted))}",
        "minus the first": ""
        if entry is first
        else f"{lead['bleu_4']:+.1f} {_interval(lead['intervals'])}",
        "length ratio": f"{length / gold_length:.2f}",
        "outputs/s": f"{count / entry.generation_seconds:.1f}",
    }


def _values(entry: Entry, contest: Contest) -> Row:
    """Nothing, unless the sources are E2E's."""
    if not (known := e2e_values.known_values(source for source, _ in contest.train)):
        return {}
    stated, made_up = e2e_values.count(entry.outputs, contest.sources, known)
    return {"values stated": f"{stated:.1f}%", "made up, in 100 outputs": f"{made_up:.1f}"}


def _interval(intervals: tally.Scores) -> str:
    return "({:.1f} to {:.1f})".format(*intervals["bleu_4"])


def _read(data_set: DataSet, folder: Path, beams: int) -> tuple[Contest, list[Group]]:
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
    return Contest(train_pairs, few, [group[0].source for group in dev], beams), dev


def _kept(path: Path, function: str, *arguments: Any) -> Any:
    """What the function gives, from the file if an earlier command measured it."""
    if not path.exists():
        path.write_text(json.dumps(isolation.run(function, *arguments)))
    return json.loads(path.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.epilog = "--config.KEY=VALUE changes BiSon's settings."
    add = parser.add_argument
    add("data_set", choices=DATA_SETS)
    add("folder", type=Path, help="holds its train and dev files")
    add("workdir", type=Path, help="keeps results and models; what it has is not measured again")
    add("--minutes", type=float, default=30, help="of training, for each; default: 30")
    add("--contenders", nargs="+", choices=_CONTENDERS, help="default: all that suit the data")
    add("--beams", type=int, default=1, help="for each; default: 1")
    add("--rate", type=float, help="the peers' learning rate; default: the best of three pilots")
    arguments, rest = parser.parse_known_args()
    data_set, seconds = DATA_SETS[arguments.data_set], 60 * arguments.minutes
    contest, dev = _read(data_set, arguments.folder, arguments.beams)
    folder = arguments.workdir / arguments.data_set
    folder.mkdir(parents=True, exist_ok=True)
    golds = [(group[0].source, references(group)) for group in dev]
    (folder / DEV_FILE).write_text(json.dumps(golds))

    config = bison_jax.get_config("pairs")
    config.data.train, config.data.eval_limit = arguments.folder / data_set.train, 0
    config.data.source, config.data.target = data_set.source, data_set.target
    for flag, value in flags.settings([*data_set.flags, *rest]):
        override(config, flag.removeprefix("config."), value)

    entries: list[Entry] = []
    for name in arguments.contenders or ("bison_jax", *data_set.peers):
        path = folder / f"{name}-{arguments.minutes:g}-minutes-{arguments.beams}-beams.json"
        if name == "bison_jax":
            settings = hashlib.sha256(repr(config).encode()).hexdigest()[:8]
            path = path.with_stem(f"{path.stem}-{settings}")
            fields = _kept(path, "comparison.ours", contest, config, seconds, path.with_suffix(""))
        else:
            pilots = folder / f"{name}-rate.json"
            rate = arguments.rate or _kept(pilots, "fine_tuning.best_rate", name, contest)
            path = path.with_stem(f"{path.stem}-{rate:g}")
            part = contest._replace(sources=contest.sources[: data_set.peers_write])
            fields = _kept(
                path, "fine_tuning.compete", name, part, rate, seconds, path.with_suffix("")
            )
        entries.append(Entry(*fields))
        cells = row(name, entries[-1], entries[0], dev, data_set) | _values(entries[-1], contest)
        if len(entries) == 1:
            print(f"| {' | '.join(cells)} |\n{len(cells) * '|---'}|")
        print(f"| {' | '.join(cells.values())} |", flush=True)


if __name__ == "__main__":
    main()
