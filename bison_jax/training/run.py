"""A whole run: read the data, train or resume, keep the best model, and score it.

A step is logged, then saved, then scored. A resumed run scores its checkpoint's step again if that
was due, so it logs exactly what an unbroken run does.
"""

import contextlib
import logging
import os
import time
from collections.abc import Iterator

import jax
import numpy as np

from bison_jax.config import Config
from bison_jax.runtime import allocator, devices, hosts, log, storage
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import splits
from bison_jax.training import configs, updating
from bison_jax.training.choosing import budget, unused
from bison_jax.training.judging import closing, model_card, selection
from bison_jax.training.judging.scorer import HeldOut, held_out_of, score
from bison_jax.training.running import memory
from bison_jax.training.running.preparing import Prepared, prepare
from bison_jax.training.running.profiling import Profiler
from bison_jax.training.running.progress import Progress, require_finite
from bison_jax.training.running.signals import SaveRequests, StopSignals
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir import place_of, spreadsheet
from bison_jax.training.workdir.history import as_record
from bison_jax.training.workdir.identity import Identity, begun_in, weights_fingerprint
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    started: float | None = None,  # the monotonic time from which train.minutes count
    is_one_of_many: bool = False,  # It may then be given a key that is meant for the others.
) -> dict[str, Scores]:
    started = started or time.monotonic()
    configs.validate(config)
    with _opened(config, workdir) as (data, store, signals):
        if (results := store.claim()) is not None:
            _log.info("The run in %s is finished.", store.path)
            return results

        begun = store.begun()
        held_out = held_out_of(begun.applied_to(config), data, begun.version)
        dev = held_out.get("dev")
        if begun.bucket_count is None and not is_one_of_many:
            unused.refuse(config, has_dev=dev is not None)
        selection.check(begun.applied_to(config), dev.groups if dev else None)
        run = prepare(config, data, begun)
        trainer, weights = _trainer(run, store)
        if run.config.train.minutes and not run.config.train.steps:
            run = _within_its_minutes(run, trainer, held_out, started)
            held_out = {x: held.first(run.config.data.eval_limit) for x, held in held_out.items()}
        config, dev = run.config, held_out.get("dev")
        _log.info(
            f"Training {trainer.total_steps} steps in {trainer.network.config.dtype}, at a rate of "
            f"{config.train.learning_rate:g}, on {devices.all_device_count()} {devices.platform()} "
            f"device(s), into {store.path}."
        )
        store.begin(run, weights, selection.best_steps(config, store.history))
        if dev is None:
            _log.info("No dev set is scored, so the last model is the one kept.")
        elif run.start.parent and trainer.step == 0:
            # As it generates by itself: with its own lengths, layout, head and spelling.
            scores, _, _ = score(run.start.parent.load(), config, "dev", dev, step=0)
            store.log(as_record(0, "parent", scores))

        progress = Progress(trainer, store.history, config.train.log_every)
        profiler = Profiler(store.folder, trainer.step, config.train.profile_steps)
        with progress.bar, profiler:
            while True:
                step = trainer.step
                if dev and _is_scored(run, trainer):
                    _score_dev(run, trainer, store, dev)
                    if selection.is_out_of_patience(config, store.history):
                        break
                if step == trainer.total_steps:
                    break
                with signals.held():
                    with memory.explained(trainer.memory_advice):
                        _train_until_a_save(run, trainer, store, signals, progress, profiler)
                    _save(config, trainer, store, is_stopping=signals.agreed is not None)

        kept_step, results = closing.settle_kept_model(run, trainer, store, dev)
        del trainer  # The devices need their memory for the kept model.
        results |= closing.final_scores(run, store, held_out, kept_step, last_step=step)
        closing.add_context(results, run, store, held_out, data["train"])
        card = model_card.text(run, kept_step, results)
        store.finish(run.model, results, card, selection.best_steps(config, store.history))
        if held_out and spreadsheet.is_possible():
            _log.info("To judge the outputs yourself, open %s.", store.path / spreadsheet.FILE)
        selection.log_verdict(config, results)
        return results


@contextlib.contextmanager
def _opened(
    config: Config, workdir: str | os.PathLike[str]
) -> Iterator[tuple[splits.Splits, Store, StopSignals]]:
    devices.start()  # before our handlers, since JAX installs one for SIGTERM
    place, signals = place_of(workdir), StopSignals()
    with log.to_standard_error(), signals.installed(), log.silenced(hosts.index() > 0):
        data = updating.splits_of(config, hosts.on_first(begun_in)(place.path).version)
        devices.enable_compilation_cache()
        with Store(place, Identity(config, splits.fingerprint(data))) as store:
            try:
                try:
                    yield data, store, signals
                finally:
                    signals.ignore()  # The run is ending anyway, and a save may be under way.
                    store.wait()
                    allocator.give_back_free_memory()
            except OSError as error:
                raise storage.write_failure(f"Cannot go on in {store.folder}", error) from error


def _trainer(run: Prepared, store: Store) -> tuple[Trainer, str | None]:
    """At the start or at the latest checkpoint. And a fingerprint of the weights that it read."""
    config, network = run.config, run.model.network
    latest = store.latest_step()
    with memory.explained(memory.STATE_ADVICE):
        if latest is not None and run.trainable.is_everything:
            # The checkpoint has every weight, so the backbone's need not be fetched again.
            params = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), network.shapes)
            weights = None
        else:
            weights = weights_fingerprint(params := run.start.given_params(config))
            params = network.completed(params, config.train.seed)
        trainer = Trainer(config, network, run.batches, params, run.trainable)
        if latest is not None:
            state, store.history = store.checkpoint(latest, trainer.optimizer)
            trainer.resume(state, latest)
            _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)
    if devices.compiles_ahead():
        with memory.explained(trainer.memory_advice):
            trainer.compile_shapes()
    return trainer, weights


def _within_its_minutes(
    run: Prepared, trainer: Trainer, held_out: dict[str, HeldOut], started: float
) -> Prepared:
    speed = budget.pace(trainer, run.config.train.minutes)
    config = hosts.on_first(budget.of_run)(run, speed, held_out, started)
    trainer.total_steps = config.train.steps or trainer.total_steps
    return run._replace(config=config)


def _is_scored(run: Prepared, trainer: Trainer) -> bool:
    """Whether dev is, at this step."""
    config = run.config
    interval = config.train.eval_every or trainer.batches.steps_per_epoch
    is_due = trainer.step % interval == 0 or trainer.step == trainer.total_steps
    return "dev" in run.splits and config.data.eval_limit != 0 and trainer.step > 0 and is_due


def _train_until_a_save(
    run: Prepared,
    trainer: Trainer,
    store: Store,
    signals: StopSignals,
    progress: Progress,
    profiler: Profiler,
) -> None:
    config, every = run.config, run.config.train.checkpoint_every
    requests, is_due = SaveRequests(signals, config.train.checkpoint_minutes), False
    progress.restart_clock()
    while not is_due:
        profiler.before(trainer.step, lambda: jax.block_until_ready(trainer.state))
        metrics = trainer.advance()
        progress.add(trainer.step, metrics)
        store.log(*progress.records(leave=devices.steps_ahead()))
        is_due = bool(every and trainer.step % every == 0) or _is_scored(run, trainer)
        is_due = is_due or trainer.step == trainer.total_steps
        is_due = requests.poll(is_last=is_due) or is_due
    store.log(*progress.records(leave=0))


def _save(config: Config, trainer: Trainer, store: Store, is_stopping: bool) -> None:
    step, state = trainer.step, devices.first_copy(trainer.state)
    require_finite(state, "model", step)
    keep = selection.best_steps(config, store.history)
    store.save(step, state, keep, total_steps=trainer.total_steps, is_urgent=is_stopping)
    if is_stopping:
        hosts.on_first(store.wait)()
        _log.info("Saved step %d.", step)


def _score_dev(run: Prepared, trainer: Trainer, store: Store, dev: HeldOut) -> None:
    """And keeps the model, if it is the best so far."""
    with memory.explained(memory.STATE_ADVICE):
        step, model = trainer.step, run.model.with_params(trainer.whole_params())
    scores, predictions, model = score(model, run.config, "dev", dev, step)
    store.log(as_record(step, "dev", scores))
    if step in selection.best_steps(run.config, store.history):
        store.keep_model(model, step, model_card.text(run, step, {}), predictions)
