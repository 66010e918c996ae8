"""The comparisons. Each yields the lines of its table as they are measured."""

import dataclasses
import functools
import json
import math
import operator
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import bison_jax
from benchmarks import arithmetic, exported, isolation, serving, trained
from benchmarks.comparison import DEV_FILE
from benchmarks.workload import (
    Job,
    Measurement,
    Pair,
    batch_size,
    epoch_of,
    fastest,
    limits,
    middle_bucket,
    nested_samples,
    read_pairs,
    typical_steps,
)
from bison_jax.models import backbone, hub
from bison_jax.runtime.imports import optional

_TITLES = {"sharc": "ShARC", "dd": "DailyDialog"}
# Examples at scale 1, for a minute or two each on two cores.
_SAMPLES = {
    "sharc": {"plain": 12, "exact": 64, "single": 16, "batched": 64, "block": 512},
    "dd": {"plain": 4, "exact": 16, "single": 16, "batched": 64, "block": 512},
}
_BUCKET_SAMPLES = {"sharc": 128, "dd": 64}
_TRAINING_STEPS = {"sharc": 8, "dd": 4}
_GPT2_BATCH = 16


class Session:
    """The samples, and the measurements that several tables share."""

    def __init__(
        self, backbone_name: str, scale: float, repeats: int, workdir: Path | None
    ) -> None:
        self.backbone, self.scale, self.repeats = backbone_name, scale, repeats
        self.workdir = workdir  # with trained models
        description = backbone.read_description(hub.local_folder(backbone_name, False))
        self.encoder = backbone.encoder_config(description)
        self._samples: dict[str, dict[str, list[Pair]]] = {}
        self._measured: dict[str, Measurement] = {}

    @functools.cached_property
    def peak(self) -> tuple[str, str, float, float]:
        return *isolation.run("ours.peak"), isolation.run("peers.peak")

    def config(self, name: str) -> bison_jax.Config:
        config = bison_jax.get_config(name)
        config.model.name = self.backbone
        return config

    def job(self, config: str, sample: str) -> Job:
        data = config.removesuffix("_fast")
        if data not in self._samples:
            sizes = {name: math.ceil(size * self.scale) for name, size in _SAMPLES[data].items()}
            samples = nested_samples(read_pairs(self.config(data)), list(sizes.values()))
            self._samples[data] = {name: samples[size] for name, size in sizes.items()}
        return Job(self.config(config), self._samples[data][sample], self.repeats)

    def measure(self, function: str, job: Job) -> Measurement:
        key = repr((function, job))
        if key not in self._measured:
            self._measured[key] = isolation.run(function, job)
        return self._measured[key]


def peak(session: Session) -> Iterator[str]:
    device, dtype, in_jax, in_torch = session.peak
    yield (
        f"\nLarge {dtype} matrix products on {device}: {in_jax / 1e9:.0f} GFLOP/s in JAX, "
        f"{in_torch / 1e9:.0f} in PyTorch. The peak is the higher."
    )


def exact(session: Session) -> Iterator[str]:
    for data, title in _TITLES.items():
        yield from _header(f"{title}, left to right", "× plain", "of peak", "same tokens")
        job = session.job(data, "exact")
        ours = session.measure("ours.generate", job)
        expected = {pair.text: tokens for pair, tokens in zip(job.pairs, ours.outputs, strict=True)}
        for name, function, its_job in (
            ("plain", "peers.generate_plain", session.job(data, "plain")),
            ("tuned", "peers.generate_tuned", job),
            ("bison_jax", "ours.generate", job),
        ):
            result = session.measure(function, its_job)
            outputs = zip(its_job.pairs, result.outputs, strict=True)
            same = sum(tokens == expected[pair.text] for pair, tokens in outputs)
            yield _row(
                *(name, its_job, result),
                f"{_plain(session, data) / result.seconds:.2f}",
                _share_of_peak(session, its_job, result),
                "" if result is ours else f"{same} of {len(its_job.pairs)}",
            )


def bucket(session: Session) -> Iterator[str]:
    """A small sample leaves each bucket one row. Sources of one bucket run as a large file does."""
    for data, title in _TITLES.items():
        config, count = session.config(data), math.ceil(_BUCKET_SAMPLES[data] * session.scale)
        pairs = nested_samples(middle_bucket(read_pairs(config)), [count])[count]
        job, title = Job(config, pairs, session.repeats), f"{title}, left to right, one bucket"
        yield from _header(title, "× tuned", "of peak", "same tokens")
        tuned, ours = (session.measure(x, job) for x in ("peers.generate_tuned", "ours.generate"))
        same = sum(map(operator.eq, tuned.outputs, ours.outputs))
        for name, result in (("tuned", tuned), ("bison_jax", ours)):
            yield _row(
                *(name, job, result),
                f"{tuned.seconds / result.seconds:.2f}",
                _share_of_peak(session, job, result),
                "" if result is ours else f"{same} of {len(pairs)}",
            )


def products(session: Session) -> Iterator[str]:
    """What stands between the exact path and the peak, whatever the loop around the encoder."""
    yield "\n| the encoder's dense products and nothing else | tokens | of peak |\n|---|---|---|"
    job = session.job("dd", "exact")
    tokens = round(np.mean([len(p.source) for p in job.pairs])) + limits(job.config)[1]
    shapes = arithmetic.dense_shapes(session.encoder)
    operations = 2 * tokens * sum(map(math.prod, shapes))
    for name, function in (("JAX", "ours.products"), ("PyTorch", "peers.products")):
        share = operations / isolation.run(function, shapes, tokens) / max(session.peak[2:])
        yield f"| {name} | {tokens} | {share:.0%} |"


def block(session: Session) -> Iterator[str]:
    yield from _header("DailyDialog, batched", "× plain", "× exact", "of peak")
    exact_seconds = session.measure("ours.generate", session.job("dd", "exact")).seconds
    batched = dataclasses.replace(session.job("dd", "batched"), batch_size=_GPT2_BATCH)
    for name, function, job in (
        ("bison_jax, block", "ours.generate", session.job("dd_fast", "block")),
        (f"GPT-2, batch {_GPT2_BATCH}", "peers.generate_gpt2", batched),
    ):
        result = session.measure(function, job)
        yield _row(
            *(name, job, result),
            f"{_plain(session, 'dd') / result.seconds:.1f}",
            f"{exact_seconds / result.seconds:.1f}",
            "" if job is batched else _share_of_peak(session, job, result),
        )


def single(session: Session) -> Iterator[str]:
    yield from _header("DailyDialog, batch 1", "× GPT-2", "steps")
    job = dataclasses.replace(session.job("dd_fast", "single"), batch_size=1)
    gpt2 = session.measure("peers.generate_gpt2", job)
    yield _row("GPT-2", job, gpt2, "1.00", f"{np.mean([len(p.target) for p in job.pairs]):.1f}")
    # However sure a model is, the steps of `confidence` lie between those of the other two.
    for strategy in ("left_to_right", "confidence", "one_step_greedy"):
        result = session.measure("ours.generate", dataclasses.replace(job, strategy=strategy))
        speed = f"{gpt2.seconds / result.seconds:.2f}"
        yield _row(f"block, `{strategy}`", job, result, speed, f"{result.steps:.1f}")


def training(session: Session) -> Iterator[str]:
    """The paper's batches of 15, with dropout."""
    for data in _TITLES:
        yield from _training_on(session, data)


def _training_on(session: Session, data: str) -> Iterator[str]:
    yield from _header(f"{_TITLES[data]}, training", "× plain")
    job, ours = _training_jobs(session, data)
    config, steps = job.config, ours.train_steps
    batches, size = epoch_of(config, ours.pairs), batch_size(config)
    # Padded to one length, every batch costs the same.
    plain_job = dataclasses.replace(job, pairs=job.pairs[: size * math.ceil(session.scale)])
    plain = session.measure("peers.train_plain", plain_job)
    yield _row("plain", plain_job, plain, "1.00")
    for name, function, its_job in (
        ("tuned", "peers.train_tuned", job),
        ("bison_jax", "ours.train", ours),
    ):
        result = session.measure(function, its_job)
        yield _row(name, job, result, f"{plain.seconds / result.seconds:.2f}")
    slots = limits(config)[1]
    padded = np.mean([batches.width_at(step) for step in steps]) + slots
    needed = np.mean([len(pair.source) for pair in job.pairs]) + slots
    yield f"\nTokens per example: {padded:.0f} in bison_jax's buckets, {needed:.0f} in tuned."


def scaling(session: Session) -> Iterator[str]:
    yield from _header("ShARC, block, scaling", "× time")
    job = session.job("sharc_fast", "batched")
    once = session.measure("ours.generate", job)
    yield _row("once", job, once, "1.0")
    job = dataclasses.replace(job, pairs=10 * job.pairs)
    result = session.measure("ours.generate", job)
    yield _row("ten times over", job, result, f"{10 * result.seconds / once.seconds:.1f}")


def start(session: Session) -> Iterator[str]:
    job = session.job("sharc", "plain")
    # ShARC's means: 5 steps over 93 + 50 tokens. The slots that T = 5 lacks go to the source.
    steps, text = 5, "word " * 136
    with tempfile.TemporaryDirectory() as folder:
        isolation.run("ours.save_timing_model", job, folder, steps)
        command = [sys.executable, "-m", "bison_jax.generate", "--model", folder, "--text", text]
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        yield "\n| from the command | first time, s | again, s |\n|---|---|---|"
        run = functools.partial(subprocess.run, env=environment, check=True, capture_output=True)
        cold, warm = (fastest(lambda: run(command), count)[0] for count in (1, session.repeats))
        yield f"| to the end of `generate --text`, {steps} steps | {cold:.1f} | {warm:.1f} |"

        def to_first_step(workdir: str) -> float:
            flags = ["--config.data.task=demo", "--config.data.eval_limit=0"]
            flags += [f"--config.model.name={session.backbone}", "--config.train.steps=1"]
            command, start = [sys.executable, "-m", "bison_jax.train"], time.time()
            run([*command, "--config", "sharc", "--workdir", workdir, *flags])
            return float(json.loads(Path(workdir, "metrics.jsonl").read_text())["time"]) - start

        cold, warm = (to_first_step(f"{folder}/{name}") for name in ("cold", "warm"))
        yield f"| to the end of the first step of `train` | {cold:.1f} | {warm:.1f} |"


def trained_models(session: Session) -> Iterator[str]:
    if session.workdir is None:
        yield "\nTo time trained models, run benchmarks.comparison, and pass --trained WORKDIR."
    else:
        yield from trained.table(session.workdir, session.scale, session.repeats)


def served(session: Session) -> Iterator[str]:
    """And exported."""
    folder = (session.workdir or Path()) / "e2e"
    models = [x for x in trained.longest_trained(folder).values() if (x / "bison.json").exists()]
    if not models:
        yield "\nTo time the server, run benchmarks.comparison on e2e, and pass --trained WORKDIR."
        return
    sources = [source for source, _ in json.loads((folder / DEV_FILE).read_text())]
    if optional("onnx", "Timing the export"):
        yield from exported.table(models[0], sources[0])
    yield from serving.table(models[0], sources, session.scale)


def alone(session: Session) -> Iterator[str]:
    """Our rows of the tables that need PyTorch."""
    yield from _header("bison_jax alone")
    for title, job in (
        ("ShARC, left to right", session.job("sharc", "exact")),
        ("DailyDialog, left to right", session.job("dd", "exact")),
        ("DailyDialog, block", session.job("dd_fast", "block")),
        ("the same, batch 1", dataclasses.replace(session.job("dd_fast", "single"), batch_size=1)),
    ):
        yield _row(title, job, session.measure("ours.generate", job))
    job, ours = _training_jobs(session, "sharc")
    yield _row("ShARC, training", job, session.measure("ours.train", ours))


def _training_jobs(session: Session, data: str) -> tuple[Job, Job]:
    """The peers' and ours, which is given the whole epoch and the steps of it to run."""
    config = session.config(data)
    pairs = read_pairs(config)
    batches = epoch_of(config, pairs)
    steps = typical_steps(batches, math.ceil(_TRAINING_STEPS[data] * session.scale))
    some = [pairs[i] for step in steps for i in batches.examples_at(step)]
    return Job(config, some, session.repeats), Job(
        config, pairs, session.repeats, train_steps=steps
    )


def _plain(session: Session, data: str) -> float:
    return session.measure("peers.generate_plain", session.job(data, "plain")).seconds


def _share_of_peak(session: Session, job: Job, result: Measurement) -> str:
    model, slots = job.config.model, limits(job.config)[1]
    count, size = (
        (arithmetic.full_layout, slots)
        if model.layout == "full"
        else (arithmetic.block_layout, model.block_size)
    )
    useful = np.mean([count(session.encoder, pair, size) for pair in job.pairs])
    return f"{useful / result.seconds / max(session.peak[2:]):.0%}"


def _header(title: str, *columns: str) -> Iterator[str]:
    names = (title, "examples", "s/example", *columns, "compile, s", "memory, GB")
    yield f"\n| {' | '.join(names)} |"
    yield "|" + "---|" * len(names)


def _row(name: str, job: Job, result: Measurement, *cells: str) -> str:
    compiling = f"{result.compile_seconds:.0f}" if result.compile_seconds else ""
    memory = f"{(result.peak_bytes or 0) / 1e9:.1f}"
    row = (name, str(len(job.pairs)), f"{result.seconds:.3g}", *cells, compiling, memory)
    return f"| {' | '.join(row)} |"
