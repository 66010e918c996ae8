"""Stands in for gcloud, ssh-add, and the machines' python3 and bison-jax, by the name it is run as.

A machine is a folder under $FAKE_CLOUD, with a home folder for each worker.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["FAKE_CLOUD"])
MACHINE, REQUEST = CLOUD / "machine", CLOUD / "request"


def note(what, words):
    with open(CLOUD / "calls.jsonl", "a") as file:
        file.write(json.dumps([what, *words]) + "\n")


def fault(name):
    """True once for each file of that name that a test has left."""
    try:
        (CLOUD / name).unlink()
    except FileNotFoundError:
        return False
    return True


def queued_resources(action, flags):
    """A request waits, gets its machine, and is suspended when that is preempted."""
    state = json.loads(REQUEST.read_text()) if REQUEST.exists() else {}
    if action == "create":
        if state or fault("quota"):
            sys.exit("ERROR: ALREADY_EXISTS" if state else "ERROR: Quota limit has been exceeded.")
        state = flags | {"state": "FAILED" if fault("capacity") else "WAITING_FOR_RESOURCES"}
    elif action == "describe":
        print("There is no more capacity in the zone.")
    elif action == "delete":
        assert "force" in flags or state["state"] != "ACTIVE"
        shutil.rmtree(MACHINE, ignore_errors=True)
        REQUEST.unlink()
        return
    else:
        print(state.get("state", ""))
        if state.get("state") == "WAITING_FOR_RESOURCES" and not (CLOUD / "wait").exists():
            for worker in range(2 if state["accelerator-type"].endswith("-16") else 1):
                (MACHINE / f"worker{worker}").mkdir(parents=True)
            (MACHINE / "state").write_text("READY")
            state["state"] = "ACTIVE"
    if state:
        REQUEST.write_text(json.dumps(state))


def gcloud(words):
    assert words[:2] == ["compute", "tpus"]
    action, *places = [word for word in words[3:] if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    note(action, words[2:3] + words[4:])
    if words[2] == "queued-resources":
        return queued_resources(action, flags)
    state = (MACHINE / "state").read_text() if MACHINE.exists() else ""
    workers = sorted(MACHINE.glob("worker*"))
    if flags.get("worker", "all") != "all":
        workers = [workers[int(flags["worker"])]]
    if action == "list":
        health = "UNHEALTHY_MAINTENANCE" if fault("unhealthy") else "HEALTHY"
        print(f"{state}\t{health}" if state and "health" in flags["format"] else state)
        if state == "PREEMPTED":
            shutil.rmtree(MACHINE)
            REQUEST.write_text(json.dumps({"state": "SUSPENDED"}))
    elif action == "describe":
        print(";".join("127.0.0.1" for _ in workers))
    elif action in ("create", "delete"):
        sys.exit("ERROR: no capacity, or the machine belongs to a queued resource.")
    elif state != "READY" or any(
        fault(f"drop_{x}") for x in ("uv", "tail") if x in flags.get("command", "")
    ):
        sys.exit(255)
    elif action == "ssh":
        assert "ServerAliveInterval" in flags["ssh-flag"]
        runs = [subprocess.run(["sh", "-c", flags["command"]], cwd=home) for home in workers]
        sys.exit(max(run.returncode for run in runs))
    elif "recurse" in flags:
        copy = shutil.copytree(workers[0] / places[0].partition(":")[2], Path(places[1], "results"))
        if fault("damage_copy"):
            (copy / "results.json").write_text("")
    else:
        for home in workers:
            shutil.copy(places[0], home / places[1].partition(":")[2])
    return None


def python3(words):
    note("python3", words)
    if "venv" in words:
        Path("env/bin").mkdir(parents=True)
        Path("env/bin/bison-jax").symlink_to(Path(sys.argv[0]).absolute())
    # uv keeps a package of the same name and version, unless told otherwise.
    elif words[-1].endswith(".whl[tpu]") and (
        "--reinstall-package" in words or not Path("env/code").exists()
    ):
        shutil.copy(words[-1].removesuffix("[tpu]"), "env/code")


def bison_jax(words):
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("BISON_")]
    if words == ["check"]:
        note("check", [])
        sys.exit(fault("mismatch"))
    note("bison-jax", [words, sorted(settings), sorted(os.listdir())])
    if Path.cwd().parent.parent != max(MACHINE.glob("worker*")):
        sys.exit(fault("crash_elsewhere"))  # JAX's first host is gcloud's last worker here.
    print("training")
    if fault("preempt"):
        (MACHINE / "state").write_text("PREEMPTED")
        sys.exit(143)
    if fault("maintain"):
        (CLOUD / "unhealthy").touch()
        sys.exit(143)
    if (workdir := words[-1].removeprefix("--workdir=")) == "../results":
        Path(workdir).mkdir(exist_ok=True)
        Path(workdir, "results.json").write_text("{}")
    sys.exit(fault("crash"))


def ssh_add(words):
    if (CLOUD / "no_agent").exists():
        sys.exit("Could not open a connection to your authentication agent.")
    print("ssh-rsa KEY")


PROGRAMS = {"gcloud": gcloud, "python3": python3, "bison-jax": bison_jax, "ssh-add": ssh_add}
PROGRAMS[Path(sys.argv[0]).name](sys.argv[1:])
