"""The `reproduce` command runs the paper's experiments, and prints its tables."""

import argparse
import logging

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.paper.runs import DATA_SETS, SCALES
from bison_jax.paper.tables import TABLE_NUMBERS, Table
from bison_jax.runtime import log

_log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --workdir DIR [options] [--config.KEY=VALUE ...]"
    parser.epilog = (
        "--config.KEY=VALUE changes all runs, and --sharc.KEY, --dd.KEY or --gpt2.KEY only those. "
        "The same command again goes on where it stopped."
    )
    parser.add_argument(
        "--workdir", required=True, metavar="DIR", help="for the runs, and tables.md"
    )
    parser.add_argument(
        "--tables", metavar="1,3,sweep", default=",".join(TABLE_NUMBERS), help="default: all"
    )
    parser.add_argument("--scale", choices=SCALES, default="paper", help="default: paper")
    parser.add_argument("--data", choices=DATA_SETS, help="only the runs on this data set")
    dry_run_or_print = parser.add_mutually_exclusive_group()
    dry_run_or_print.add_argument(
        "--dry_run", action="store_true", help="list the runs with their cost, and stop"
    )
    dry_run_or_print.add_argument(
        "--print", action="store_true", help="print the tables as they stand, and run nothing"
    )
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.paper.study import Study
    from bison_jax.runtime import devices, hosts

    numbers = _parse_table_numbers(arguments.tables)
    devices.start()
    study = Study(arguments.workdir, arguments.scale, flags.parse_overrides(arguments.overrides))
    tables = _select_tables(study.tables, numbers, arguments.data)
    is_first_host = hosts.index() == 0

    if not arguments.print:
        with log.silenced(not is_first_host):
            listing = study.list_runs(tables)
            if not arguments.dry_run:
                _log.info("%s", listing)
                study.run(tables)

    if not is_first_host:
        return
    if arguments.dry_run:
        print(listing)
    else:
        print(study.render(tables).rstrip())


def _parse_table_numbers(text: str) -> list[str]:
    numbers = [number.strip() for number in text.split(",")]
    for number in numbers:
        if number not in TABLE_NUMBERS:
            choices = ", ".join(TABLE_NUMBERS)
            raise UserError(f"There is no table {number!r}. Choose from {choices}.")
    return numbers


def _select_tables(tables: list[Table], numbers: list[str], data: str | None) -> list[Table]:
    selected = [table for table in tables if table.number in numbers]
    if data is not None:
        selected = [table for table in selected if table.data == data]
    if not selected:
        raise UserError(f"None of these tables is about {data}. Drop --data.")
    return selected
