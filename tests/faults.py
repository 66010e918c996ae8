"""Runs `train` with one fault: python faults.py FAULT STEP TRAIN_ARGUMENTS..."""

import os
import resource
import signal
import sys
import threading
from pathlib import Path

import jax
from jax._src import distributed

from bison_jax import train
from bison_jax.inference.model import Model
from bison_jax.training.running.history import Logs
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.store import Store

FAULT, STEP = sys.argv[1], int(sys.argv[2])
SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM, "int": signal.SIGINT}
progress = {"step": 0, "dev_scored": 0}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def after(owner, name, hook):
    original = getattr(owner, name)

    def wrapped(*arguments, **options):
        result = original(*arguments, **options)
        hook(*arguments)
        return result

    setattr(owner, name, wrapped)


def on_step(trainer):
    progress["step"] = trainer.step
    if trainer.step == STEP and FAULT == "int":
        # Ctrl-C on `train 2>&1 | tee log` ends the reader of the log too.
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 2)
    if trainer.step == STEP and FAULT in SIGNALS:
        os.kill(os.getpid(), SIGNALS[FAULT])
    if trainer.step == STEP and FAULT == "full_disk":
        # Room for the logs, but not for a checkpoint.
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def on_record(logs, record):
    if record.get("split") == "dev":
        progress["dev_scored"] = record["step"]


def on_generate(*arguments):
    is_final = progress["dev_scored"] == STEP
    faults = ("kill_in_test",) if is_final else ("kill_in_dev", "kill_in_both")
    if progress["step"] == STEP and FAULT in faults:
        die()


def on_audit(event, arguments):
    """Dies when everything is written and only the last rename is left to do."""
    if event == "os.rename" and progress["step"] >= STEP:
        name = Path(arguments[1]).name
        if (FAULT, name) in (("kill_in_save", str(STEP)), ("kill_in_export", "model.safetensors")):
            die()
        if (FAULT, name) == ("kill_in_both", str(STEP)):  # The save lasts until dev is scored.
            threading.Event().wait()


def number_the_hosts_backwards():
    """As on a pod, where JAX's index follows the topology and not the id that a host joins by."""
    state = distributed.global_state
    joined_as, state.process_id = state.process_id, state.num_processes - 1 - state.process_id
    assert jax.process_index() != joined_as
    state.process_id = joined_as
    # GPU hosts would wait for each other without this, from their first compilation on.
    assert "--xla_gpu_shard_autotuning=false" in os.environ["XLA_FLAGS"]


after(jax.distributed, "initialize", number_the_hosts_backwards)
after(Trainer, "advance", on_step)
after(Logs, "add", on_record)
after(Model, "attempts", on_generate)
if FAULT in ("kill_in_dev", "kill_in_export", "full_disk"):  # No earlier write is under way.
    for name in ("save", "keep_model"):
        after(Store, name, lambda store, *_: store.wait())
sys.addaudithook(on_audit)
raise SystemExit(train.main(sys.argv[3:]))
