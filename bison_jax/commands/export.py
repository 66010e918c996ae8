"""The `export` command."""

import argparse
import os

from etils import epath

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.runtime.imports import needed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s --model DIR --output DIR --format onnx [--int8]\n"
    parser.usage += "       %(prog)s --workdir DIR --output DIR [--step N]"
    parser.epilog = (
        "The second saves a checkpoint as a model. It reads the run's data again; if that has "
        "moved, add --config.data.train=FILE."
    )
    given, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    flags.add_model(given, required=False)
    given.add_argument("--workdir", metavar="DIR", help="of a run, which need not be finished")
    add("--output", required=True, metavar="DIR", help="a new folder")
    add("--format", choices=["onnx"], help="a folder for Python, Node and browsers, without JAX")
    add("--int8", action="store_const", const=True, help="store its weights in 8 bits")
    add("--step", type=flags.positive, metavar="N", help="a folder in state/; default: the latest")
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    output = arguments.output
    folder = epath.Path(os.path.abspath(os.path.expanduser(output)))
    if "://" in output or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise UserError(f"--output {output} must be a local folder that is new or empty.")
    (_to_onnx if arguments.format else _checkpoint)(arguments, folder)


def _to_onnx(arguments: argparse.Namespace, folder: epath.Path) -> None:
    flags.refuse_unused(arguments, ["step"], "with --format, which takes the model that was kept")
    if arguments.overrides:
        raise UserError(f"{arguments.overrides[0]} has no effect with --format. Drop it.")
    for package in ("onnx", "onnxruntime"):
        needed(package, "--format onnx", extra="onnx")
    from bison_jax.exporting import checking
    from bison_jax.exporting.folder import export
    from bison_jax.inference.saved_model import find_model

    found = export(find_model(arguments.model or arguments.workdir), folder, bool(arguments.int8))
    print(f"{checking.as_text(found)}\nTo use it, see {arguments.output}/README.md.")


def _checkpoint(arguments: argparse.Namespace, folder: epath.Path) -> None:
    if arguments.model or arguments.int8:
        raise UserError(
            "Add --format onnx. Or, to save a checkpoint as a model, give only --workdir."
        )
    from bison_jax.training.export import export
    from bison_jax.training.workdir import identity, place_of

    with place_of(arguments.workdir) as place:
        config = flags.overridden(identity.config_of(place.path), arguments.overrides)
        export(place, config, arguments.step, folder)
