"""A model's ONNX export: its speed, and what it takes to the first answer."""

import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

import bison_jax
from benchmarks.workload import Writing, Written, timed_writing

_STARTS = 5  # The fastest counts.


def _export(model: Path, folder: str, is_int8: bool = False) -> None:
    from bison_jax.exporting.folder import write  # It needs the extra `onnx`.

    write(bison_jax.load(model), epath.Path(folder), is_int8)


def write(job: Writing) -> Written:
    with tempfile.TemporaryDirectory() as folder:
        _export(job.folder, folder)
        model = runpy.run_path(f"{folder}/bison.py")["load"](folder)
    return timed_writing(lambda sources: [each.text for each in model.generate(sources)], job)


def table(model: Path, source: str) -> Iterator[str]:
    yield "\n| exported | MB on disk | s to the first answer | MB of memory |\n|---|---|---|---|"
    for name in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            _export(model, folder, is_int8=name == "int8")
            size = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
            seconds, memory = min(_first_answer(folder, source) for _ in range(_STARTS))
        yield f"| {name} | {size:.1f} | {seconds:.2f} | {memory:.0f} |"


def _first_answer(folder: str, source: str) -> tuple[float, float]:
    start, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([sys.executable, f"{folder}/bison.py"], stdin=pipe, stdout=pipe) as child:
        assert child.stdin and child.stdout
        child.stdin.write(f"{source}\n".encode())
        child.stdin.flush()
        assert b'"output"' in child.stdout.readline()
        seconds = time.perf_counter() - start
        kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(child.pid)]))
    return seconds, kilobytes * 1024 / 1e6
