"""A look at a run before it starts: its data as the model will see it, and the time it needs."""

import datetime
import functools
import statistics
import textwrap
import time
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from bison_jax.config import Config
from bison_jax.data.examples import Example
from bison_jax.method.bison import Bison
from bison_jax.method.placeholders import draw
from bison_jax.runtime import devices, hosts
from bison_jax.runtime.log import printable
from bison_jax.tasks import load_splits
from bison_jax.training import memory
from bison_jax.training.preparing import Prepared, prepare
from bison_jax.training.trainer import Trainer

_PERCENTILES = (50, 90, 99, 100)
_TIMED_STEPS, _TIMED_SECONDS = 10, 15  # whichever comes first


def dry_run(config: Config) -> Iterator[str]:
    """The lines of the report. Nothing is written to a workdir."""
    hosts.start()
    data = load_splits(config.data)
    devices.enable_compilation_cache()
    run = prepare(config, data)
    yield from _lengths(run)
    yield from _example(run, data["train"][0])
    yield from _time(run)


def _lengths(run: Prepared) -> Iterator[str]:
    def row(name: str, *cells: object) -> str:
        return f"{name:<14}" + "".join(f"{cell:>9}" for cell in cells)

    yield row("tokens in", "examples", "median", "90%", "99%", "longest", "too long", "[UNK]")
    for split, (corpus, *framed) in run.splits.items():
        for side, column, seen in zip(("sources", "targets"), corpus, framed, strict=True):
            lengths = np.percentile(column.lengths, _PERCENTILES, method="higher")
            cut, unknown = seen.cut / len(seen), column.unknown / max(column.lengths.sum(), 1)
            yield row(f"{split} {side}", len(seen), *lengths, f"{cut:.2%}", f"{unknown:.2%}")
    settings = run.model.settings
    kept = f", and a longer one keeps its {'end' if run.model.codec.keeps_source_end else 'start'}"
    yield (
        f"\nA source has at most {settings.max_source_length} tokens"
        f"{kept if settings.cuts_sources else ''}. "
        f"An output has at most {settings.max_target_length}."
    )


def _typical_slots(run: Prepared, target: list[int]) -> str:
    network, special = run.model.network, run.model.codec.special
    if not isinstance(network, Bison):
        return ""
    slot_count = len(target) if network.verifies_drafts else run.model.settings.max_target_length
    slots = np.array(target + (slot_count - len(target)) * [special.sep])
    draw_one = functools.partial(
        draw,
        is_token=jnp.array(slots != special.sep),
        length=jnp.array(len(target)),
        settings=run.config.placeholders,
        layout=network.layout,
    )
    draws = jax.vmap(draw_one)(jax.random.split(jax.random.key(run.config.train.seed), 9))
    hidden = sorted(np.asarray(draws.hidden), key=np.sum)[4]
    return " ".join(np.where(hidden, "_", run.model.codec.tokenizer.labels(slots.tolist())))


def _example(run: Prepared, row: Example) -> Iterator[str]:
    codec, (_, sources, targets) = run.model.codec, run.splits["train"]
    target = codec.shown_tokens(targets[0])[: codec.settings.max_target_length]
    yield "\nThe first example, as the model sees it (_ is a placeholder):"
    for name, text in (
        ("source", " ".join(codec.tokenizer.labels(sources[0]))),
        ("slots", _typical_slots(run, target)),
        ("to learn", " ".join(codec.tokenizer.labels(target))),
        ("reads as", codec.decode([x for x in targets[0] if x != codec.special.sep], row.source)),
    ):
        indents = {"initial_indent": f"  {name:<10}", "subsequent_indent": 12 * " "}
        yield from textwrap.wrap(printable(text), 80, **indents)  # type: ignore[arg-type]


def _time(run: Prepared) -> Iterator[str]:
    """Times the batch of median length, and scales by the mean length."""
    params = run.start.params(run.config)
    trainer = Trainer(run.config, run.model.network, run.batches, params, run.trainable)
    del params
    steps = range(min(trainer.total_steps, run.batches.steps_per_epoch, 1000))
    typical = sorted(steps, key=trainer.length_at)[len(steps) // 2]

    def timed_step() -> float:
        trainer.step, start = typical, time.perf_counter()
        jax.block_until_ready(trainer.advance())
        return time.perf_counter() - start

    with memory.explained(trainer.memory_advice):
        first, seconds = timed_step(), [timed_step()]
    while hosts.on_first(lambda: len(seconds) < _TIMED_STEPS and sum(seconds) < _TIMED_SECONDS)():
        seconds.append(timed_step())
    scale = statistics.fmean(map(trainer.length_at, steps)) / trainer.length_at(typical)
    per_step = statistics.median(seconds) * scale
    shapes = {(run.batches.width_at(step), run.batches.slots_at(step)) for step in steps}
    compiling = len(shapes) * max(first - statistics.median(seconds), 0)
    total = datetime.timedelta(seconds=round(compiling + trainer.total_steps * per_step))
    yield (
        f"\nExpected time: {total} for {trainer.total_steps} steps of "
        f"{run.config.train.batch_size} examples, without scoring.\n"
        f"That is {per_step:.3g} s a step, from {len(seconds)} timed on "
        f"{devices.all_device_count()} {devices.platform()} device(s), and "
        f"{compiling:.0f} s to compile {len(shapes)} shape(s)."
    )
