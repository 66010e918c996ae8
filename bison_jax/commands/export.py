"""The `export` command translates a model to ONNX, or saves a run's checkpoint as a model."""

import argparse
import os

from etils import epath

from bison_jax.commands import flags
from bison_jax.errors import UserError
from bison_jax.runtime.imports import import_required


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s --model DIR --output DIR --format onnx [--int8]\n"
        "       %(prog)s --workdir DIR --output DIR [--step N]"
    )
    parser.epilog = (
        "The second saves a checkpoint as a model. It reads the run's data again; if that has "
        "moved, add --config.data.train=FILE."
    )
    model_or_workdir = parser.add_mutually_exclusive_group(required=True)
    flags.add_model(model_or_workdir, required=False)
    model_or_workdir.add_argument(
        "--workdir", metavar="DIR", help="of a run, which need not be finished"
    )
    parser.add_argument("--output", required=True, metavar="DIR", help="a new folder")
    parser.add_argument(
        "--format", choices=["onnx"], help="a folder for Python, Node and browsers, without JAX"
    )
    parser.add_argument("--int8", action="store_true", help="store its weights in 8 bits")
    parser.add_argument(
        "--step",
        type=flags.positive_int,
        metavar="N",
        help="a folder in state/; default: the latest",
    )
    flags.add_description(parser)
    parser.set_defaults(overrides=[])


def run(arguments: argparse.Namespace) -> None:
    folder = epath.Path(os.path.abspath(os.path.expanduser(arguments.output)))
    is_remote = "://" in arguments.output
    if is_remote or not _is_new_or_empty(folder):
        raise UserError(f"--output {arguments.output} must be a local folder that is new or empty.")
    if arguments.format:
        _export_to_onnx(arguments, folder)
    else:
        _export_checkpoint(arguments, folder)


def _is_new_or_empty(folder: epath.Path) -> bool:
    if not folder.exists():
        return True
    return not folder.is_file() and not any(folder.iterdir())


def _export_to_onnx(arguments: argparse.Namespace, folder: epath.Path) -> None:
    flags.refuse_unused(arguments, ["step"], "with --format, which takes the model that was kept")
    if arguments.overrides:
        raise UserError(f"{arguments.overrides[0]} has no effect with --format. Drop it.")
    for package in ("onnx", "onnxruntime"):
        import_required(package, "--format onnx", extra="onnx")

    from bison_jax.exporting import checking
    from bison_jax.exporting.folder import export
    from bison_jax.inference.saved_model import find_model

    saved = find_model(arguments.model or arguments.workdir)
    saved = saved._replace(settings=flags.with_description(saved.settings, arguments))
    comparison = export(saved, folder, arguments.int8)
    print(f"{checking.as_text(comparison)}\nTo use it, see {arguments.output}/README.md.")


def _export_checkpoint(arguments: argparse.Namespace, folder: epath.Path) -> None:
    if arguments.model or arguments.int8:
        raise UserError(
            "Add --format onnx. Or, to save a checkpoint as a model, give only --workdir."
        )

    from bison_jax.training.export import export
    from bison_jax.training.workdir import identity, place_of

    with place_of(arguments.workdir) as place:
        config = identity.config_of(place.path)
        flags.apply_overrides(config, arguments.overrides)
        flags.describe(config, arguments)
        export(place, config, arguments.step, folder)
