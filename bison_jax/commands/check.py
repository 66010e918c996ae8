"""The `check` command tests this machine's devices, and prints a report."""

import argparse
import json

from bison_jax.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It compares the devices with the CPU, and trains, saves and resumes. It needs no "
        "download. With several hosts, run it on each. A mismatch gives the exit status 1."
    )
    parser.add_argument(
        "--size", choices=("base", "tiny"), default="base", help="of the encoder; default: base"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    from bison_jax.checking.report import format_report, run_checks
    from bison_jax.runtime import hosts

    report = run_checks(arguments.size)
    if hosts.index() == 0:
        text = json.dumps(report) if arguments.json else format_report(report)
        print(text, flush=True)
    if not report["ok"]:
        failed = "; ".join(finding["name"] for finding in report["findings"] if not finding["ok"])
        raise RunError(f"This machine failed: {failed}. Put the report in a bug report.")
