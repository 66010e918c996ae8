"""The `train` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from bison_jax import api, cli


def main(argv: Sequence[str] | None = None) -> int:
    parser = cli.make_parser("train")
    parser.usage = "%(prog)s --config FILE_OR_NAME [--workdir DIR] [--dry_run]\n"
    parser.usage += "                       [--config.KEY=VALUE ...]"
    parser.epilog = (
        "Any setting can be overridden, as in --config.data.train=pairs.csv or "
        "--config.train.epochs=3. The same command again resumes a run that was stopped."
    )
    cli.add_config(parser)
    parser.add_argument("--workdir", metavar="DIR", help="a folder or gs:// path (runs/NAME)")
    parser.add_argument(
        "--dry_run", action="store_true", help="show the data and the expected time, and stop"
    )
    arguments, overrides = parser.parse_known_args(argv)
    return cli.run(lambda: _train(arguments, overrides))


def _train(arguments: argparse.Namespace, overrides: list[str]) -> None:
    config = cli.config(arguments.config, overrides)
    if arguments.dry_run:
        from bison_jax.training.dry_run import dry_run

        for line in dry_run(config):
            print(line, flush=True)
        return
    workdir = arguments.workdir or f"runs/{Path(arguments.config).stem}"
    results = api.train_and_evaluate(config, workdir)
    from bison_jax import hosts
    from bison_jax.scoring import display

    if hosts.index() > 0:
        return
    print(display.as_json(results))
    if config.decode.show:
        from bison_jax.training.showcase import showcase

        print(showcase(config, workdir))


if __name__ == "__main__":
    raise SystemExit(main())
