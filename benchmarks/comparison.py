"""On E2E, BiSon against T5 and GPT-2 on PyTorch, each trained for the same time."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import bison_jax
from benchmarks import isolation
from benchmarks.workload import Contest, Entry
from bison_jax import cli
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


def ours(contest: Contest, config: bison_jax.Config) -> Entry:
    """The schedule needs the number of steps, so a pilot that is thrown away finds the speed."""
    with tempfile.TemporaryDirectory() as folder:
        config.train.steps, config.train.log_every = _PILOT_STEPS, 1
        start = time.perf_counter()
        bison_jax.train_and_evaluate(config, f"{folder}/pilot")
        elapsed = time.perf_counter() - start
        lines = Path(folder, "pilot/metrics.jsonl").read_text().splitlines()
        times = sorted(
            config.train.batch_size / json.loads(line)["examples_per_second"] for line in lines
        )
        per_step = sum(times[: -len(times) // 10]) / len(
            times[: -len(times) // 10]
        )  # none compiles
        overhead = elapsed - _PILOT_STEPS * per_step
        config.train.steps = max(1, int((contest.seconds - overhead) / per_step))
        config.train.log_every = 100

        start = time.perf_counter()
        bison_jax.train_and_evaluate(config, f"{folder}/run")
        training = time.perf_counter() - start
        model = bison_jax.load(f"{folder}/run")
        model.generate(contest.sources)  # compiles
        start = time.perf_counter()
        outputs = [generation.text for generation in model.generate(contest.sources)]
        seen = config.train.steps * config.train.batch_size
        return Entry(outputs, seen, training, time.perf_counter() - start)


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
    add("--minutes", type=float, default=30, help="of training, for each; default: 30")
    add("--peers", nargs="*", choices=_PEERS, default=list(_PEERS), help="default: both")
    add("--limit", type=int, help="of the dev sources; default: all")
    arguments, rest = parser.parse_known_args()

    config = bison_jax.get_config("pairs")
    config.data.train, config.data.eval_limit = arguments.folder / "trainset.csv", 0
    config.data.source, config.data.target = "mr", "ref"
    for key, value in _OURS.items():
        override(config, key, value)
    for flag, value in cli.settings(rest):
        override(config, flag.removeprefix("config."), value)
    task = TASKS["pairs"]
    train, dev_rows = (
        list(task.read(f"{arguments.folder}/{split}set.csv", Request(split, "mr", "ref")))
        for split in ("train", "dev")
    )
    dev = task.group(dev_rows)[: arguments.limit]
    pairs = list(zip([example.source for example in train], references(train), strict=True))
    contest = Contest(pairs, [group[0].source for group in dev], 60 * arguments.minutes)

    first = isolation.run("comparison.ours", contest, config)
    print(
        "| | minutes | examples seen | `bleu_4` | less ours | length ratio | `sacrebleu` ", end=""
    )
    print("| outputs/s |\n" + 8 * "|---" + "|\n" + row("bison_jax", first, first, dev), flush=True)
    for name in arguments.peers:
        print(row(name, isolation.run(_PEERS[name], contest), first, dev), flush=True)


if __name__ == "__main__":
    main()
