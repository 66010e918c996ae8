"""`train` is a whole run: it reads the data, trains or resumes, and judges the best model."""

import contextlib
import logging
import os
import time
from collections.abc import Iterable, Iterator

import jax
import numpy as np

from bison_jax.config import Config
from bison_jax.runtime import allocator, devices, hosts, log, storage
from bison_jax.scoring.tally import Scores
from bison_jax.tasks.folds import pooled
from bison_jax.tasks.splits import Splits, fingerprint
from bison_jax.training import updating
from bison_jax.training.choosing import checks
from bison_jax.training.choosing.choose import choose
from bison_jax.training.choosing.facts import gather_facts
from bison_jax.training.choosing.recipe import Choice, Recipe
from bison_jax.training.judging import closing, folds, model_card, scorer, selection
from bison_jax.training.judging.scorer import HeldOut, held_out_of, score
from bison_jax.training.loop import Loop
from bison_jax.training.running import memory, pace
from bison_jax.training.running.history import as_record
from bison_jax.training.running.preparing import Prepared, prepare
from bison_jax.training.running.signals import StopSignals
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.start import find_parent
from bison_jax.training.workdir import place_of, spreadsheet
from bison_jax.training.workdir.identity import Identity, row_rules_of, weights_fingerprint
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    started: float | None = None,  # the monotonic time from which train.minutes count
    is_one_of_many: bool = False,  # It may then be given a key that is meant for the others.
    may_use_kept_rows: bool = False,  # A resumed run then needs none of the files that it named.
) -> dict[str, Scores]:
    """Trains into a workdir, or resumes the run there, and returns the scores by split."""
    started = started or time.monotonic()
    checks.validate(config)
    with _opened(config, workdir, may_use_kept_rows) as (data, store, signals):
        results = store.claim()
        if results is not None:
            _log.info("The run in %s is finished.", store.path)
            return results

        # 1. A new run chooses its recipe, and a resumed one loads it.
        recipe = store.saved_recipe()
        if recipe is None:
            held_out = held_out_of(config, data)
            if not is_one_of_many:
                checks.refuse_unused_keys(config, has_dev="dev" in held_out)
            _check_selection(config, held_out)
            run, trainer, weights = _begin(config, data, held_out, store, started)
            limit = run.config.data.eval_limit  # The minutes may have set one.
            held_out = {split: examples.first(limit) for split, examples in held_out.items()}
        else:
            held_out = held_out_of(recipe.config, data, row_rules_of(store.folder))
            _check_selection(config, held_out)
            run, trainer, weights = _resume(recipe, data, store)
        config = run.config
        dtype = config.train.dtype or trainer.network.config.dtype
        _log.info(
            f"Training {trainer.total_steps} steps in {dtype}, at a rate of "
            f"{config.train.learning_rate:g}, on {devices.all_device_count()} {devices.platform()} "
            f"device(s), into {store.path}."
        )
        store.begin(run, data, weights, selection.best_steps(config, store.history))

        # 2. It trains. Either the folds judge the model, or dev picks the one to keep.
        rows = pooled(data)["train"] if config.train.folds else data["train"]
        run_folds = folds.split(run, rows)
        if run_folds:
            with _compiling_meanwhile(run, trainer, {"fold": run_folds[0].held_out}):
                fold_results = folds.results_of(run_folds, run, trainer, store)
                Loop(run, trainer, store, signals, dev=None).train()
            held_out = {"dev": fold_results.held_out}
            model, results = closing.judge_by_folds(run, trainer, store, fold_results, rows)
            kept_step = trainer.step
        else:
            with _compiling_meanwhile(run, trainer, held_out):
                _train_beside_dev(run, trainer, store, signals, held_out.get("dev"))
            kept_step, results = closing.settle_kept_model(run, trainer, store, held_out.get("dev"))
        if "strategy" in results.get("dev", {}):
            run = run.with_strategy(results["dev"]["strategy"])
            _log.info("Dev picks the strategy %s.", results["dev"]["strategy"])
        last_step = trainer.step
        del trainer  # The devices need their memory for the kept model.

        # 3. That model is judged on test, and beside the baselines.
        if not run_folds:
            model = closing.with_familiarity(run, store, held_out.get("dev"), rows)
        test = held_out.get("test")
        results |= closing.final_scores(run, model, store, test, kept_step, last_step)
        if config.train.update and not run.start.parent and "dev" in held_out:
            results |= closing.beside_the_updated_run(config, store, held_out["dev"])
        results = closing.with_context(results, run, store, held_out, rows, run_folds)
        card = model_card.text(run, kept_step, results)
        store.finish(model, results, card, selection.best_steps(config, store.history))
        if held_out and spreadsheet.is_possible():
            _log.info("To judge the outputs yourself, open %s.", store.path / spreadsheet.FILE)
        selection.log_verdict(config, results)
        return results


def _train_beside_dev(
    run: Prepared, trainer: Trainer, store: Store, signals: StopSignals, dev: HeldOut | None
) -> None:
    if dev is None:
        _log.info("No dev set is scored, so the last model is the one kept.")
    elif run.start.parent and trainer.step == 0:
        # The parent generates as it would by itself: with its own lengths, layout and head.
        scores, _, _ = score(run.start.parent.load(), run.config, "dev", dev, step=0)
        store.log(as_record(0, "parent", scores))
    Loop(run, trainer, store, signals, dev).train()


@contextlib.contextmanager
def _opened(
    config: Config, workdir: str | os.PathLike[str], may_use_kept_rows: bool
) -> Iterator[tuple[Splits, Store, StopSignals]]:
    """Reads the data and opens the workdir. At the end it waits until all writes are whole."""
    devices.start()  # This comes before our handlers, since JAX installs one for SIGTERM.
    place = place_of(workdir)
    signals = StopSignals()
    with log.to_standard_error(), signals.installed(), log.silenced(hosts.index() > 0):
        data = updating.splits_for(place.path, config, may_use_kept_rows)
        devices.enable_compilation_cache()
        with Store(place, Identity(config, fingerprint(data))) as store:
            try:
                try:
                    yield data, store, signals
                finally:
                    signals.ignore()  # The run is ending anyway, and a save may be under way.
                    store.wait()
                    allocator.give_back_free_memory()
            except OSError as error:
                raise storage.write_failure(f"Cannot go on in {store.folder}", error) from error


def _check_selection(config: Config, held_out: dict[str, HeldOut]) -> None:
    dev = held_out.get("dev")
    selection.check(config, dev.groups if dev else None)


def _begin(
    config: Config, data: Splits, held_out: dict[str, HeldOut], store: Store, started: float
) -> tuple[Prepared, Trainer, str | None]:
    """Measures, chooses and prepares a new run."""
    parent = find_parent(config)
    sizes = {split: len(examples.groups) for split, examples in held_out.items()}
    facts = gather_facts(config, data["train"], sizes, parent)
    recipe = choose(config, *facts)
    _log_reasons(recipe.choices)
    if held_out and not (config.data.dev or config.data.test or recipe.config.train.folds):
        _log.info("No dev or test file is given, so a hash of the source holds some rows out.")
    run = prepare(recipe, data, parent)
    trainer, weights = _make_trainer(run, store)
    if recipe.needs_timing:
        timing = pace.time_steps(trainer, config.train.minutes, started)
        timed = choose(config, *facts.with_timing(timing))
        _log_reasons(choice for choice in timed.choices if choice not in recipe.choices)
        assert timed.config.train.steps
        trainer.total_steps = timed.config.train.steps
        run = run._replace(recipe=timed)
    return run, trainer, weights


def _resume(recipe: Recipe, data: Splits, store: Store) -> tuple[Prepared, Trainer, str | None]:
    run = prepare(recipe, data)
    trainer, weights = _make_trainer(run, store)
    return run, trainer, weights


@contextlib.contextmanager
def _compiling_meanwhile(
    run: Prepared, trainer: Trainer, held_out: dict[str, HeldOut]
) -> Iterator[None]:
    """Compiles the programs of the steps and of the scoring, in the order of their use."""
    with contextlib.closing(trainer.compiler):
        if run.config.train.minutes or devices.compiles_ahead():
            for step in trainer.coming_shapes():
                trainer.compile_ahead(step)
            for split, examples in sorted(held_out.items()):
                calls = scorer.programs(run.model, run.config, split, examples)
                for number, call in enumerate(calls):
                    trainer.compiler.request((split, number), call.lower)
        yield


def _log_reasons(choices: Iterable[Choice]) -> None:
    for choice in choices:
        if choice.is_logged:
            _log.info("%s", choice.reason)


def _make_trainer(run: Prepared, store: Store) -> tuple[Trainer, str | None]:
    """Returns a trainer at the latest checkpoint, or else at the start.

    Beside it comes a fingerprint of the backbone's weights, if it had to read them.
    """
    network = run.model.network
    latest = store.latest_step()
    with memory.advice_if_exhausted(memory.STATE_ADVICE):
        if latest is not None and run.trainable.is_everything and not run.config.train.folds:
            # The checkpoint has every weight, so the backbone's need not be fetched again.
            params = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), network.shapes)
            weights = None
        else:
            params = run.start.given_params()
            weights = weights_fingerprint(params)
            params = network.complete_params(params, run.config.train.seed)
        trainer = Trainer(run.config, network, run.batches, params, run.trainable)
        if latest is not None:
            state, store.history = store.checkpoint(latest, trainer.optimizer)
            trainer.resume(state, latest)
            _log.info("Resuming at step %d of %d.", latest, trainer.total_steps)
    return trainer, weights
