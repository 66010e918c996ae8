"""The `plan` command."""

import argparse
import os
from collections.abc import Sequence

from bison_jax import cli, tpus


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("plan")
    parser.usage = "%(prog)s --config FILE_OR_NAME --accelerator TYPE [--config.KEY=VALUE ...]"
    cli.add_config(parser)
    parser.add_argument(
        "--accelerator", required=True, choices=tpus.TPUS, metavar="TYPE", help=", ".join(tpus.TPUS)
    )
    arguments, overrides = parser.parse_known_args(argv)
    return cli.run(lambda: _plan(arguments, overrides))


def _plan(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = cli.config(arguments.config, overrides)
    os.environ.update(tpus.OFFLINE)  # before JAX is imported
    from bison_jax import planning

    for line in planning.report(config, arguments.accelerator):
        print(line, flush=True)


if __name__ == "__main__":
    raise SystemExit(main())
