"""The `compare` command asks of a file whether looking ahead helps."""

import argparse
import json
import time

from bison_jax.commands import flags, train
from bison_jax.config import ORDERS, Config, with_values
from bison_jax.errors import UserError
from bison_jax.training import configs

_USUAL_MINUTES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s (FILE | --config FILE_OR_NAME) [--config.KEY=VALUE ...] [...]"
    parser.add_argument("file", nargs="?", metavar="FILE", help="pairs, as for train")
    parser.add_argument("--minutes", metavar="N", help="for the whole command (10)")
    parser.add_argument("--source", metavar="COLUMN", help="what the models read (source)")
    parser.add_argument("--target", metavar="COLUMN", help="what they write (target)")
    flags.add_fields_and_lists(parser)
    parser.add_argument("--dev", metavar="FILE", help="rows to score on (some of FILE)")
    flags.add_config(parser, required=False)
    parser.add_argument("--workdir", metavar="DIR", help="for both runs (runs/NAME-compare)")
    flags.add_encoding_and_sheet(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    if not (arguments.file or arguments.config):
        raise UserError("Give a file of pairs: bison-jax compare FILE.")
    config = configs.read(arguments.config) if arguments.config else Config()
    if config.model.layout is None:
        config = with_values(config, ORDERS["any"])
    config = train.with_arguments(config, arguments, _USUAL_MINUTES)
    if config.model.layout != "any" or config.train.init_from or config.train.update:
        raise UserError(
            "compare gives each model its layout, and trains both from the encoder. Leave "
            "model.layout, train.init_from and train.update out."
        )
    workdir = arguments.workdir or f"{train.named_workdir(arguments)}-compare"

    from bison_jax.paper import comparing
    from bison_jax.runtime import hosts

    comparison = comparing.compare(config, workdir, started)
    if hosts.index() == 0:
        print(json.dumps(comparison) if arguments.json else comparing.text(comparison, workdir))
