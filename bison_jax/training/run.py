"""A whole run: read the data, train or resume, keep the best model, and score it.

A step is logged, then saved, then scored. A resumed run scores its checkpoint's step again if that
was due, so it logs exactly what an unbroken run does.
"""

import contextlib
import dataclasses
import json
import logging
import os
import time
from collections.abc import Iterator

import jax
import numpy as np

from bison_jax.config import Config
from bison_jax.data.examples import Example, Group, references
from bison_jax.method.heads.pointer import leaning_to_the_source
from bison_jax.runtime import allocator, devices, hosts, log, storage
from bison_jax.scoring import accepting
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import splits
from bison_jax.tasks.context import context
from bison_jax.text import records
from bison_jax.training import budget, configs, memory, model_card, selection, unused, updating
from bison_jax.training.preparing import Prepared, prepare
from bison_jax.training.profiling import Profiler
from bison_jax.training.progress import Progress, require_finite
from bison_jax.training.scorer import HeldOut, held_out_of, score
from bison_jax.training.signals import SaveRequests, StopSignals
from bison_jax.training.trainer import Trainer
from bison_jax.training.workdir import place_of, spreadsheet
from bison_jax.training.workdir.history import as_record, scores_of
from bison_jax.training.workdir.identity import Identity, begun_in, weights_fingerprint
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)
_LEANING = 1.0  # in log-odds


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

        kept_step, results = _settle_kept_model(run, trainer, store, dev)
        if dev and config.train.minutes:
            results["dev"] = _try_copying_more(run, trainer, store, dev, kept_step, results["dev"])
        del trainer  # The devices need their memory for the kept model.
        results |= _final_scores(run, store, held_out, kept_step, last_step=step)
        _add_context(results, run, store, held_out, data["train"])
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
    devices.with_cpu()
    hosts.start()  # before our handlers, since JAX installs one for SIGTERM
    place, signals = place_of(workdir), StopSignals()
    with log.to_standard_error(), signals.installed(), log.silenced(hosts.index() > 0):
        data = updating.splits_of(config, hosts.on_first(begun_in)(place.path).version)
        devices.enable_compilation_cache()
        allocator.keep_freed_memory()
        with Store(place, Identity(config, splits.fingerprint(data))) as store:
            try:
                try:
                    yield data, store, signals
                finally:
                    signals.ignore()  # The run is ending anyway, and a save may be under way.
                    store.wait()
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
    speed, sizes = budget.pace(trainer), {x: len(held.groups) for x, held in held_out.items()}
    spent, epoch = time.monotonic() - started, run.batches.steps_per_epoch
    config = hosts.on_first(budget.within)(run.config, speed, spent, epoch, sizes)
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


def _settle_kept_model(
    run: Prepared, trainer: Trainer, store: Store, dev: HeldOut | None
) -> tuple[int, dict[str, Scores]]:
    """Sees to it that `model/` has the best step, or without dev the last. Gives its results."""
    best = selection.best(run.config, store.history)
    step, results = best["step"] if best else trainer.step, {}
    if best and store.has_model_of(step):
        results["dev"] = scores_of(best)
    else:  # Where there is a best, its model was moved, replaced or damaged.
        if step == trainer.step:
            params = trainer.whole_params()
        elif trained := store.trained_params(step):
            params = trainer.whole_params(trained)
        elif (saved := store.model_step()) is not None:  # A mirror has it only as its model.
            step, params = saved, store.saved_params(run.model.network)
        else:
            step, params = trainer.step, trainer.whole_params()
        model, predictions = run.model.with_params(params), None
        if dev:
            results["dev"], predictions, model = score(model, run.config, "dev", dev, step)
        store.keep_model(model, step, model_card.text(run, step, {}), predictions)
    for parent in store.history.of("parent"):
        results["parent_dev"] = scores_of(parent)
    _log.info("The model kept is that of step %d.", step)
    return step, results


def _try_copying_more(
    run: Prepared, trainer: Trainer, store: Store, dev: HeldOut, step: int, scores: Scores
) -> Scores:
    """Where the bare source has more of what is wanted than the outputs do. Dev decides."""
    config, groups = run.config, dev.scored(dev.groups)
    if not (
        config.model.pointer
        and run.model.codec.task.is_of_pairs
        and run.model.network.has_placeholders
    ):
        return scores
    copied = run.model.codec.task.score([group[0].source for group in groups], groups)
    if scores["chrf"] >= copied["chrf"] or not (trained := store.trained_params(step)):
        return scores
    _log.info("The sources themselves score a higher chrF, so it tries to copy more.")
    model = run.model.with_params(leaning_to_the_source(trainer.whole_params(trained), _LEANING))
    found, predictions, model = score(model, config, "dev", dev, step)
    if not selection.is_better(config, found, scores):
        return scores
    _log.info("That does better, and is kept.")
    store.keep_model(model, step, model_card.text(run, step, {}), predictions)
    return found


def _final_scores(
    run: Prepared, store: Store, held_out: dict[str, HeldOut], kept_step: int, last_step: int
) -> dict[str, Scores]:
    """Of the saved model: on test, and on its parent's own dev examples."""
    config, parent, results = run.config, run.start.parent, dict[str, Scores]()
    groups, before = list[Group](), list[str]()
    if parent and parent.settings.task == config.data.task and held_out and not config.train.update:
        groups, before = hosts.on_first(parent.dev_examples)()
    if not (groups or "test" in held_out):
        return results
    model = run.model.with_params(store.saved_params(run.model.network))
    model = dataclasses.replace(model, calibration=store.calibration())
    if "test" in held_out:
        results["test"], predictions, _ = score(model, config, "test", held_out["test"], kept_step)
        store.write_predictions("test", predictions)
        store.log(as_record(last_step, "test", results["test"]))
    if groups:
        old = HeldOut(groups, [False] * len(groups))
        scores = score(model, config, "old dev", old, kept_step)[0]
        results["old_dev"] = scores | {"parent": model.codec.task.score(before, groups)}
    return results


def _add_context(
    results: dict[str, Scores],
    run: Prepared,
    store: Store,
    held_out: dict[str, HeldOut],
    train: list[Example],
) -> None:
    codec, threshold = run.model.codec, None
    for split, held in sorted(held_out.items()):  # Dev comes first, and sets the threshold.
        rows, groups = held.scored(store.predictions(split)), held.scored(held.groups)
        outputs, golds = [row["output"] or "" for row in rows], list(map(references, groups))
        # By name, as a checkpoint keeps them, so that a resumed run writes the same file.
        results[split] = json.loads(json.dumps(results[split], sort_keys=True))
        results[split] |= context(codec.task, outputs, groups, lambda: train)
        if codec.habits.json_keys is not None:
            results[split] |= records.scores(outputs, golds)
        judged = accepting.judged([row.get("p_correct") for row in rows], outputs, golds)
        threshold = accepting.threshold(judged) if split == "dev" else threshold
        if threshold is not None:
            results[split]["accepted"] = accepting.scores(judged, threshold)
