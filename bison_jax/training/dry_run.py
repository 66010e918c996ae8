"""A look at a run before it starts: its data as the model will see it, and the time it needs."""

import datetime
import statistics
import textwrap
import time
from collections.abc import Iterator

import jax
import numpy as np

from bison_jax import hosts, parallel
from bison_jax.config import Config, block_size_of
from bison_jax.data import splits
from bison_jax.generation import printable
from bison_jax.method.placeholders import draw
from bison_jax.tasks import TASKS
from bison_jax.training import inputs as training_inputs
from bison_jax.training import memory
from bison_jax.training.inputs import Inputs
from bison_jax.training.trainer import Trainer, initial_params

_PERCENTILES = (50, 90, 99, 100)
_TIMED_STEPS, _TIMED_SECONDS = 10, 15  # whichever comes first


def dry_run(config: Config) -> Iterator[str]:
    """The lines of the report. Nothing is written to a workdir."""
    hosts.start()
    data = splits.load(config.data, TASKS[config.data.task].splits)
    parallel.enable_compilation_cache()
    inputs = training_inputs.prepare(config, data, with_weights=True)
    yield from _lengths(inputs)
    yield from _example(inputs, data)
    yield from _time(inputs)


def _lengths(inputs: Inputs) -> Iterator[str]:
    def row(name: str, *cells: object) -> str:
        return f"{name:<14}" + "".join(f"{cell:>9}" for cell in cells)

    yield row("tokens in", "examples", "median", "90%", "99%", "longest", "cut", "[UNK]")
    for split, (corpus, *framed) in inputs.splits.items():
        for side, column, seen in zip(("sources", "targets"), corpus, framed, strict=True):
            yield row(
                *(f"{split} {side}", len(seen)),
                *np.percentile(column.lengths, _PERCENTILES, method="higher"),
                f"{seen.cut / len(seen):.2%}",
                f"{column.unknown / max(column.lengths.sum(), 1):.2%}",
            )
    settings = inputs.blueprint.settings
    yield (
        f"\nA source has at most {settings.max_source_length} tokens, and a longer one keeps its "
        f"{'end' if settings.keeps_source_end else 'start'}. "
        f"An output has at most {settings.max_target_length}."
    )


def _example(inputs: Inputs, data: splits.Splits) -> Iterator[str]:
    blueprint, (_, sources, targets) = inputs.blueprint, inputs.splits["train"]
    tokenizer, row = blueprint.backbone.tokenizer, data["train"][0]
    special, padding = tokenizer.special, blueprint.settings.max_target_length - len(targets[0])
    slots = np.array(targets[0] + padding * [special.sep])
    keys = jax.random.split(jax.random.key(inputs.config.train.seed), 9)
    rest = (len(targets[0]), inputs.config.placeholders, block_size_of(inputs.config.model))
    draws = jax.vmap(lambda key: draw(key, slots != special.sep, *rest).hidden)
    hidden = sorted(np.asarray(draws(keys)), key=np.sum)[4]  # a typical one
    shown = " ".join(np.where(hidden, "_", tokenizer.labels(slots.tolist())))
    tokens = [token for token in targets[0] if token != special.sep]
    yield "\nThe first example, as the model sees it (_ is a placeholder):"
    for name, text in (
        ("source", " ".join(tokenizer.labels(sources[0]))),
        ("slots", "" if blueprint.layout.is_causal else shown),
        ("to learn", " ".join(tokenizer.labels(targets[0]))),
        ("reads as", tokenizer.decode(tokens, blueprint.spelling, row.source)),
    ):
        indents = {"initial_indent": f"  {name:<10}", "subsequent_indent": 12 * " "}
        yield from textwrap.wrap(printable(text), 80, **indents)  # type: ignore[arg-type]


def _time(inputs: Inputs) -> Iterator[str]:
    """Times the batch of median length, and scales by the mean length."""
    backbone = inputs.blueprint.backbone
    trainer = Trainer(inputs.config, backbone, inputs.batches)
    trainer.start(initial_params(inputs.config, backbone.network, inputs.folder))
    steps = range(min(trainer.total_steps, inputs.batches.steps_per_epoch, 1000))
    typical = sorted(steps, key=trainer.length_at)[len(steps) // 2]

    def timed_step() -> float:
        trainer.step, start = typical, time.perf_counter()
        jax.block_until_ready(trainer.advance())
        return time.perf_counter() - start

    with memory.explained(trainer.memory_advice):
        first, seconds = timed_step(), [timed_step()]
    while hosts.on_first(lambda: len(seconds) < _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS):
        seconds.append(timed_step())
    scale = statistics.fmean(map(trainer.length_at, steps)) / trainer.length_at(typical)
    per_step = statistics.median(seconds) * scale
    total = datetime.timedelta(seconds=round(first + trainer.total_steps * per_step))
    yield (
        f"\nExpected time: {total} for {trainer.total_steps} steps of "
        f"{inputs.config.train.batch_size} examples, without scoring.\n"
        f"That is {per_step:.3g} s a step, from {len(seconds)} timed on "
        f"{parallel.all_device_count()} {parallel.platform()} device(s)."
    )
