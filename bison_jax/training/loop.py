"""The training loop takes steps, and now and then saves a checkpoint and scores dev.

A step is logged, then saved, then scored. A resumed run scores its checkpoint's step again if that
was due, so it logs exactly what an unbroken run does.
"""

import logging

import jax

from bison_jax.runtime import devices, hosts
from bison_jax.training.judging import model_card, selection
from bison_jax.training.judging.scorer import HeldOut, score
from bison_jax.training.running import memory
from bison_jax.training.running.history import as_record
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.running.profiling import Profiler
from bison_jax.training.running.progress import Progress, require_finite
from bison_jax.training.running.signals import SaveRequests, StopSignals
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        run: Prepared,
        trainer: Trainer,
        store: Store,
        signals: StopSignals,
        dev: HeldOut | None,
    ) -> None:
        self._run = run
        self._config = run.config
        self._trainer = trainer
        self._store = store
        self._signals = signals
        self._dev = dev
        self._progress = Progress(trainer, store.history, run.config.train.log_every)
        self._profiler = Profiler(store.folder, trainer.step, run.config.train.profile_steps)

    def train(self) -> None:
        """Trains to the last step, or until patience ends. A signal raises `Stopped`."""
        trainer = self._trainer
        with self._progress.bar, self._profiler:
            while True:
                if self._dev and self._is_scoring_due():
                    self._score_dev(self._dev)
                    if selection.is_out_of_patience(self._config, self._store.history):
                        return
                if trainer.step == trainer.total_steps:
                    return
                with self._signals.held():  # A signal waits until these steps are saved.
                    with memory.advice_if_exhausted(trainer.memory_advice):
                        self._train_until_a_save()
                    self._save()

    def _train_until_a_save(self) -> None:
        trainer = self._trainer
        requests = SaveRequests(self._signals, self._config.train.checkpoint_minutes)
        self._progress.restart_clock()
        while True:
            self._profiler.before(trainer.step, lambda: jax.block_until_ready(trainer.state))
            metrics = trainer.advance()
            self._progress.add(trainer.step, metrics)
            self._store.log(*self._progress.records(leave=devices.steps_ahead()))
            is_due = self._is_save_due()
            is_requested = requests.poll(is_last=is_due)  # Every host must ask, at every step.
            if is_due or is_requested:
                break
        self._store.log(*self._progress.records(leave=0))

    def _is_save_due(self) -> bool:
        step = self._trainer.step
        interval = self._config.train.checkpoint_every
        if interval and step % interval == 0:
            return True
        return step == self._trainer.total_steps or self._is_scoring_due()

    def _is_scoring_due(self) -> bool:
        step = self._trainer.step
        if self._dev is None or step == 0:
            return False
        interval = self._config.train.eval_every or self._trainer.batches.steps_per_epoch
        return step % interval == 0 or step == self._trainer.total_steps

    def _save(self) -> None:
        store = self._store
        step = self._trainer.step
        state = devices.first_copy(self._trainer.state)
        require_finite(state, "model", step)
        is_stopping = self._signals.agreed is not None
        keep = selection.best_steps(self._config, store.history)
        store.save(step, state, keep, total_steps=self._trainer.total_steps, is_urgent=is_stopping)
        if is_stopping:
            hosts.on_first(store.wait)()
            _log.info("Saved step %d.", step)

    def _score_dev(self, dev: HeldOut) -> None:
        """Scores the model of this step, and keeps it if it is the best so far."""
        step = self._trainer.step
        self._trainer.compiler.wait()
        with memory.advice_if_exhausted(memory.STATE_ADVICE):
            model = self._run.model.with_params(self._trainer.whole_params())
        scores, predictions, calibrated = score(model, self._config, "dev", dev, step)
        self._store.log(as_record(step, "dev", scores))
        if step in selection.best_steps(self._config, self._store.history):
            card = model_card.text(self._run, step, {})
            self._store.keep_model(calibrated, step, card, predictions)
