"""`bison-jax serve` under load, beside the same model called from Python."""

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
from benchmarks.workload import Writing

_CLIENTS, _REQUESTS, _SINGLE = 32, 10_000, 100  # the last two at scale 1


class Load(NamedTuple):
    outputs: list[str | None]  # None for a request that failed
    waits: list[float]
    seconds: float


def table(model: Path, sources: list[str], scale: float) -> Iterator[str]:
    count = max(round(_REQUESTS * scale), 2 * _CLIENTS)
    sources = sources[:count]
    many, few = (sources * count)[:count], sources[: max(round(_SINGLE * scale), 1)]
    file = many[: max(count // 4, len(sources))]  # long enough to even out the machine's drift
    expected, speed = isolation.run("ours.write", Writing(model, file, None, 0, 1), None)
    single = isolation.run("ours.write", Writing(model, few, 1, 0, 1), None).per_second
    command = [sys.executable, "-m", "bison_jax.serve", "--model", str(model), "--port", "0"]
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"JAX_COMPILATION_CACHE_DIR": cache}
        cold, warm = (_first_answer(command, env, few[0]) for _ in range(2))
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = _port(server)
            asyncio.run(_load(port, many[: 4 * _CLIENTS], _CLIENTS))  # until all is compiled
            alone = asyncio.run(_load(port, few, clients=1))
            first = asyncio.run(_load(port, many[: count // 10], _CLIENTS))
            before = _megabytes(server.pid)
            rest = asyncio.run(_load(port, many[count // 10 :], _CLIENTS))
            after = _megabytes(server.pid)
        finally:
            server.terminate()
    outputs, served = first.outputs + rest.outputs, count / (first.seconds + rest.seconds)
    same = sum(text == expected[i % len(sources)] for i, text in enumerate(outputs))
    yield "\n| serving | from Python | over HTTP |\n|---|---|---|"
    yield f"| outputs/s, {_CLIENTS} clients | {speed:.0f} | {served:.0f}: {served / speed:.0%} |"
    yield f"| ms, one client | {1000 / single:.1f} | {1000 * statistics.fmean(alone.waits):.1f} |"
    yield f"| s to the first answer: cold, and with the cache | | {cold:.1f}, {warm:.1f} |"
    yield (
        f"\nOf {count:,} requests, {outputs.count(None)} failed and {same:,} got the same output. "
        f"The server held {before:.0f} MB after a tenth of them, and {after:.0f} MB after all."
    )


def _port(server: "subprocess.Popen[str]") -> int:
    ready = (re.search(r"Ready at .*:(\d+)/", line) for line in server.stderr or ())
    return int(next(filter(None, ready))[1])


def _first_answer(command: list[str], env: dict[str, str], source: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            asyncio.run(_load(_port(server), [source], clients=1))
            return time.perf_counter() - start
        finally:
            server.kill()


async def _load(port: int, sources: list[str], clients: int) -> Load:
    """Each client sends one source at a time. They are bare sockets, so as to cost little."""
    outputs: list[str | None] = [None] * len(sources)
    waiting, waits, start = enumerate(sources), [], time.perf_counter()

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for number, source in waiting:
            body, sent = json.dumps({"sources": [source]}), time.perf_counter()
            head = f"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            writer.write(f"{head}\r\n\r\n{body}".encode())
            (size,) = re.findall(rb"content-length: (\d+)", await reader.readuntil(b"\r\n\r\n"))
            answer = json.loads(await reader.readexactly(int(size)))
            waits.append(time.perf_counter() - sent)
            outputs[number] = answer.get("generations", [{}])[0].get("output")
        writer.close()

    await asyncio.gather(*(client() for _ in range(clients)))
    return Load(outputs, waits, time.perf_counter() - start)


def _megabytes(process: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(process)])) * 1024 / 1e6
