"""A dry run shows the recipe, the data as the model will see it, and the time that it needs."""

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
from bison_jax.training import updating
from bison_jax.training.choosing.choose import choose
from bison_jax.training.choosing.facts import Facts, gather_facts
from bison_jax.training.choosing.folds import work_factor
from bison_jax.training.choosing.recipe import Recipe
from bison_jax.training.judging.scorer import held_out_of
from bison_jax.training.running import pace
from bison_jax.training.running.preparing import Prepared, prepare
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.start import find_parent

_PERCENTILES = (50, 90, 99, 100)
_DRAWS = 9  # of the placeholders. The one that hides the median number of tokens is shown.
_WIDTH = 80


def dry_run(config: Config) -> Iterator[str]:
    """Yields the lines of the report. Nothing is written to a workdir."""
    devices.start()
    started = time.monotonic()
    data = updating.splits_of(config)
    devices.enable_compilation_cache()
    sizes = {split: len(held.groups) for split, held in held_out_of(config, data).items()}
    parent = find_parent(config)
    facts = gather_facts(config, data["train"], sizes, parent)
    run = prepare(choose(config, *facts), data, parent)
    yield from _lengths(run)
    yield from _example(run, data["train"][0])
    yield from _choices(run.recipe)
    yield from _expected_time(config, facts, run, started)


def _lengths(run: Prepared) -> Iterator[str]:
    yield _table_row(
        "tokens in", "examples", "median", "90%", "99%", "longest", "too long", "[UNK]"
    )
    for split, (corpus, *framed_columns) in run.splits.items():
        for side, column, framed in zip(
            ("sources", "targets"), corpus, framed_columns, strict=True
        ):
            lengths = np.percentile(column.lengths, _PERCENTILES, method="higher")
            too_long = framed.cut / len(framed)
            unknown = column.unknown / max(column.lengths.sum(), 1)
            shares = (f"{too_long:.2%}", f"{unknown:.2%}")
            yield _table_row(f"{split} {side}", len(framed), *lengths, *shares)

    settings = run.model.settings
    on_sources = f"A source has at most {settings.max_source_length} tokens"
    if settings.cuts_sources:
        kept_part = "end" if run.model.codec.keeps_source_end else "start"
        on_sources += f", and a longer one keeps its {kept_part}"
    yield f"\n{on_sources}. An output has at most {settings.max_target_length}."


def _table_row(title: str, *cells: object) -> str:
    return f"{title:<14}" + "".join(f"{cell:>9}" for cell in cells)


def _example(run: Prepared, row: Example) -> Iterator[str]:
    codec = run.model.codec
    source = run.splits["train"].sources[0]
    target = run.splits["train"].targets[0]
    shown = codec.shown_tokens(target)[: codec.settings.max_target_length]
    unclosed = [token for token in target if token != codec.special.sep]
    texts = {
        "source": " ".join(codec.tokenizer.labels(source)),
        "slots": _typical_slots(run, shown),
        "to learn": " ".join(codec.tokenizer.labels(shown)),
        "reads as": codec.decode(unclosed, row.source),
    }
    yield "\nThe first example, as the model sees it (_ is a placeholder):"
    for name, text in texts.items():
        yield from _wrapped(printable(text), label=f"  {name:<10}")


def _typical_slots(run: Prepared, target: list[int]) -> str:
    """Shows the slots of one training example. A baseline has none."""
    network = run.model.network
    if not isinstance(network, Bison):
        return ""
    sep = run.model.codec.special.sep
    slot_count = (
        len(target) if network.uncovers_token_by_token else run.model.settings.max_target_length
    )
    slots = np.array(target + [sep] * (slot_count - len(target)))
    draw_one = functools.partial(
        draw,
        is_token=jnp.array(slots != sep),
        length=jnp.array(len(target)),
        settings=run.config.placeholders,
        layout=network.layout,
    )
    keys = jax.random.split(jax.random.key(run.config.train.seed), _DRAWS)
    draws = sorted(np.asarray(jax.vmap(draw_one)(keys).hidden), key=np.sum)
    labels = run.model.codec.tokenizer.labels(slots.tolist())
    return " ".join(np.where(draws[_DRAWS // 2], "_", labels))


def _choices(recipe: Recipe) -> Iterator[str]:
    yield "\nWhat was chosen, and why:"
    for choice in recipe.choices:
        values = [f"{key}={value}" for key, value in choice.values.items()]
        yield from _wrapped(", ".join(values), label="  ")
        yield from _wrapped(choice.reason, label="      ")


def _wrapped(text: str, label: str) -> list[str]:
    indent = " " * len(label)
    return textwrap.wrap(
        text, _WIDTH, initial_indent=label, subsequent_indent=indent, break_on_hyphens=False
    )


def _expected_time(given: Config, facts: Facts, run: Prepared, started: float) -> Iterator[str]:
    network = run.model.network
    trainer = Trainer(run.config, network, run.batches, run.start.initial_params(), run.trainable)
    timing = pace.time_steps(trainer, given.train.minutes, started)
    config = run.config
    if run.recipe.needs_timing:
        config = choose(given, *facts.with_timing(timing)).config
    steps = config.train.steps or trainer.total_steps
    steps = round(steps * work_factor(config.train.folds or 0))
    total = datetime.timedelta(seconds=round(steps * timing.step_seconds))
    yield (
        f"\nExpected time: {total} ({total.total_seconds() / 3600:.1f} hours) for {steps} steps "
        f"of {run.config.train.batch_size} examples, without compiling and scoring.\n"
        f"That is {timing.step_seconds:.3g} s a step, as timed on "
        f"{devices.all_device_count()} {devices.platform()} device(s)."
    )
