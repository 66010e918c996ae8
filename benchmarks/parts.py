"""Defines the parts of the benchmark. Each yields the lines of its table as they are measured.

The plain peer is PyTorch's BERT padded to the limit, and the tuned peer has no padding. "Exact"
means the paper's own algorithm, in the full layout.
"""

import dataclasses
import functools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import arithmetic, exported, isolation, markdown, serving, trained
from benchmarks.comparison import DEV_FILE
from benchmarks.suite import Suite
from benchmarks.workload import (
    Measurement,
    TimingJob,
    batch_size,
    epoch_of,
    fastest,
    limits,
    middle_bucket,
    nested_samples,
    read_pairs,
    typical_steps,
)
from bison_jax.runtime.imports import import_optional

_TITLES = {"sharc": "ShARC", "dd": "DailyDialog"}
# These two counts hold at scale 1.
_BUCKET_SAMPLE_SIZES = {"sharc": 128, "dd": 64}
_TRAINING_STEPS = {"sharc": 8, "dd": 4}
_GPT2_BATCH_SIZE = 16
# ShARC's means are 5 steps over 93 + 50 tokens. The slots that T = 5 lacks go to the source.
_START_UP_STEPS = 5
_START_UP_SOURCE = "word " * 136


def peak(suite: Suite) -> Iterator[str]:
    """Measures the speed of large matrix products, which the other parts give shares of."""
    device, dtype, in_jax, in_pytorch = suite.peak
    yield (
        f"\nLarge {dtype} matrix products on {device}: {in_jax / 1e9:.0f} GFLOP/s in JAX, "
        f"{in_pytorch / 1e9:.0f} in PyTorch. The peak is the higher."
    )


def exact(suite: Suite) -> Iterator[str]:
    """Times the paper's algorithm against both peers, and checks that all write the same."""
    for data_set, title in _TITLES.items():
        yield _header(f"{title}, left to right", "× plain", "of peak", "same tokens")
        exact_job = suite.job(data_set, "exact")
        ours = suite.measure("ours.generate", exact_job)
        texts = [pair.text for pair in exact_job.pairs]
        our_output_by_text = dict(zip(texts, ours.outputs, strict=True))

        for name, function, job in (
            ("plain", "peers.generate_plain", suite.job(data_set, "plain")),
            ("tuned", "peers.generate_tuned", exact_job),
            ("bison_jax", "ours.generate", exact_job),
        ):
            result = suite.measure(function, job)
            speed_up = f"{_plain_seconds(suite, data_set) / result.seconds:.2f}"
            agreement = ""
            if result is not ours:
                our_outputs = [our_output_by_text[pair.text] for pair in job.pairs]
                agreement = _agreement(result.outputs, our_outputs)
            yield _row(name, job, result, speed_up, _share_of_peak(suite, job, result), agreement)


def bucket(suite: Suite) -> Iterator[str]:
    """Times sources of one bucket, which run as a large file does.

    A small sample of all lengths leaves each bucket only one row.
    """
    for data_set, title in _TITLES.items():
        config = suite.config(data_set)
        count = suite.scaled(_BUCKET_SAMPLE_SIZES[data_set])
        samples = nested_samples(middle_bucket(read_pairs(config)), [count])
        job = TimingJob(config, samples[count], suite.repeats)

        yield _header(f"{title}, left to right, one bucket", "× tuned", "of peak", "same tokens")
        tuned = suite.measure("peers.generate_tuned", job)
        ours = suite.measure("ours.generate", job)
        agreement = _agreement(tuned.outputs, ours.outputs)
        yield _row("tuned", job, tuned, "1.00", _share_of_peak(suite, job, tuned), agreement)
        speed_up = f"{tuned.seconds / ours.seconds:.2f}"
        yield _row("bison_jax", job, ours, speed_up, _share_of_peak(suite, job, ours), "")


def products(suite: Suite) -> Iterator[str]:
    """Times the encoder's matrix products alone.

    They show what stands between the exact path and the peak, whatever the loop around the encoder.
    """
    title = "the encoder's dense products and nothing else"
    yield "\n" + markdown.header(title, "tokens", "of peak")
    job = suite.job("dd", "exact")
    _, slot_count = limits(job.config)
    tokens = round(np.mean([len(pair.source) for pair in job.pairs])) + slot_count
    shapes = arithmetic.dense_shapes(suite.encoder)
    operations = 2 * tokens * sum(math.prod(shape) for shape in shapes)
    for name, function in (("JAX", "ours.products"), ("PyTorch", "peers.products")):
        seconds = isolation.run(function, shapes, tokens)
        share = operations / seconds / suite.peak.highest
        yield markdown.row(name, str(tokens), f"{share:.0%}")


def block(suite: Suite) -> Iterator[str]:
    """Times the block layout against GPT-2, both in batches."""
    yield _header("DailyDialog, batched", "× plain", "× exact", "of peak")
    exact_seconds = suite.measure("ours.generate", suite.job("dd", "exact")).seconds

    def speed_ups(result: Measurement) -> tuple[str, str]:
        over_plain = _plain_seconds(suite, "dd") / result.seconds
        over_exact = exact_seconds / result.seconds
        return f"{over_plain:.1f}", f"{over_exact:.1f}"

    job = suite.job("dd_fast", "block")
    ours = suite.measure("ours.generate", job)
    yield _row("bison_jax, block", job, ours, *speed_ups(ours), _share_of_peak(suite, job, ours))

    job = dataclasses.replace(suite.job("dd", "batched"), batch_size=_GPT2_BATCH_SIZE)
    gpt2 = suite.measure("peers.generate_gpt2", job)
    yield _row(f"GPT-2, batch {_GPT2_BATCH_SIZE}", job, gpt2, *speed_ups(gpt2), "")


def single(suite: Suite) -> Iterator[str]:
    """Times the block layout against GPT-2, one source at a time."""
    yield _header("DailyDialog, batch 1", "× GPT-2", "steps")
    job = _single_job(suite)
    gpt2 = suite.measure("peers.generate_gpt2", job)
    mean_steps = np.mean([len(pair.target) for pair in job.pairs])
    yield _row("GPT-2", job, gpt2, "1.00", f"{mean_steps:.1f}")

    # However sure a model is, the steps of `confidence` lie between those of the other two.
    for strategy in ("left_to_right", "confidence", "one_step_greedy"):
        result = suite.measure("ours.generate", dataclasses.replace(job, strategy=strategy))
        speed_up = f"{gpt2.seconds / result.seconds:.2f}"
        yield _row(f"block, `{strategy}`", job, result, speed_up, f"{result.steps:.1f}")


def training(suite: Suite) -> Iterator[str]:
    """Times training on the paper's batches of 15, with dropout."""
    for data_set in _TITLES:
        yield from _training_table(suite, data_set)


def scaling(suite: Suite) -> Iterator[str]:
    """Times the same sources once, and ten times over."""
    yield _header("ShARC, block, scaling", "× time")
    job = suite.job("sharc_fast", "batched")
    once = suite.measure("ours.generate", job)
    yield _row("once", job, once, "1.0")

    job = dataclasses.replace(job, pairs=10 * job.pairs)
    tenfold = suite.measure("ours.generate", job)
    yield _row("ten times over", job, tenfold, f"{10 * tenfold.seconds / once.seconds:.1f}")


def start(suite: Suite) -> Iterator[str]:
    """Times `generate` and `train` from the command, without and with the compilation cache."""
    job = suite.job("sharc", "plain")
    with tempfile.TemporaryDirectory() as folder:
        isolation.run("ours.save_timing_model", job, folder, _START_UP_STEPS)
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled"}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
        yield "\n" + markdown.header("from the command", "first time, s", "again, s")

        flags = ["--model", folder, "--text", _START_UP_SOURCE]
        generate = functools.partial(_run_command, "generate", flags, environment)
        cold, _ = fastest(generate, repeats=1)
        warm, _ = fastest(generate, suite.repeats)
        title = f"to the end of `generate --text`, {_START_UP_STEPS} steps"
        yield markdown.row(title, f"{cold:.1f}", f"{warm:.1f}")

        cold = _seconds_to_first_step(suite, f"{folder}/cold", environment)
        warm = _seconds_to_first_step(suite, f"{folder}/warm", environment)
        title = "to the end of the first step of `train`"
        yield markdown.row(title, f"{cold:.1f}", f"{warm:.1f}")


def trained_models(suite: Suite) -> Iterator[str]:
    """Times and scores the models that `benchmarks.comparison` has trained."""
    if suite.workdir is None:
        yield "\nTo time trained models, run benchmarks.comparison, and pass --trained WORKDIR."
    else:
        yield from trained.table(suite.workdir, suite.scale, suite.repeats)


def served(suite: Suite) -> Iterator[str]:
    """Times the export and the server, with the model that `benchmarks.comparison` made for E2E."""
    folder = (suite.workdir or Path()) / "e2e"
    models = [model for model in trained.longest_trained(folder).values() if trained.is_ours(model)]
    if not models:
        yield "\nTo time the server, run benchmarks.comparison on e2e, and pass --trained WORKDIR."
        return
    sources = [source for source, _ in json.loads((folder / DEV_FILE).read_text())]
    if import_optional("onnx", "Timing the export"):
        yield from exported.table(models[0], sources[0])
    yield from serving.table(models[0], sources, suite.scale)


def alone(suite: Suite) -> Iterator[str]:
    """Times only bison_jax, on the jobs of the tables that need PyTorch."""
    yield _header("bison_jax alone")
    for title, job in (
        ("ShARC, left to right", suite.job("sharc", "exact")),
        ("DailyDialog, left to right", suite.job("dd", "exact")),
        ("DailyDialog, block", suite.job("dd_fast", "block")),
        ("the same, batch 1", _single_job(suite)),
    ):
        yield _row(title, job, suite.measure("ours.generate", job))
    peer_job, our_job = _training_jobs(suite, "sharc")
    yield _row("ShARC, training", peer_job, suite.measure("ours.train", our_job))


def _single_job(suite: Suite) -> TimingJob:
    return dataclasses.replace(suite.job("dd_fast", "single"), batch_size=1)


def _training_table(suite: Suite, data_set: str) -> Iterator[str]:
    yield _header(f"{_TITLES[data_set]}, training", "× plain")
    peer_job, our_job = _training_jobs(suite, data_set)
    config = peer_job.config

    # Padded to one length, every batch costs the same, so the plain peer needs few.
    plain_examples = batch_size(config) * suite.scaled(1)
    plain_job = dataclasses.replace(peer_job, pairs=peer_job.pairs[:plain_examples])
    plain = suite.measure("peers.train_plain", plain_job)
    yield _row("plain", plain_job, plain, "1.00")
    for name, function, job in (
        ("tuned", "peers.train_tuned", peer_job),
        ("bison_jax", "ours.train", our_job),
    ):
        result = suite.measure(function, job)
        yield _row(name, peer_job, result, f"{plain.seconds / result.seconds:.2f}")

    batches = epoch_of(config, our_job.pairs)
    _, slot_count = limits(config)
    padded = np.mean([batches.width_at(step) for step in our_job.train_steps]) + slot_count
    unpadded = np.mean([len(pair.source) for pair in peer_job.pairs]) + slot_count
    yield f"\nTokens per example: {padded:.0f} in bison_jax's buckets, {unpadded:.0f} in tuned."


def _training_jobs(suite: Suite, data_set: str) -> tuple[TimingJob, TimingJob]:
    """Returns the peers' job and ours, which train on the same examples.

    Ours has the whole epoch and the steps of it to run. The peers' has only those steps' examples.
    """
    config = suite.config(data_set)
    pairs = read_pairs(config)
    batches = epoch_of(config, pairs)
    steps = typical_steps(batches, suite.scaled(_TRAINING_STEPS[data_set]))
    timed_pairs = []
    for step in steps:
        timed_pairs += [pairs[index] for index in batches.examples_at(step)]
    peer_job = TimingJob(config, timed_pairs, suite.repeats)
    our_job = TimingJob(config, pairs, suite.repeats, train_steps=steps)
    return peer_job, our_job


def _seconds_to_first_step(suite: Suite, workdir: str, environment: dict[str, str]) -> float:
    overrides = [
        "--config.data.task=demo",
        "--config.data.eval_limit=0",
        f"--config.model.name={suite.backbone}",
        "--config.train.steps=1",
    ]
    started = time.time()
    _run_command("train", ["--config", "sharc", "--workdir", workdir, *overrides], environment)
    only_record = json.loads(Path(workdir, "metrics.jsonl").read_text())
    return float(only_record["time"]) - started


def _run_command(name: str, flags: list[str], environment: dict[str, str]) -> None:
    command = [sys.executable, "-m", f"bison_jax.{name}", *flags]
    subprocess.run(command, env=environment, check=True, capture_output=True)


def _plain_seconds(suite: Suite, data_set: str) -> float:
    """Returns the plain peer's seconds for generating an example."""
    return suite.measure("peers.generate_plain", suite.job(data_set, "plain")).seconds


def _agreement(outputs: list[list[int]], our_outputs: list[list[int]]) -> str:
    same = sum(output == ours for output, ours in zip(outputs, our_outputs, strict=True))
    return f"{same} of {len(outputs)}"


def _share_of_peak(suite: Suite, job: TimingJob, result: Measurement) -> str:
    """Returns the share of the peak speed that went into operations which generating needs."""
    model = job.config.model
    if model.layout == "full":
        _, slot_count = limits(job.config)
        counts = [arithmetic.full_layout(suite.encoder, pair, slot_count) for pair in job.pairs]
    else:
        size = model.block_size
        counts = [arithmetic.block_layout(suite.encoder, pair, size) for pair in job.pairs]
    return f"{np.mean(counts) / result.seconds / suite.peak.highest:.0%}"


def _header(title: str, *columns: str) -> str:
    """Returns the header of a table of measurements, which has these columns beside the usual."""
    titles = (title, "examples", "s/example", *columns, "compile, s", "memory, GB")
    return "\n" + markdown.header(*titles)


def _row(name: str, job: TimingJob, result: Measurement, *cells: str) -> str:
    """Returns a line under `_header`, with a cell for each of its further columns."""
    examples = str(len(job.pairs))
    seconds = f"{result.seconds:.3g}"
    compile_seconds = f"{result.compile_seconds:.0f}" if result.compile_seconds else ""
    gigabytes = f"{(result.peak_bytes or 0) / 1e9:.1f}"
    return markdown.row(name, examples, seconds, *cells, compile_seconds, gigabytes)
