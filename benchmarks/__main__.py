"""Runs the contenders back to back, each in a process of its own, and prints Markdown."""

import argparse
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import parts

PARTS = {
    "peak": parts.peak,
    "exact": parts.exact,
    "products": parts.products,
    "block": parts.block,
    "single": parts.single,
    "training": parts.training,
    "scaling": parts.scaling,
    "start": parts.start,
    "trained": parts.trained_models,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="default: all")
    add("--backbone", default="google-bert/bert-base-uncased", help="hub name or folder")
    add("--scale", type=float, default=1, help="multiplies the sample sizes; try 16 on a GPU")
    add("--repeats", type=int, default=1, help="of each measurement; the fastest counts")
    add("--trained", type=Path, metavar="WORKDIR", help="of benchmarks.comparison, for its models")
    arguments = parser.parse_args()
    if arguments.scale <= 0 or arguments.repeats < 1:
        parser.error("--scale must be above 0, and --repeats at least 1")

    libraries = ", ".join(f"{name} {version(name)}" for name in ("jax", "torch", "transformers"))
    print(f"{arguments.backbone}; {os.cpu_count()} {platform.machine()} cores; {libraries}")
    session = parts.Session(
        arguments.backbone, arguments.scale, arguments.repeats, arguments.trained
    )
    for name in arguments.parts:
        for line in PARTS[name](session):
            print(line, flush=True)


if __name__ == "__main__":
    main()
