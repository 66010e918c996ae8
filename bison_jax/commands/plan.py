"""The `plan` command."""

import argparse
import os

from bison_jax.commands import flags
from bison_jax.runtime import tpus


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config FILE_OR_NAME --accelerator TYPE [--config.KEY=VALUE ...]"
    flags.add_config(parser)
    add, listed = parser.add_argument, ", ".join(tpus.TPUS)
    add("--accelerator", required=True, choices=tpus.TPUS, metavar="TYPE", help=listed)


def run(arguments: argparse.Namespace) -> None:
    os.environ.update(tpus.OFFLINE)  # before JAX is imported
    from bison_jax.training import tpu_plan

    for line in tpu_plan.report(flags.config(arguments), arguments.accelerator):
        print(line, flush=True)
