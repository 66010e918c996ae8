"""Each fold trains a model without some of the rows, and lets it write those.

These outputs stand in for dev's. The model that is kept trains on all rows, for as many epochs.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from bison_jax.data.examples import Example, group_by_source
from bison_jax.inference.generation import Generation
from bison_jax.runtime import devices, log
from bison_jax.tasks.folds import fold_numbers
from bison_jax.training.judging import calibrating, scorer
from bison_jax.training.judging.scorer import HeldOut
from bison_jax.training.running import memory
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.progress import require_finite
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.store import Store

_STEPS_BETWEEN_CHECKS = 10  # of the loss, each of which waits for the devices


class Fold(NamedTuple):
    held_out: HeldOut
    taught: list[Example]
    is_taught: np.ndarray  # for each row of the run


class FoldResults(NamedTuple):
    """This is what the folds' models made of their held-out examples, all together."""

    held_out: HeldOut
    generations: dict[str, list[Generation]]  # by strategy
    distances: list[float]  # from the taught sources; none if the model cannot tell


def split(run: Prepared, rows: list[Example]) -> list[Fold]:
    """Returns the run's folds, if it has any."""
    count = run.config.train.folds or 0
    numbers = np.array(fold_numbers(rows, count)) if count else np.array([])
    group = run.model.codec.task.group
    folds = []
    for number in range(count):
        is_taught = numbers != number
        held_out = group([rows[index] for index in np.flatnonzero(~is_taught)])
        taught = [rows[index] for index in np.flatnonzero(is_taught)]
        folds.append(Fold(HeldOut(held_out, [False] * len(held_out)), taught, is_taught))
    return folds


def results_of(folds: list[Fold], run: Prepared, trainer: Trainer, store: Store) -> FoldResults:
    """Runs the folds that the workdir has no record of. One that was stopped begins again."""
    groups = [group for fold in folds for group in fold.held_out.groups]
    needs_distances = calibrating.can_tell_unfamiliar(run.model, len(groups))
    records = store.fold_records()
    for fold in folds[len(records) :]:
        title = f"fold {len(records) + 1} of {len(folds)}"
        records = [*records, _run_fold(fold, title, run, trainer, needs_distances)]
        store.save_fold_records(records)

    generations: dict[str, list[Generation]] = {}
    for record in records:
        for strategy, of_fold in record["generations"].items():
            generations.setdefault(strategy, []).extend(Generation(**fields) for fields in of_fold)
    distances = [distance for record in records for distance in record["distances"]]
    return FoldResults(HeldOut(groups, [False] * len(groups)), generations, distances)


def _run_fold(
    fold: Fold, title: str, run: Prepared, trainer: Trainer, needs_distances: bool
) -> dict[str, Any]:
    """Trains the fold's model, and returns the record of what it writes."""
    trainer = trainer.anew_on(np.flatnonzero(fold.is_taught[run.rows_of_batches]))
    with memory.advice_if_exhausted(trainer.memory_advice):
        _train(trainer, title)
    model = run.model.with_params(trainer.whole_params())
    trainer.compiler.wait()
    del trainer

    with memory.advice_if_exhausted(memory.DECODING_ADVICE):
        generations = scorer.generate(model, run.config, fold.held_out)
        distances = []
        if needs_distances:
            decoder = scorer.decoder_for(model, run.config)
            groups = fold.held_out.groups
            familiarity = calibrating.familiarity_of(
                model, decoder, group_by_source(fold.taught), len(groups)
            )
            distances = calibrating.distances_of(model, decoder, familiarity, groups)
    fields = {name: list(map(dataclasses.asdict, each)) for name, each in generations.items()}
    return {"generations": fields, "distances": distances}


def _train(trainer: Trainer, title: str) -> None:
    with log.progress(desc=title, total=trainer.total_steps, unit=" steps", leave=False) as bar:
        while trainer.step < trainer.total_steps:
            metrics = trainer.advance()
            if trainer.step % _STEPS_BETWEEN_CHECKS == 0 or trainer.step == trainer.total_steps:
                require_finite(devices.first_copy(metrics), f"loss of {title}", trainer.step)
            bar.update()
