"""This times bison_jax with its own decoder and trainer. Only the lengths are held."""

import contextlib
import dataclasses
import functools
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath

from benchmarks.workload import (
    Measurement,
    TimingJob,
    WritingJob,
    WritingResult,
    epoch_of,
    fastest,
    timed_writing,
)
from bison_jax.data.batches import Padded, pad
from bison_jax.decoding import guessing
from bison_jax.inference import jobs, saved_model
from bison_jax.inference.jobs import Output
from bison_jax.inference.model import Model
from bison_jax.method.bison import Bison
from bison_jax.method.passes import DecodeCache, Pass, Query
from bison_jax.models.layers import Params
from bison_jax.runtime import allocator, devices
from bison_jax.training.running.preparing import starting_point
from bison_jax.training.running.trainer import Trainer


@dataclasses.dataclass(frozen=True)
class _HeldToGoldLengths(Bison):
    """Its logits choose [SEP] at the gold length, and nowhere else."""

    def run_pass(
        self, params: Params, sources: Padded[jax.Array], query: Query, cache: DecodeCache | None
    ) -> Pass:
        result = super().run_pass(params, sources, query, cache)
        # The loop knows an example only by its place in a chunk, so look it up by its source.
        is_same = _checksums(sources.ids)[:, None] == params["checksums"]
        ends = query.read == params["lengths"][is_same.argmax(axis=1), None]
        logits = result.prediction.logits.at[:, :, self.special.sep].set(jnp.where(ends, 1e4, -1e4))
        return result._replace(prediction=result.prediction._replace(logits=logits))


def _checksums(source_ids: jax.Array) -> jax.Array:
    factors = jnp.cumprod(jnp.full(source_ids.shape[1], 2654435761, jnp.uint32))
    return (source_ids.astype(jnp.uint32) * factors).sum(axis=1)


def generate(job: TimingJob) -> Measurement:
    model = _load(job)
    sources = [pair.source for pair in job.pairs]
    limit = model.settings.max_source_length
    lengths = [len(pair.target) - 1 for pair in job.pairs]
    checksums = _checksums(jnp.asarray(pad(sources, len(sources), limit).ids))
    network: Any = model.network
    held = _HeldToGoldLengths(network.config, network.special, network.layout)
    model = Model(model.codec, held, {}).with_params(model.params | {"checksums": checksums})

    def work(lengths: list[int] = lengths) -> list[Output]:
        with_lengths = model.with_params(model.params | {"lengths": np.array(lengths)})
        decoder = with_lengths.decoder(job.strategy, job.batch_size)
        return [output for (output,) in decoder.decode([jobs.Job(ids) for ids in sources])]

    measurement = measure(work, lambda: work([0] * len(lengths)), job.repeats, len(sources))
    assert [len(ids) for ids in measurement.outputs] == lengths
    return measurement


def write(job: WritingJob, drafts: int | None) -> WritingResult:
    return _timed(saved_model.find_model(job.folder).load(), job, drafts)


def write_with_hindsight(job: WritingJob) -> WritingResult:
    """Measures the most that better guesses could gain."""
    model = saved_model.find_model(job.folder).load()
    return _timed(with_hindsight(model, job.sources), job, None)


def with_hindsight(model: Model, sources: list[str]) -> Model:
    """Returns the model with a guide that has learnt its outputs for these sources by heart."""
    source_ids = [source.ids for source in model.codec.encode_sources(sources)]
    # A guess must have the right form too, which a generation's token ids lack.
    decoded = model.decoder().decode([jobs.Job(ids) for ids in source_ids])
    output_ids = [[*output.token_ids, model.codec.special.sep] for (output,) in decoded]
    columns = (source_ids, output_ids)
    # Seen so often, a context that occurs once is as sure as a common one.
    often = [pad(100 * rows, 100 * len(rows), max(map(len, rows))) for rows in columns]
    statistics = dataclasses.replace(model.codec.statistics, guessed_percent=100)
    codec = dataclasses.replace(model.codec, statistics=statistics)
    return dataclasses.replace(model, codec=codec, guide=guessing.learn(*often))


def _timed(model: Model, job: WritingJob, drafts: int | None) -> WritingResult:
    def work(sources: list[str]) -> list[str]:
        return [generation.text for generation in model.generate(sources, drafts=drafts)]

    timed_writing(work, job._replace(repeats=1))  # compiles
    return timed_writing(work, job)


def train(job: TimingJob) -> Measurement:
    allocator.keep_freed_memory()  # as `train` does
    model = _load(job)
    batches = epoch_of(job.config, job.pairs)
    trainer = Trainer(job.config, model.network, batches, model.params)
    del model

    def work(steps: Iterable[int] = job.train_steps) -> list[Output]:
        for step in steps:
            trainer.step = step
            jax.block_until_ready(trainer.advance())
        return []

    examples = sum(len(batches.examples_at(step)) for step in job.train_steps)
    one_of_each_shape = {trainer.length_at(step): step for step in job.train_steps}.values()
    return measure(work, lambda: work(one_of_each_shape), job.repeats, examples)


def save_timing_model(job: TimingJob, folder: str, steps: int) -> None:
    """Saves a model for timing the `generate` command, which takes exactly so many steps.

    It has that many slots, and never writes [SEP].
    """
    job.config.data.max_target_length = steps
    model = _load(job)
    head = model.params["head"]
    head["bias"] = head["bias"].copy()
    head["bias"][model.codec.special.sep] = -1e4
    saved_model.save_model(epath.Path(folder) / "model", model, 0)


def peak() -> tuple[str, str, float]:
    """Returns the device, the compute type, and the FLOP/s of large products on all devices."""
    dtype = devices.compute_dtype("auto")
    size = 2048 if devices.platform() == "cpu" else 8192
    a = devices.replicate(np.random.default_rng(0).normal(size=(size, size)).astype(dtype))
    precision = "highest" if dtype == "float32" else None
    product = devices.map_all_devices(functools.partial(jnp.matmul, precision=precision))
    seconds, _ = fastest(lambda: product(a, a).block_until_ready(), repeats=30)
    device = f"{devices.device_count()} x {jax.local_devices()[0].device_kind}"
    return device, dtype, devices.device_count() * 2 * size**3 / seconds


def products(shapes: list[tuple[int, int]], tokens: int) -> float:
    """Returns the seconds that a chain of bare matrix products takes."""
    dtype = devices.compute_dtype("auto")
    random = np.random.default_rng(0)

    def draw(shape: tuple[int, int]) -> jax.Array:
        return jnp.asarray(random.normal(0, shape[1] ** -0.5, shape), dtype)

    x = draw((tokens, shapes[0][1]))
    matrices = [draw(shape) for shape in shapes]
    product = functools.partial(jnp.inner, precision="highest" if dtype == "float32" else None)
    chain = jax.jit(lambda matrices, x: functools.reduce(product, matrices, x))
    return fastest(lambda: chain(matrices, x).block_until_ready(), repeats=30)[0]


def _load(job: TimingJob) -> Model:
    start = starting_point(job.config)
    return dataclasses.replace(start.model, params=start.initial_params())


def measure(
    work: Callable[[], list[Output]], warm_up: Callable[[], Any], repeats: int, examples: int
) -> Measurement:
    """`warm_up` must run each program once: XLA for CPUs builds some kernels only then."""
    with _compile_spans() as spans:
        warm_up()
    compiling = _covered_seconds(spans)
    seconds, outputs = fastest(work, repeats)
    assert _covered_seconds(spans) == compiling
    memory = jax.local_devices()[0].memory_stats() or {}
    return Measurement(
        seconds=seconds / examples,
        compile_seconds=compiling,
        outputs=[output.token_ids for output in outputs],
        steps=sum(output.steps for output in outputs) / examples,
        peak_bytes=memory.get("peak_bytes_in_use"),
    )


@contextlib.contextmanager
def _compile_spans() -> Iterator[list[tuple[float, float]]]:
    """Records when JAX traces, lowers or compiles."""
    spans: list[tuple[float, float]] = []

    def listen(event: str, duration_secs: float, **kwargs: Any) -> None:
        if "/compile/" in event:
            spans.append((time.perf_counter() - duration_secs, time.perf_counter()))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield spans


def _covered_seconds(spans: list[tuple[float, float]]) -> float:
    """Returns the time that the spans cover. Traces nest, so a plain sum would be too much."""
    total = 0.0
    reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
