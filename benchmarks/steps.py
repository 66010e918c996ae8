"""Times the default recipe's train step on a user's files, beside PyTorch on the same batches."""

import argparse
import time
from importlib.util import find_spec
from typing import NamedTuple

import jax
import numpy as np

from benchmarks import isolation, markdown
from benchmarks.workload import StepJob
from bison_jax.config import Config, with_values
from bison_jax.runtime import devices
from bison_jax.training import updating
from bison_jax.training.choosing import encoders
from bison_jax.training.running import arithmetic
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.running.trainer import Trainer

_ENCODERS = {
    "the 2-layer BERT": encoders.ENCODERS["English"][0],
    "MiniLM": encoders.ENCODERS["English"][2],
    "e5-small-v2": encoders.ENCODERS["English"][3],
}
_MINUTES = 5  # of the run whose recipe is timed


class Speed(NamedTuple):
    examples_per_second: float
    share_of_peak: float  # of the operations that are no padding, against float32's peak
    dtype: str


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.steps", description=__doc__)
    parser.add_argument("files", nargs="+", help="of pairs, with the columns source and target")
    parser.add_argument("--encoders", nargs="+", choices=_ENCODERS, default=list(_ENCODERS))
    parser.add_argument("--steps", type=int, default=60, help="that are timed; default: 60")
    arguments = parser.parse_args()

    peer_dtypes = ["float32", "bfloat16"] if find_spec("torch") else []
    peer_titles = [f"PyTorch in {dtype}" for dtype in peer_dtypes]
    print(markdown.header("examples a second", "encoder", "bison_jax", "of peak", *peer_titles))
    for file in arguments.files:
        for title in arguments.encoders:
            speed, job = isolation.run("steps.ours", file, _ENCODERS[title], arguments.steps)
            cells = [
                f"{speed.examples_per_second:.0f} in {speed.dtype}",
                f"{speed.share_of_peak:.0%}",
            ]
            for dtype in peer_dtypes:
                cells.append(f"{isolation.run('peer_steps.examples_per_second', job, dtype):.0f}")
            print(markdown.row(file, title, *cells), flush=True)


def ours(file: str, encoder: encoders.Encoder, step_count: int) -> tuple[Speed, StepJob]:
    """Times steps from all over an epoch. Returns their batches too, for the peer."""
    devices.start()
    devices.enable_compilation_cache()
    values = {
        "data.train": file,
        "data.eval_limit": 0,
        "model.name": encoder.name,
        "model.layers": encoder.layers,
        "model.slot_layers": encoder.slot_layers,
        "model.dropout": 0.1,
        "train.minutes": _MINUTES,
    }
    config = with_values(Config(), values)
    run = choose_and_prepare(config, updating.splits_of(config))
    network = run.model.network
    batches = run.batches
    trainer = Trainer(run.config, network, batches, run.start.initial_params(), run.trainable)
    steps = range(batches.steps_per_epoch, batches.steps_per_epoch + step_count)  # a usual epoch's

    def take(step: int) -> None:
        trainer.step = step
        jax.block_until_ready(trainer.advance())

    for step in {trainer.shape_at(step): step for step in steps}.values():
        take(step)
    start = time.perf_counter()
    for step in steps:
        take(step)
    seconds = time.perf_counter() - start

    works = [arithmetic.work_at(network, batches, step) for step in steps]
    speed = Speed(
        examples_per_second=sum(work.examples for work in works) / seconds,
        share_of_peak=sum(work.operations for work in works)
        / seconds
        / devices.peak_operations("float32"),
        dtype=run.config.train.dtype or network.config.dtype,
    )
    lengths = []
    for step in steps:
        batch = batches.batch_at(step, devices=1, passes=1)
        lengths.append(np.stack([batch.sources.lengths.ravel(), batch.targets.lengths.ravel()]))
    table_rows = (
        len(run.trainable.tokens) if run.trainable.tokens is not None else network.head_size
    )
    job = StepJob(
        encoder.name, encoder.layers, encoder.slot_layers, table_rows, network.head_size, lengths
    )
    return speed, job


if __name__ == "__main__":
    main()
