"""Two real processes on loopback, and checkpoints that move between numbers of devices."""

import json
import os
import re
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import (
    ROOT,
    assert_same_results,
    checkpoint_steps,
    logged,
    python,
    train_arguments,
)

import bison_jax
from bison_jax.errors import RunError, UserError
from bison_jax.runtime import hosts


@pytest.fixture
def config(config):
    config.model.dropout, config.train.log_every = 0.0, 1  # Dropout's draws follow the split.
    return config


def start_two(*arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_NUM_PROCESSES": "2", "JAX_PLATFORMS": "cpu"}
    shared["JAX_NUM_CPU_DEVICES"] = "2"
    return [
        subprocess.Popen(
            [sys.executable, *words],
            env=os.environ | shared | {"JAX_PROCESS_ID": str(host)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for host, words in enumerate(arguments)
    ]


def start_hosts(config, workdir, faults):
    """The second host gets a workdir of its own, to show that it needs and writes nothing.

    faults.py makes the host that joins last the first.
    """
    first, second = (
        [ROOT / "tests/faults.py", *fault.split(), *train_arguments(config, folder)]
        for fault, folder in zip(faults, (workdir, f"{workdir}-second"), strict=True)
    )
    return start_two(second, first)[::-1]


def finish(processes):
    try:
        streams = [process.communicate(timeout=400) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [process.returncode for process in processes], streams


def assert_same_run(workdir, other):
    ours, theirs = (
        [row["loss"] for row in logged(run) if "loss" in row] for run in (workdir, other)
    )
    assert len(ours) == 12
    np.testing.assert_allclose(ours, theirs, rtol=2e-4)
    runs = (workdir, other)
    assert_same_results(*(json.loads((run / "results.json").read_text()) for run in runs))
    assert len({(run / "test_predictions.jsonl").read_text() for run in runs}) == 1


@pytest.mark.slow  # After a kill, the other host waits long for a heartbeat.
def test_two_hosts_with_swapped_numbers_survive_a_preemption_and_a_kill_and_equal_one(
    config, tmp_path
):
    bison_jax.train_and_evaluate(config, tmp_path / "one")
    two = tmp_path / "two"
    statuses, streams = finish(start_hosts(config, two, ["none 0", "term 1"]))
    assert statuses == [143, 143], streams
    assert checkpoint_steps(two)[-1] == 2  # The notice is sent after step 1, and read after 2.
    statuses, streams = finish(start_hosts(config, two, ["none 0", "kill 11"]))
    assert (statuses[0] != 0, statuses[1], checkpoint_steps(two)[-1]) == (True, -9, 9), streams
    statuses, streams = finish(start_hosts(config, two, ["none 0", "none 0"]))
    assert statuses == [0, 0], "".join(log for _, log in streams)
    assert_same_run(
        two, tmp_path / "one"
    )  # Its 7 and 9 held-out examples divide by neither 2 nor 4.
    assert json.loads((two / "config.json").read_text())["device_count"] == 4
    (_, first_log), (second_output, second_log) = streams
    assert ("Resuming" in first_log, "Resuming" in second_log, "{" in second_output) == (
        True,
        False,
        False,
    )
    assert not (tmp_path / "two-second").exists()


FAILING_WORK = """
from bison_jax.errors import UserError
from bison_jax.runtime import hosts

def fail(error):
    raise error

hosts.start()
for work in (
    hosts.on_first(lambda: fail(UserError("yours"))),
    hosts.on_first(lambda: fail(KeyError(lambda: "no pickle holds this"))),
    hosts.on_first(lambda: fail(SystemExit())),
    lambda: hosts.distribute(lambda items: [1 / item for item in items], [1, 0]),
    hosts.on_first(hosts.on_first(lambda: "nested")),
):
    try:
        print("=", work())
    except BaseException as error:
        print("=", type(error).__name__, *str(error).split(":")[:1] * (hosts.index() == 1))
"""


def test_whatever_one_host_raises_reaches_the_other():
    statuses, streams = finish(start_two(*2 * [["-c", FAILING_WORK]]))
    first, second = (re.findall("^= (.*)", output, re.M) for output, _ in streams)
    assert statuses == [0, 0], "".join(log for _, log in streams)
    assert first == ["UserError", "KeyError", "SystemExit", "RunError", "nested"]
    assert second == [
        "UserError yours",
        *2 * ["RunError Host 0 failed"],
        "ZeroDivisionError division by zero",
        "nested",
    ]


@pytest.mark.slow
def test_a_checkpoint_goes_from_one_device_to_four_and_back(config, tmp_path):
    bison_jax.train_and_evaluate(config, tmp_path / "one")
    for devices, step in ((1, 2), (4, 7)):
        env = {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        arguments = train_arguments(config, tmp_path / "moved")
        run = python(ROOT / "tests/faults.py", "term", step, *arguments, env=env)
        assert (run.returncode, f"on {devices} cpu" in run.stderr) == (143, True), run.stderr
    bison_jax.train_and_evaluate(config, tmp_path / "moved")
    assert_same_run(tmp_path / "moved", tmp_path / "one")


def test_one_host_never_looks_for_a_cluster(monkeypatch):
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("looked for one"))
    for name in ("SLURM_JOB_ID", "TPU_WORKER_HOSTNAMES", "OMPI_COMM_WORLD_SIZE"):
        monkeypatch.setenv(name, "2")
    hosts.start()
    monkeypatch.setenv("JAX_NUM_PROCESSES", "2")
    with pytest.raises(UserError, match="need all of"):
        hosts.start()


def test_a_run_stops_where_its_accelerator_has_fallen_back(config, tmp_path, monkeypatch):
    monkeypatch.setenv("BISON_EXPECT_PLATFORM", "another")
    with pytest.raises(RunError, match="is another, but JAX runs on"):
        bison_jax.train_and_evaluate(config, tmp_path)
    assert not list(tmp_path.iterdir())
