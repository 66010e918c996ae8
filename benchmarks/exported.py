"""Measures a model's ONNX export: its speed, and what it takes to give the first answer."""

import runpy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

import bison_jax
from benchmarks.workload import WritingJob, WritingResult, timed_writing

_STARTS = 5  # The fastest counts.


def write(job: WritingJob, is_int8: bool) -> WritingResult:
    """Exports the job's model, and times how fast the export writes."""
    with tempfile.TemporaryDirectory() as folder:
        _export(job.folder, folder, is_int8)
        program = runpy.run_path(f"{folder}/bison.py")
        model = program["load"](folder)

    def generate(sources: list[str]) -> list[str]:
        return [generation.text for generation in model.generate(sources)]

    return timed_writing(generate, job)


def table(model: Path, source: str) -> Iterator[str]:
    """Yields a Markdown table of the size, the start-up time and the memory of both exports."""
    yield "\n| exported | MB on disk | s to the first answer | MB of memory |\n|---|---|---|---|"
    for weights in ("float32", "int8"):
        with tempfile.TemporaryDirectory() as folder:
            _export(model, folder, is_int8=weights == "int8")
            disk_megabytes = sum(file.stat().st_size for file in Path(folder).iterdir()) / 1e6
            starts = [_time_first_answer(folder, source) for _ in range(_STARTS)]
        seconds, memory_megabytes = min(starts)
        yield f"| {weights} | {disk_megabytes:.1f} | {seconds:.2f} | {memory_megabytes:.0f} |"


def _export(model: Path, folder: str, is_int8: bool) -> None:
    from bison_jax.exporting.folder import write as write_folder  # It needs the extra `onnx`.

    write_folder(bison_jax.load(model), epath.Path(folder), is_int8)


def _time_first_answer(folder: str, source: str) -> tuple[float, float]:
    """Starts bison.py. Returns the seconds to its first answer, and its megabytes of memory."""
    command = [sys.executable, f"{folder}/bison.py"]
    start = time.perf_counter()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        assert child.stdin and child.stdout
        child.stdin.write(f"{source}\n".encode())
        child.stdin.flush()
        answer = child.stdout.readline()
        seconds = time.perf_counter() - start
        assert b'"output"' in answer
        kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(child.pid)]))
    return seconds, kilobytes * 1024 / 1e6
