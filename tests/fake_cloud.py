"""Stands in for gcloud, and on its machines for python3 and bison-jax, by the name it is run as.

A machine is a folder under $FAKE_CLOUD, with a home folder for each worker.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["FAKE_CLOUD"])
MACHINE = CLOUD / "machine"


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


def gcloud(words):
    assert words[:3] == ["compute", "tpus", "tpu-vm"]
    action, *places = [word for word in words[3:] if not word.startswith("--")]
    flags = dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))
    note(action, words[4:])
    state = (MACHINE / "state").read_text() if MACHINE.exists() else ""
    workers = sorted(MACHINE.glob("worker*"))[: None if flags.get("worker") != "0" else 1]
    if action == "list":
        print(state)
    elif action == "create":
        for worker in range(2 if flags["accelerator-type"].endswith("-16") else 1):
            (MACHINE / f"worker{worker}").mkdir(parents=True)
        (MACHINE / "state").write_text("READY")
    elif action == "describe":
        print(";".join("127.0.0.1" for _ in workers))
    elif action == "delete":
        shutil.rmtree(MACHINE)
    elif state != "READY":
        sys.exit(255)
    elif action == "ssh":
        runs = [subprocess.run(["sh", "-c", flags["command"]], cwd=home) for home in workers]
        sys.exit(max(run.returncode for run in runs))
    elif "recurse" in flags:
        copy = shutil.copytree(workers[0] / places[0].partition(":")[2], Path(places[1], "results"))
        if fault("damage_copy"):
            (copy / "results.json").write_text("")
    else:
        for home in workers:
            shutil.copy(places[0], home / places[1].partition(":")[2])


def python3(words):
    note("python3", words)
    if "venv" in words:
        Path("env/bin").mkdir(parents=True)
        Path("env/bin/bison-jax").symlink_to(Path(sys.argv[0]).absolute())


def bison_jax(words):
    settings = [f"{key}={value}" for key, value in os.environ.items() if key.startswith("BISON_")]
    note("bison-jax", [words, sorted(settings), sorted(os.listdir())])
    print("training")
    if fault("preempt"):
        (MACHINE / "state").write_text("PREEMPTED")
        sys.exit(143)
    if (workdir := words[-1].removeprefix("--workdir=")) == "../results":
        Path(workdir).mkdir(exist_ok=True)
        Path(workdir, "results.json").write_text("{}")
    sys.exit(fault("crash"))


{"gcloud": gcloud, "python3": python3, "bison-jax": bison_jax}[Path(sys.argv[0]).name](sys.argv[1:])
