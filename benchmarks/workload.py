"""What every contender is given and gives back: real examples, and a measurement."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import bison_jax
from bison_jax.data.batches import Batches
from bison_jax.data.buckets import MOST_BUCKETS
from bison_jax.data.examples import Request, references
from bison_jax.inference.program import BUCKETS
from bison_jax.models import hub
from bison_jax.tasks import TASKS, dailydialog, sharc
from bison_jax.text.tokenizer import Tokenizer


class Pair(NamedTuple):
    text: str  # of the source
    source: list[int]  # with [CLS] and [SEP]
    target: list[int]  # with [SEP]: its length is the number of steps


@dataclass(frozen=True)
class Job:
    config: bison_jax.Config
    pairs: list[Pair]
    repeats: int
    strategy: str = "left_to_right"
    batch_size: int | None = None
    train_steps: tuple[int, ...] = ()  # those of the epoch that are run


@dataclass
class Measurement:
    seconds: float  # per example
    compile_seconds: float = 0.0
    outputs: list[list[int]] = field(default_factory=list)
    steps: float = 0.0  # per example
    peak_bytes: int | None = None  # on the accelerator, or else of the process


class Contest(NamedTuple):
    train: list[tuple[str, str]]
    dev: list[tuple[str, str]]  # a few, whose loss picks a learning rate
    sources: list[str]  # to generate for


class Entry(NamedTuple):
    outputs: list[str]
    examples_seen: int
    training_seconds: float
    learning_rate: float


class Writing(NamedTuple):
    """A job for a trained model."""

    folder: Path
    sources: list[str]
    batch_size: int | None  # 1 is a call for each source, and None the contender's own choice
    longest: int  # a peer's output, in its tokens
    repeats: int


class Written(NamedTuple):
    outputs: list[str]
    per_second: float


def timed_writing(work: Callable[[list[str]], list[str]], job: Writing) -> Written:
    calls = [[source] for source in job.sources] if job.batch_size == 1 else [job.sources]
    seconds, outputs = fastest(lambda: [x for call in calls for x in work(call)], job.repeats)
    return Written(outputs, len(outputs) / seconds)


def limits(config: bison_jax.Config) -> tuple[int, int]:
    """The source limit and T, which the paper's configs set."""
    data = config.data
    assert data.max_source_length and data.max_target_length
    return data.max_source_length, data.max_target_length


def batch_size(config: bison_jax.Config) -> int:
    assert config.train.batch_size
    return config.train.batch_size


def read_pairs(config: bison_jax.Config) -> list[Pair]:
    """The paper's test set. Only its lengths matter here: nothing is scored."""
    data, task = config.data, TASKS[config.data.task]
    locate = {"sharc": sharc.locate, "dailydialog": dailydialog.locate}[data.task]
    rows = list(task.read(locate("test"), Request("test")))
    tokenizer = Tokenizer(hub.local_folder(config.model.name, with_weights=False))
    texts, (source_limit, slot_count) = [row.source for row in rows], limits(config)
    sources = [
        tokenizer.as_source(x, source_limit, task.keep_source_end) for x in tokenizer.encode(texts)
    ]
    targets = [
        tokenizer.as_target(x, slot_count, close_cut=True)
        for x in tokenizer.encode(references(rows))
    ]
    return [Pair(text, s.ids, t.ids) for text, s, t in zip(texts, sources, targets, strict=True)]


def nested_samples(pairs: list[Pair], sizes: Sequence[int]) -> dict[int, list[Pair]]:
    """Samples that cost what the whole set does per example, each inside the next larger.

    Slow contenders get few examples. Of many seeded draws, the one is kept whose mean source
    length, number of steps and product of the two are nearest to those of the whole set.
    """

    def costs(pairs: list[Pair]) -> np.ndarray:
        return np.array([(len(s), len(t), len(s) * len(t)) for _, s, t in pairs])

    random, means, samples = np.random.default_rng(0), costs(pairs).mean(axis=0), {}
    # A source is held to one gold length, so it may occur only once.
    pool = list({tuple(pair.source): pair for pair in pairs}.values())
    for size in sorted(set(sizes), reverse=True):
        draws = np.array([random.permutation(len(pool))[:size] for _ in range(3000)])
        errors = np.abs(costs(pool)[draws].mean(axis=1) / means - 1).max(axis=1)
        samples[size] = pool = [pool[index] for index in draws[errors.argmin()]]
    return samples


def middle_bucket(pairs: list[Pair]) -> list[Pair]:
    """Those that generation puts into one bucket with the source of median length."""
    buckets = np.searchsorted(BUCKETS, [len(pair.source) for pair in pairs])
    return list(itertools.compress(pairs, buckets == statistics.median_high(buckets)))


def epoch_of(config: bison_jax.Config, pairs: list[Pair]) -> Batches:
    """The batches that `train` would make in a run as long as the paper's."""
    return Batches(
        [pair.source for pair in pairs],
        [pair.target for pair in pairs],
        batch_size=batch_size(config),
        source_limit=limits(config)[0],
        slot_count=limits(config)[1],
        seed=0,
        bucket_count=MOST_BUCKETS,
    )


def typical_steps(batches: Batches, count: int) -> tuple[int, ...]:
    """Steps spread evenly from the epoch's narrowest batch to its widest."""
    steps = sorted(range(batches.steps_per_epoch), key=batches.width_at)
    return tuple(steps[len(steps) * (2 * i + 1) // (2 * count)] for i in range(count))


def fastest(work: Callable[[], Any], repeats: int) -> tuple[float, Any]:
    """The least seconds that `work` took, and its result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result
