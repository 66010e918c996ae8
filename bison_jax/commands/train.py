"""The `train` command."""

import argparse
from pathlib import Path

from bison_jax import api
from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.training import configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config FILE_OR_NAME [--workdir DIR] [--dry_run]\n"
    parser.usage += "                       [--summary] [--config.KEY=VALUE ...]\n"
    parser.usage += "       %(prog)s --workdir DIR"
    parser.epilog = (
        "Any setting can be overridden, as in --config.data.train=pairs.csv or "
        "--config.train.epochs=3. The same command again resumes a run that was stopped, and "
        "so does --workdir alone."
    )
    flags.add_config(parser, required=False)
    add = parser.add_argument
    add("--workdir", metavar="DIR", help="a folder or gs:// path (runs/NAME)")
    flags.add_reading(parser)
    add("--dry_run", action="store_true", help="show the data and the expected time, and stop")
    add("--summary", action="store_true", help="end with a few readable lines, not with JSON")


def run(arguments: argparse.Namespace) -> None:
    if arguments.config is None and arguments.workdir is None:
        raise UserError("Give --config to begin a run, or --workdir alone to resume one.")
    given = (
        configs.read(arguments.config) if arguments.config else configs.of_run(arguments.workdir)
    )
    named = {name: getattr(arguments, name) for name in ("encoding", "sheet")}
    words = [f"--config.data.{name}={value}" for name, value in named.items() if value is not None]
    config = flags.overridden(given, [*words, *arguments.overrides])
    if arguments.dry_run:
        from bison_jax.training.dry_run import dry_run

        for line in dry_run(config):
            print(line, flush=True)
        return
    workdir = arguments.workdir or f"runs/{Path(arguments.config).stem}"
    results = api.train_and_evaluate(config, workdir)
    from bison_jax.commands import summary
    from bison_jax.runtime import hosts
    from bison_jax.scoring import display

    if hosts.index() > 0:
        return
    if not arguments.summary:
        print(display.as_json(results))
    if config.decode.show:
        print(summary.examples(config, workdir))
    if arguments.summary:
        print(summary.closing_lines(config, workdir, results))
