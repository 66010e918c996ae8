"""The `train` command builds a config from its flags, trains, and prints the results."""

import argparse
import sys
import time
from pathlib import Path
from typing import Any

from bison_jax.commands import flags
from bison_jax.config import ORDERS, Config, with_values
from bison_jax.errors import UserError
from bison_jax.training import configs

# These arguments are short for a key of the config: --minutes 5 is --config.train.minutes=5.
_CONFIG_KEY_BY_SHORTCUT = {
    "file": "data.train",
    "minutes": "train.minutes",
    "source": "data.source",
    "target": "data.target",
    "fields": "data.fields",
    "lists": "data.lists",
    "dev": "data.dev",
    "encoding": "data.encoding",
    "sheet": "data.sheet",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s FILE [...]    (pairs in CSV, TSV, JSON, Parquet or Excel)\n"
        "       %(prog)s --config FILE_OR_NAME [--config.KEY=VALUE ...] [...]\n"
        "       %(prog)s --workdir DIR    (resumes; so does the first command again)"
    )
    parser.add_argument("file", nargs="?", metavar="FILE", help=argparse.SUPPRESS)
    parser.add_argument("--minutes", metavar="N", help="for the whole command (5, with a FILE)")
    parser.add_argument("--source", metavar="COLUMN", help="what the model reads (source)")
    parser.add_argument("--target", metavar="COLUMN", help="what it writes (target)")
    flags.add_fields_and_lists(parser)
    parser.add_argument("--dev", metavar="FILE", help="rows to score on (some of FILE)")
    parser.add_argument("--order", choices=ORDERS, metavar="any", help="to write in any order")
    parser.add_argument(
        "--update", metavar="DIR", help="a run to teach these rows, keeping what it knew"
    )
    flags.add_config(parser, required=False)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (runs/NAME)")
    flags.add_encoding_and_sheet(parser)
    flags.add_description(parser)
    parser.add_argument(
        "--dry_run", action="store_true", help="show the data and the expected time, and stop"
    )
    parser.add_argument(
        "--summary", action="store_true", help="end with a few readable lines, not with JSON"
    )


def run(arguments: argparse.Namespace) -> None:
    started = time.monotonic()  # --minutes covers the whole command, with the imports below.
    config = _build_config(arguments)
    if arguments.dry_run:
        from bison_jax.training.dry_run import dry_run

        for line in dry_run(config):
            print(line, flush=True)
        return

    from bison_jax.runtime import hosts
    from bison_jax.training.run import train

    workdir = arguments.workdir or _default_workdir(arguments)
    is_named_by_workdir = not (arguments.file or arguments.config)
    results = train(config, workdir, started=started, may_use_kept_rows=is_named_by_workdir)
    if hosts.index() == 0:
        _refuse_unsaved_description(arguments, workdir)
        _print_results(arguments, config, workdir, results)


def named_workdir(arguments: argparse.Namespace) -> str:
    """Names the workdir after the file or the config: data/pairs.csv.gz gives runs/pairs."""
    file_name = Path(arguments.file or arguments.config or "").name.removesuffix(".gz")
    return f"runs/{Path(file_name).stem}"


def _default_workdir(arguments: argparse.Namespace) -> str:
    from bison_jax.training import updating

    workdir = named_workdir(arguments)
    return updating.apart_from(arguments.update, workdir) if arguments.update else workdir


def _refuse_unsaved_description(arguments: argparse.Namespace, workdir: str) -> None:
    """Raises if --about or --example came too late, since a finished run is never changed."""
    from bison_jax import formats
    from bison_jax.training.workdir import place_of

    for name, text in flags.given_description(arguments).items():
        saved = formats.read_settings(place_of(workdir).path / "model")
        if saved[name] != text:
            raise UserError(
                f"The run in {workdir} was finished before, and keeps its own --{name}. Give the "
                "new one to `bison-jax serve` or `bison-jax export`, or train in another --workdir."
            )


def _print_results(
    arguments: argparse.Namespace, config: Config, workdir: str, results: dict[str, Any]
) -> None:
    """Prints prose for a person, or else JSON for a script, with the report on standard error."""
    from bison_jax.commands import summary
    from bison_jax.scoring import display
    from bison_jax.tasks import TASKS
    from bison_jax.training.judging import report

    is_for_person = arguments.summary or (arguments.file and sys.stdout.isatty())
    if not is_for_person:
        print(display.as_json(results), flush=True)
    if config.decode.show:
        print(summary.answers_step_by_step(config, workdir))
    if TASKS[config.data.task].is_of_pairs:
        stream = sys.stdout if is_for_person else sys.stderr
        print(report.text(workdir, results), file=stream)
    elif arguments.summary:
        print(summary.closing_lines(config, workdir, results))


def _build_config(arguments: argparse.Namespace) -> Config:
    config = _base_config(arguments)
    # An update's file may have its answers in other columns than its parent's had.
    if arguments.update and arguments.target:
        config.data.fields = None
    if arguments.update and arguments.fields:
        config.data.target = Config().data.target
    if arguments.order:
        config = with_values(config, ORDERS[arguments.order])
    is_short_form = arguments.file and not arguments.config
    minutes = configs.USUAL_MINUTES if is_short_form else config.train.minutes
    config = with_arguments(config, arguments, minutes)
    if arguments.order and config.model.layout != ORDERS[arguments.order]["model.layout"]:
        raise UserError("--order sets the layout. Leave --config.model.layout out.")
    flags.describe(config, arguments)
    return config


def with_arguments(config: Config, arguments: argparse.Namespace, minutes: float | None) -> Config:
    """Applies the shortcuts and the settings. `minutes` hold unless those set the run's length."""
    shortcuts = {}
    for name, key in _CONFIG_KEY_BY_SHORTCUT.items():
        value = getattr(arguments, name)
        if value is not None:
            shortcuts[key] = value
    overrides = flags.parse_overrides(arguments.overrides)
    overridden_keys = [flag.removeprefix("config.") for flag, _ in overrides]
    for key in overridden_keys:
        if key in shortcuts:
            raise UserError(f"{key} is given twice. Leave --config.{key} out.")

    has_steps_or_epochs = "train.steps" in overridden_keys or "train.epochs" in overridden_keys
    config = with_values(config, {"train.minutes": None if has_steps_or_epochs else minutes})
    shortcut_words = [f"--config.{key}={value}" for key, value in shortcuts.items()]
    flags.apply_overrides(config, [*shortcut_words, *arguments.overrides])
    return config


def _base_config(arguments: argparse.Namespace) -> Config:
    """Returns the config that the other flags then change."""
    if arguments.update and not arguments.file:
        raise UserError("--update needs a file of new rows: bison-jax train FILE --update DIR.")
    if arguments.config:
        values = {"train.update": arguments.update} if arguments.update else {}
        return with_values(configs.read(arguments.config), values)
    if arguments.update:
        from bison_jax.training import updating

        return updating.config_for(arguments.update)
    if arguments.file:
        return Config()
    if arguments.workdir:
        return configs.of_run(arguments.workdir)
    raise UserError("Give a file of pairs or --config to begin a run, or --workdir to resume one.")
