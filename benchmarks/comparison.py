"""On E2E, BiSon against T5 and GPT-2 on PyTorch, each trained for the same time."""

import argparse
import copy
import json
import statistics
import tempfile
import time
from pathlib import Path

import bison_jax
from benchmarks import isolation
from benchmarks.workload import Contest, Entry
from bison_jax.commands import flags
from bison_jax.config import override
from bison_jax.data.examples import Group, Request, references
from bison_jax.scoring import bleu, tally
from bison_jax.tasks import TASKS

# Our best configuration for half an hour on two cores, as changes to `pairs`.
_OURS = {
    "model.name": "google/bert_uncased_L-2_H-128_A-2",
    "data.max_target_length": "50",
    "train.learning_rate": "1e-3",
}
_PILOT_STEPS = 80
_PEERS = {"t5-small": "fine_tuning.t5", "gpt2": "fine_tuning.gpt2"}
_HEADER = """\
| | minutes | examples seen | `bleu_4` | minus ours | length ratio | `sacrebleu` | outputs/s |
|---|---|---|---|---|---|---|---|"""


def ours(contest: Contest, config: bison_jax.Config, workdir: Path) -> Entry:
    config.train.steps = _steps_within(contest.seconds, config)
    start = time.perf_counter()
    bison_jax.train_and_evaluate(config, workdir)
    training = time.perf_counter() - start
    model = bison_jax.load(workdir)
    model.generate(contest.sources)  # compiles
    start = time.perf_counter()
    outputs = [generation.text for generation in model.generate(contest.sources)]
    seen = config.train.steps * config.train.batch_size
    return Entry(outputs, seen, training, time.perf_counter() - start)


def _steps_within(seconds: float, config: bison_jax.Config) -> int:
    """The schedule needs the number of steps, so a pilot that is thrown away finds the speed."""
    pilot = copy.deepcopy(config)
    pilot.train.steps, pilot.train.log_every = _PILOT_STEPS, 1
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        bison_jax.train_and_evaluate(pilot, folder)
        elapsed = time.perf_counter() - start
        lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    speeds = sorted(json.loads(line)["examples_per_second"] for line in lines)
    # The slowest tenth holds the steps that compile.
    per_step = config.train.batch_size / statistics.harmonic_mean(speeds[len(speeds) // 10 :])
    overhead = elapsed - _PILOT_STEPS * per_step
    return max(1, int((seconds - overhead) / per_step))


def row(name: str, entry: Entry, first: Entry, dev: list[Group]) -> str:
    gold = [references(group) for group in dev]
    scores, counted = bleu.pairs_scores(entry.outputs, gold), bleu.token_tally(entry.outputs, gold)
    lead = tally.difference(counted, bleu.token_tally(first.outputs, gold))
    *_, length, gold_length = counted.counts.sum(axis=0)
    cells = (
        name,
        f"{entry.training_seconds / 60:.1f}",
        f"{entry.examples_seen:,}",
        f"{scores['bleu_4']:.1f} {_interval(tally.intervals(counted))}",
        "" if entry is first else f"{lead['bleu_4']:+.1f} {_interval(lead['intervals'])}",
        f"{length / gold_length:.2f}",
        f"{scores['sacrebleu']:.1f}",
        f"{len(dev) / entry.generation_seconds:.1f}",
    )
    return f"| {' | '.join(cells)} |"


def _interval(intervals: tally.Scores) -> str:
    return "({:.1f} to {:.1f})".format(*intervals["bleu_4"])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.comparison", description=__doc__)
    parser.epilog = "--config.KEY=VALUE changes BiSon's settings."
    add = parser.add_argument
    add("folder", type=Path, help="holds trainset.csv and devset.csv")
    add("workdir", type=Path, help="a new folder, for BiSon's run and everyone's outputs")
    add("--minutes", type=float, default=30, help="of training, for each; default: 30")
    add("--peers", nargs="*", choices=_PEERS, default=list(_PEERS), help="default: both")
    add("--limit", type=int, help="of the dev sources; default: all")
    arguments, rest = parser.parse_known_args()
    workdir = arguments.workdir
    if workdir.exists():  # A run that was resumed would not be timed whole.
        parser.error(f"{workdir} exists already")

    config = bison_jax.get_config("pairs")
    config.data.train, config.data.eval_limit = arguments.folder / "trainset.csv", 0
    config.data.source, config.data.target = "mr", "ref"
    for key, value in _OURS.items():
        override(config, key, value)
    for flag, value in flags.settings(rest):
        override(config, flag.removeprefix("config."), value)
    task = TASKS["pairs"]
    train, dev_rows = (
        list(task.read(f"{arguments.folder}/{split}set.csv", Request(split, "mr", "ref")))
        for split in ("train", "dev")
    )
    dev = task.group(dev_rows)[: arguments.limit]
    pairs = list(zip([example.source for example in train], references(train), strict=True))
    contest = Contest(pairs, [group[0].source for group in dev], 60 * arguments.minutes)

    entries = {"bison_jax": isolation.run("comparison.ours", contest, config, workdir / "run")}
    print(_HEADER)
    for name in ("bison_jax", *arguments.peers):
        if name in _PEERS:
            entries[name] = isolation.run(_PEERS[name], contest)
        lines = (" ".join(output.split()) + "\n" for output in entries[name].outputs)
        (workdir / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
        print(row(name, entries[name], entries["bison_jax"], dev), flush=True)


if __name__ == "__main__":
    main()
