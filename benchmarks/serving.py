"""Times `bison-jax serve` under load, beside the same model called from Python."""

import asyncio
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks import isolation
from benchmarks.workload import WritingJob, WritingResult

_CLIENTS = 32
_WARM_UP_REQUESTS = 4 * _CLIENTS  # enough to compile every program
# These two counts hold at scale 1.
_CONCURRENT_REQUESTS = 10_000
_SINGLE_REQUESTS = 100


class _Responses(NamedTuple):
    """Holds what the server answered to a list of requests."""

    outputs: list[str | None]  # None for a request that failed
    latencies: list[float]  # in seconds
    seconds: float  # for all requests together


class _LoadTest(NamedTuple):
    mean_single_latency: float  # in seconds, with one client
    outputs: list[str | None]  # for the requests of many clients
    outputs_per_second: float
    early_megabytes: float  # the server's memory after a tenth of those requests
    final_megabytes: float


def table(model: Path, sources: list[str], scale: float) -> Iterator[str]:
    # 1. Choose the requests. The sources are repeated as often as is needed.
    count = max(round(_CONCURRENT_REQUESTS * scale), 2 * _CLIENTS)
    sources = sources[:count]
    concurrent_sources = [sources[index % len(sources)] for index in range(count)]
    single_sources = sources[: max(round(_SINGLE_REQUESTS * scale), 1)]

    # 2. Time the model from Python, on enough sources to even out the machine's drift.
    python_sources = concurrent_sources[: max(count // 4, len(sources))]
    batched = _write_from_python(model, python_sources, batch_size=None)
    single = _write_from_python(model, single_sources, batch_size=1)

    # 3. Time the server.
    command = [sys.executable, "-m", "bison_jax.serve", "--model", str(model), "--port", "0"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        cold = _seconds_to_first_answer(command, environment, sources[0])
        warm = _seconds_to_first_answer(command, environment, sources[0])
    served = _run_load_test(command, single_sources, concurrent_sources)

    # 4. Compare the two.
    failures = served.outputs.count(None)
    expected = [batched.outputs[index % len(sources)] for index in range(count)]
    same = sum(output == wanted for output, wanted in zip(served.outputs, expected, strict=True))
    share = served.outputs_per_second / batched.per_second
    yield "\n| serving | from Python | over HTTP |\n|---|---|---|"
    yield (
        f"| outputs/s, {_CLIENTS} clients | {batched.per_second:.0f} "
        f"| {served.outputs_per_second:.0f}: {share:.0%} |"
    )
    yield (
        f"| ms, one client | {1000 / single.per_second:.1f} "
        f"| {1000 * served.mean_single_latency:.1f} |"
    )
    yield f"| s to the first answer: cold, and with the cache | | {cold:.1f}, {warm:.1f} |"
    yield (
        f"\nOf {count:,} requests, {failures} failed and {same:,} got the same output. "
        f"The server held {served.early_megabytes:.0f} MB after a tenth of them, "
        f"and {served.final_megabytes:.0f} MB after all."
    )


def _write_from_python(model: Path, sources: list[str], batch_size: int | None) -> WritingResult:
    job = WritingJob(model, sources, batch_size, max_output_tokens=0, repeats=1)
    drafts = None  # the model's own choice
    return isolation.run("ours.write", job, drafts)


def _seconds_to_first_answer(command: list[str], environment: dict[str, str], source: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            asyncio.run(_send(_wait_for_port(server), [source], clients=1))
            return time.perf_counter() - start
        finally:
            server.kill()


def _run_load_test(
    command: list[str], single_sources: list[str], concurrent_sources: list[str]
) -> _LoadTest:
    tenth = len(concurrent_sources) // 10
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = _wait_for_port(server)
            asyncio.run(_send(port, concurrent_sources[:_WARM_UP_REQUESTS], _CLIENTS))
            single = asyncio.run(_send(port, single_sources, clients=1))
            early = asyncio.run(_send(port, concurrent_sources[:tenth], _CLIENTS))
            early_megabytes = _resident_megabytes(server.pid)
            late = asyncio.run(_send(port, concurrent_sources[tenth:], _CLIENTS))
            final_megabytes = _resident_megabytes(server.pid)
        finally:
            server.terminate()
    return _LoadTest(
        mean_single_latency=statistics.fmean(single.latencies),
        outputs=early.outputs + late.outputs,
        outputs_per_second=len(concurrent_sources) / (early.seconds + late.seconds),
        early_megabytes=early_megabytes,
        final_megabytes=final_megabytes,
    )


def _wait_for_port(server: "subprocess.Popen[str]") -> int:
    """Reads the server's log until it says that it is ready, and returns its port."""
    assert server.stderr
    for line in server.stderr:
        match = re.search(r"Ready at .*:(\d+)/", line)
        if match:
            return int(match[1])
    raise RuntimeError("The server ended before it was ready.")


async def _send(port: int, sources: list[str], clients: int) -> _Responses:
    """Sends a request for each source. Each client waits for one answer before it asks again."""
    outputs: list[str | None] = [None] * len(sources)
    latencies = []
    queue = enumerate(sources)  # All clients take their sources from this one iterator.
    start = time.perf_counter()

    async def run_client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for index, source in queue:
            # The clients use bare sockets, so that they take little time from the server.
            body = json.dumps({"sources": [source]})
            sent_at = time.perf_counter()
            head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())

            response_head = await reader.readuntil(b"\r\n\r\n")
            (size,) = re.findall(rb"content-length: (\d+)", response_head)
            answer = json.loads(await reader.readexactly(int(size)))
            latencies.append(time.perf_counter() - sent_at)
            if "generations" in answer:
                outputs[index] = answer["generations"][0].get("output")
        writer.close()

    await asyncio.gather(*[run_client() for _ in range(clients)])
    return _Responses(outputs, latencies, time.perf_counter() - start)


def _resident_megabytes(process_id: int) -> float:
    kilobytes = int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process_id)]))
    return kilobytes * 1024 / 1e6
