"""The `train` command."""

import argparse
import sys
import time
from pathlib import Path

from bison_jax.commands import flags
from bison_jax.config import Config, with_values
from bison_jax.errors import UserError
from bison_jax.training import configs

_KEYS = {
    "file": "data.train",
    "minutes": "train.minutes",
    **{name: f"data.{name}" for name in ("source", "target", "dev", "encoding", "sheet")},
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE [--minutes 5] [--source COLUMN] [--target COLUMN] [...]\n"
    parser.usage += "       %(prog)s --config FILE_OR_NAME [--config.KEY=VALUE ...] [...]\n"
    parser.usage += "       %(prog)s --workdir DIR    (resumes; so does the first command again)"
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="your pairs: CSV, TSV, JSON, Parquet or Excel")
    add("--minutes", metavar="N", help="for the whole command (5, with a FILE)")
    add("--source", metavar="COLUMN", help="what the model reads (source)")
    add("--target", metavar="COLUMN", help="what it writes (target)")
    add("--dev", metavar="FILE", help="rows to score on (some of FILE)")
    add("--update", metavar="DIR", help="a run to teach these rows, keeping what it knew")
    flags.add_config(parser, required=False)
    add("--workdir", metavar="DIR", help="a folder or gs:// path (runs/NAME)")
    flags.add_reading(parser)
    add("--dry_run", action="store_true", help="show the data and the expected time, and stop")
    add("--summary", action="store_true", help="end with a few readable lines, not with JSON")


def run(arguments: argparse.Namespace) -> None:
    started, config = time.monotonic(), _config(arguments)
    if arguments.dry_run:
        from bison_jax.training.dry_run import dry_run

        for line in dry_run(config):
            print(line, flush=True)
        return
    from bison_jax.commands import summary
    from bison_jax.runtime import hosts
    from bison_jax.scoring import display
    from bison_jax.tasks import TASKS
    from bison_jax.training.judging import report
    from bison_jax.training.run import train

    name = Path(arguments.file or arguments.config or "").name.removesuffix(".gz")
    workdir = arguments.workdir or f"runs/{Path(name).stem}"
    results = train(config, workdir, started=started)
    if hosts.index() > 0:
        return
    is_read = arguments.summary or (arguments.file and sys.stdout.isatty())
    if not is_read:
        print(display.as_json(results), flush=True)
    if config.decode.show:
        print(summary.examples(config, workdir))
    if TASKS[config.data.task].is_of_pairs:
        print(report.text(workdir, results), file=sys.stdout if is_read else sys.stderr)
    elif arguments.summary:
        print(summary.closing_lines(config, workdir, results))


def _config(arguments: argparse.Namespace) -> Config:
    if arguments.update and not arguments.file:
        raise UserError("--update needs a file of new rows: bison-jax train FILE --update DIR.")
    if arguments.config:
        update = {"train.update": arguments.update} if arguments.update else {}
        given = with_values(configs.read(arguments.config), update)
    elif arguments.update:
        from bison_jax.training import updating

        given = updating.config_for(arguments.update)
    elif arguments.file or arguments.workdir:
        given = Config() if arguments.file else configs.of_run(arguments.workdir)
    else:
        raise UserError(
            "Give a file of pairs or --config to begin a run, or --workdir to resume one."
        )
    named = {key: getattr(arguments, name) for name, key in _KEYS.items()}
    others = [flag.removeprefix("config.") for flag, _ in flags.settings(arguments.overrides)]
    if twice := [key for key in others if named.get(key) is not None]:
        raise UserError(f"{twice[0]} is given twice. Leave --config.{twice[0]} out.")
    has_length = arguments.config or {"train.steps", "train.epochs"} & {*others}
    if arguments.file and not has_length:
        given.train.minutes = configs.USUAL_MINUTES
    words = [f"--config.{key}={value}" for key, value in named.items() if value is not None]
    return flags.overridden(given, [*words, *arguments.overrides])
