"""The `reproduce` command."""

import argparse
import logging
from collections.abc import Sequence

from bison_jax import cli, reporting
from bison_jax.errors import UserError
from bison_jax.experiments import runs, tables

_log = logging.getLogger("bison_jax.reproduce")


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("reproduce")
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
    arguments, rest = parser.parse_known_args(argv)
    return cli.run(lambda: _reproduce(arguments, rest))


def _reproduce(arguments: argparse.Namespace, rest: list[str]) -> None:
    from bison_jax import hosts
    from bison_jax.experiments.study import Study

    numbers = [number.strip() for number in arguments.tables.split(",")]
    for number in set(numbers) - set(tables.NUMBERS):
        raise UserError(f"There is no table {number!r}. Choose from {', '.join(tables.NUMBERS)}.")
    hosts.start()
    study = Study(arguments.workdir, arguments.scale, cli.settings(rest))
    chosen = [
        table
        for table in study.tables
        if table.number in numbers and arguments.data in (None, table.rows[0].runs[0].data)
    ]
    if not chosen:
        raise UserError(f"None of these tables is about {arguments.data}. Drop --data.")
    with reporting.silenced(hosts.index() > 0):
        if not arguments.print:
            listing = hosts.on_first(lambda: "\n".join(study.listing(chosen)))
        if not (arguments.print or arguments.dry_run):
            _log.info("%s", listing)
            study.run(chosen)
    if hosts.index() == 0:
        print(listing if arguments.dry_run else study.render(chosen).rstrip())


if __name__ == "__main__":
    raise SystemExit(main())
