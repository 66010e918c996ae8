"""Runs the contenders back to back, each in a process of its own, and prints Markdown."""

import argparse
import os
import platform
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks import parts
from benchmarks.suite import Suite

PARTS = {
    "peak": parts.peak,
    "exact": parts.exact,
    "bucket": parts.bucket,
    "products": parts.products,
    "block": parts.block,
    "single": parts.single,
    "training": parts.training,
    "scaling": parts.scaling,
    "start": parts.start,
    "trained": parts.trained_models,
    "serving": parts.served,
    "alone": parts.alone,
}
_PARTS_WITH_PYTORCH = ("peak", "exact", "bucket", "products", "block", "single", "training")


def main() -> None:
    arguments = _parse_arguments()
    installed = [name for name in ("jax", "torch", "transformers") if find_spec(name)]

    names = arguments.parts or [name for name in PARTS if name != "alone"]
    needs_pytorch = any(name in _PARTS_WITH_PYTORCH for name in names)
    if needs_pytorch and "torch" not in installed:
        print("Without torch there are no peers, so bison_jax is timed alone.")
        others = [name for name in names if name not in _PARTS_WITH_PYTORCH and name != "alone"]
        names = ["alone", *others]

    libraries = ", ".join(f"{name} {version(name)}" for name in installed)
    print(f"{arguments.backbone}; {os.cpu_count()} {platform.machine()} cores; {libraries}")
    suite = Suite(arguments.backbone, arguments.scale, arguments.repeats, arguments.trained)
    for name in names:
        for line in PARTS[name](suite):
            print(line, flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, help="default: all")
    add("--backbone", default="google-bert/bert-base-uncased", help="hub name or folder")
    add("--scale", type=float, default=1, help="multiplies the sample sizes; try 16 on a GPU")
    add("--repeats", type=int, default=1, help="of each measurement; the fastest counts")
    add("--trained", type=Path, metavar="WORKDIR", help="of benchmarks.comparison, for its models")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.repeats < 1:
        parser.error("--scale must be above 0, and --repeats at least 1")
    return arguments


if __name__ == "__main__":
    main()
