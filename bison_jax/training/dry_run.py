"""A look at a run before it starts: its data as the model will see it, and the time it needs."""

import datetime
import functools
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
from bison_jax.runtime import devices
from bison_jax.runtime.log import printable
from bison_jax.tasks.splits import Splits
from bison_jax.training import updating
from bison_jax.training.choosing import budget
from bison_jax.training.judging.scorer import held_out_of
from bison_jax.training.running.preparing import Prepared, prepare
from bison_jax.training.running.trainer import Trainer

_PERCENTILES = (50, 90, 99, 100)


def dry_run(config: Config) -> Iterator[str]:
    """The lines of the report. Nothing is written to a workdir."""
    devices.start()
    started, data = time.monotonic(), updating.splits_of(config)
    devices.enable_compilation_cache()
    run = prepare(config, data)
    yield from _lengths(run)
    yield from _example(run, data["train"][0])
    yield from _time(run, data, started)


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


def _time(run: Prepared, data: Splits, started: float) -> Iterator[str]:
    config, params = run.config, run.start.params(run.config)
    trainer = Trainer(config, run.model.network, run.batches, params, run.trainable)
    del params
    speed, steps = budget.pace(trainer, config.train.minutes), trainer.total_steps
    if config.train.minutes and not config.train.steps:
        held_out = held_out_of(config, data, run.version)
        steps = budget.of_run(run, speed, held_out, started).train.steps or steps
    total = datetime.timedelta(seconds=round(steps * speed.step))
    yield (
        f"\nExpected time: {total} ({total.total_seconds() / 3600:.1f} hours) for {steps} steps "
        f"of {config.train.batch_size} examples, without compiling and scoring.\n"
        f"That is {speed.step:.3g} s a step, as timed on "
        f"{devices.all_device_count()} {devices.platform()} device(s)."
    )
