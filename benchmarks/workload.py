"""Defines what every contender is given and gives back: real examples, and a measurement."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

import bison_jax
from bison_jax.data.batches import Batches
from bison_jax.data.buckets import MAX_BUCKETS
from bison_jax.data.examples import ReadRequest, references
from bison_jax.inference.program import BUCKETS
from bison_jax.models import hub
from bison_jax.tasks import TASKS, dailydialog, sharc
from bison_jax.text.tokenizer import Tokenizer

T = TypeVar("T")
_SAMPLE_DRAWS = 3000


class Pair(NamedTuple):
    """Holds a test example as token ids."""

    text: str  # of the source
    source: list[int]  # with [CLS] and [SEP]
    target: list[int]  # with [SEP], so that its length is the number of steps


@dataclass(frozen=True)
class TimingJob:
    """Says what an untrained contender is to be timed on."""

    config: bison_jax.Config
    pairs: list[Pair]
    repeats: int
    strategy: str = "left_to_right"
    batch_size: int | None = None
    train_steps: tuple[int, ...] = ()  # the steps of the epoch that are run


@dataclass
class Measurement:
    """Holds what a contender took for a job, and what it wrote."""

    seconds: float  # per example
    compile_seconds: float = 0.0
    outputs: list[list[int]] = field(default_factory=list)
    steps: float = 0.0  # per example
    peak_bytes: int | None = None  # on the accelerator, or else of the process


class StepJob(NamedTuple):
    """Says which train steps a peer is to take."""

    encoder: str
    layers: int
    slot_layers: int
    table_rows: int  # the embeddings that train
    head_size: int
    lengths: list[np.ndarray]  # for each step, those [2, rows] of its sources and its targets


class Contest(NamedTuple):
    """Holds the texts that a peer is fine-tuned and judged on."""

    train: list[tuple[str, str]]
    dev: list[tuple[str, str]]  # a few pairs, whose loss picks a learning rate
    sources: list[str]  # to generate for


class Entry(NamedTuple):
    """Holds a contender's outputs for a contest, and says how it was trained."""

    outputs: list[str]
    examples_seen: int
    training_seconds: float
    learning_rate: float


class WritingJob(NamedTuple):
    """Says what a trained model is to be timed on."""

    folder: Path
    sources: list[str]
    batch_size: int | None  # 1 is a call for each source, and None the contender's own choice
    max_output_tokens: int  # This limits only a peer, in its own tokens.
    repeats: int


class WritingResult(NamedTuple):
    """Holds what a trained model wrote, and how many outputs it wrote a second."""

    outputs: list[str]
    per_second: float


def timed_writing(generate: Callable[[list[str]], list[str]], job: WritingJob) -> WritingResult:
    """Times a function from sources to outputs, in one call or in a call for each source."""
    calls = [[source] for source in job.sources] if job.batch_size == 1 else [job.sources]

    def generate_all() -> list[str]:
        outputs = []
        for sources in calls:
            outputs += generate(sources)
        return outputs

    seconds, outputs = fastest(generate_all, job.repeats)
    return WritingResult(outputs, len(outputs) / seconds)


def fastest(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """Calls `work` so many times, and returns the least seconds that it took, and its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def limits(config: bison_jax.Config) -> tuple[int, int]:
    """Returns the source limit and the number of slots, which the paper's configs set."""
    data = config.data
    assert data.max_source_length and data.max_target_length
    return data.max_source_length, data.max_target_length


def batch_size(config: bison_jax.Config) -> int:
    assert config.train.batch_size
    return config.train.batch_size


def read_pairs(config: bison_jax.Config) -> list[Pair]:
    """Reads the paper's test set. Only its lengths matter here, since nothing is scored."""
    task = TASKS[config.data.task]
    locate = {"sharc": sharc.locate, "dailydialog": dailydialog.locate}[config.data.task]
    rows = list(task.read(locate("test"), ReadRequest("test")))
    tokenizer = Tokenizer(hub.local_folder(config.model.name, with_weights=False))
    source_limit, slot_count = limits(config)

    texts = [row.source for row in rows]
    all_source_ids = tokenizer.encode(texts)
    all_target_ids = tokenizer.encode(references(rows))
    pairs = []
    for text, source_ids, target_ids in zip(texts, all_source_ids, all_target_ids, strict=True):
        source = tokenizer.as_source(source_ids, source_limit, task.keep_source_end)
        target = tokenizer.as_target(target_ids, slot_count, close_cut=True)
        pairs.append(Pair(text, source.ids, target.ids))
    return pairs


def nested_samples(pairs: list[Pair], sizes: Sequence[int]) -> dict[int, list[Pair]]:
    """Returns a sample of each size, which lies inside the next larger one.

    Slow contenders get few examples, which must still cost what the whole set does per example.
    So of many seeded draws, the one is kept whose mean costs are nearest to the whole set's.
    """
    random = np.random.default_rng(0)
    mean_costs = _costs(pairs).mean(axis=0)
    # A source is held to one gold length, so it may occur only once.
    pair_by_source = {tuple(pair.source): pair for pair in pairs}
    pool = list(pair_by_source.values())

    samples = {}
    for size in sorted(set(sizes), reverse=True):
        draws = np.array([random.permutation(len(pool))[:size] for _ in range(_SAMPLE_DRAWS)])
        draw_costs = _costs(pool)[draws].mean(axis=1)  # [draws, 3]
        worst_errors = np.abs(draw_costs / mean_costs - 1).max(axis=1)
        pool = [pool[index] for index in draws[worst_errors.argmin()]]
        samples[size] = pool
    return samples


def _costs(pairs: list[Pair]) -> np.ndarray:
    """Returns [pairs, 3]: the source's length, the number of steps, and the product of the two."""
    lengths = np.array([len(pair.source) for pair in pairs])
    steps = np.array([len(pair.target) for pair in pairs])
    return np.stack([lengths, steps, lengths * steps], axis=1)


def middle_bucket(pairs: list[Pair]) -> list[Pair]:
    """Returns the pairs that generation puts into one bucket with the source of median length."""
    buckets = np.searchsorted(BUCKETS, [len(pair.source) for pair in pairs])
    middle = statistics.median_high(buckets)
    return [pair for pair, bucket in zip(pairs, buckets, strict=True) if bucket == middle]


def epoch_of(config: bison_jax.Config, pairs: list[Pair]) -> Batches:
    """Returns the batches that `train` would make in a run as long as the paper's."""
    source_limit, slot_count = limits(config)
    return Batches(
        [pair.source for pair in pairs],
        [pair.target for pair in pairs],
        batch_size=batch_size(config),
        source_limit=source_limit,
        slot_count=slot_count,
        seed=0,
        bucket_count=MAX_BUCKETS,
    )


def typical_steps(batches: Batches, count: int) -> tuple[int, ...]:
    """Returns steps that are spread evenly from the epoch's narrowest batch to its widest."""
    steps = sorted(range(batches.steps_per_epoch), key=batches.width_at)
    return tuple(spread_evenly(steps, count))


def spread_evenly(items: Sequence[T], count: int) -> list[T]:
    """Cuts the items into so many equal stretches, and returns the middle item of each."""
    return [items[len(items) * (2 * stretch + 1) // (2 * count)] for stretch in range(count)]
