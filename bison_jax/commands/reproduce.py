"""The `reproduce` command."""

import argparse
import logging

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.paper import runs, tables
from bison_jax.runtime import log

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --workdir DIR [options] [--config.KEY=VALUE ...]"
    parser.epilog = (
        "--config.KEY=VALUE changes all runs, and --sharc.KEY, --dd.KEY or --gpt2.KEY only those. "
        "The same command again goes on where it stopped."
    )
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="for the runs, and tables.md")
    add("--tables", metavar="1,3,sweep", default=",".join(tables.NUMBERS), help="default: all")
    add("--scale", choices=runs.SCALES, default="paper", help="default: paper")
    add("--data", choices=runs.DATA, help="only the runs on this data set")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--dry_run", action="store_true", help="list the runs with their cost, and stop")
    add("--print", action="store_true", help="print the tables as they stand, and run nothing")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.paper.study import Study
    from bison_jax.runtime import devices, hosts

    numbers = [number.strip() for number in arguments.tables.split(",")]
    for number in set(numbers) - set(tables.NUMBERS):
        raise UserError(f"There is no table {number!r}. Choose from {', '.join(tables.NUMBERS)}.")
    devices.start()
    study = Study(arguments.workdir, arguments.scale, flags.settings(arguments.overrides))
    chosen = [table for table in study.tables if table.number in numbers]
    chosen = [table for table in chosen if arguments.data in (None, table.rows[0].runs[0].data)]
    if not chosen:
        raise UserError(f"None of these tables is about {arguments.data}. Drop --data.")
    with log.silenced(hosts.index() > 0):
        if not arguments.print:
            listing = hosts.on_first(lambda: "\n".join(study.listing(chosen)))()
        if not (arguments.print or arguments.dry_run):
            _log.info("%s", listing)
            study.run(chosen)
    if hosts.index() == 0:
        print(listing if arguments.dry_run else study.render(chosen).rstrip())
