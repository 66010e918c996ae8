"""The `check` command."""

import argparse
import json

from bison_jax.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It compares the devices with the CPU, and trains, saves and resumes. It needs no "
        "download. With several hosts, run it on each. A mismatch gives the exit status 1."
    )
    add = parser.add_argument
    add("--size", choices=("base", "tiny"), default="base", help="of the encoder; default: base")
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.checking import report
    from bison_jax.runtime import hosts

    found = report.run(arguments.size)
    if hosts.index() == 0:
        print(json.dumps(found) if arguments.json else report.as_text(found), flush=True)
    if not found["ok"]:
        failed = "; ".join(each["name"] for each in found["findings"] if not each["ok"])
        raise RunError(f"This machine failed: {failed}. Put the report in a bug report.")
