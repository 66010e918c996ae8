"""The `plan` command compiles a config for a TPU without having one, and says what fits."""

import argparse
import os

from bison_jax.commands import flags
from bison_jax.runtime import tpus
from bison_jax.training import configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --config FILE_OR_NAME --accelerator TYPE [--config.KEY=VALUE ...]"
    flags.add_config(parser)
    parser.add_argument(
        "--accelerator", required=True, choices=tpus.TPUS, metavar="TYPE", help=", ".join(tpus.TPUS)
    )


def run(arguments: argparse.Namespace) -> None:
    os.environ.update(tpus.OFFLINE)  # This must happen before JAX is imported.

    from bison_jax.training import tpu_plan

    config = configs.read(arguments.config)
    flags.apply_overrides(config, arguments.overrides)
    for line in tpu_plan.report(config, arguments.accelerator):
        print(line, flush=True)
