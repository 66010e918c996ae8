"""The `export` command."""

import argparse

from bison_jax.commands import flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It reads the run's data again. If that has moved: --config.data.train=FILE."
    add = parser.add_argument
    add("--workdir", required=True, metavar="DIR", help="of a run, which need not be finished")
    add("--output", required=True, metavar="DIR", help="a new folder for the model")
    add("--step", type=flags.positive, metavar="N", help="a folder in state/; default: the latest")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.training.export import export
    from bison_jax.training.workdir import identity, place_of

    with place_of(arguments.workdir) as place:
        config = flags.overridden(identity.config_of(place.path), arguments.overrides)
        export(place, config, arguments.step, arguments.output)
