"""The `train` command."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from bison_jax import api, cli
from bison_jax.config import override, validate
from bison_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("train")
    parser.usage = "%(prog)s --config FILE_OR_NAME [--workdir DIR] [--dry_run]\n"
    parser.usage += "                       [--config.KEY=VALUE ...]"
    parser.epilog = (
        "Any setting can be overridden, as in --config.data.train=pairs.csv or "
        "--config.train.epochs=3. The same command again resumes a run that was stopped."
    )
    parser.add_argument(
        "--config",
        required=True,
        metavar="FILE_OR_NAME",
        help="a Python file, or pairs, dd[_fast], sharc[_fast], e2e_cleaned, demo",
    )
    parser.add_argument("--workdir", metavar="DIR", help="where the run is kept (runs/NAME)")
    parser.add_argument(
        "--dry_run", action="store_true", help="show the data and the expected time, and stop"
    )
    arguments, overrides = parser.parse_known_args(argv)
    return cli.run(lambda: _train(arguments, overrides))


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = api.get_config(arguments.config)
    for flag, value in cli.settings(overrides):
        if not flag.startswith("config."):
            raise UserError(f"Unknown argument --{flag}. Did you mean --config.{flag}?")
        override(config, flag.removeprefix("config."), value)
    if arguments.dry_run:
        validate(config)
        from bison_jax.training.dry_run import dry_run

        for line in dry_run(config):
            print(line, flush=True)
        return
    workdir = arguments.workdir or f"runs/{Path(arguments.config).stem}"
    print(json.dumps(api.train_and_evaluate(config, workdir), indent=2))
    if config.decode.show:
        from bison_jax.training.showcase import showcase

        print(showcase(config, workdir))


if __name__ == "__main__":
    raise SystemExit(main())
