"""The training loop: steps, logs, saves and dev scoring, in an order that survives a kill.

A step is logged, then saved, then scored. A resumed run scores its checkpoint's step again if that
was due, so it logs exactly what an unbroken run does.
"""

import logging
import time
from collections.abc import Callable

import jax
import numpy as np
from tqdm.auto import tqdm

from bison_jax import parallel
from bison_jax.config import TrainConfig
from bison_jax.errors import RunError
from bison_jax.training.history import History, Logs
from bison_jax.training.signals import StopSignals
from bison_jax.training.step import State, StepMetrics
from bison_jax.training.trainer import Trainer

_log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        config: TrainConfig,
        history: History,
        logs: Logs,
        signals: StopSignals,
        save: Callable[[State], None],
        score: Callable[[], bool] | None,  # says whether to go on; None without a dev set
    ) -> None:
        self._trainer, self._config, self._history, self._logs = trainer, config, history, logs
        self._signals, self._save, self._score = signals, save, score
        self._unread: list[tuple[int, StepMetrics]] = []  # steps whose loss is not fetched yet
        self._examples, self._seconds = 0, 0.0  # of training since the last logged step
        self._clock = time.monotonic()

    def run(self) -> None:
        trainer = self._trainer
        layout = "{desc} {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc="train",
            initial=trainer.step,
            total=trainer.total_steps,
            bar_format=layout,
            smoothing=0,  # Buckets differ in speed, so only the overall mean predicts well.
            mininterval=1,
        ) as bar:
            while True:
                if self._score and self._scoring_is_due() and not self._score():
                    return
                if trainer.step == trainer.total_steps:
                    return
                with self._signals.held():
                    self._train_until_a_save_is_due(bar)
                    self._checkpoint()

    def _scoring_is_due(self) -> bool:
        step = self._trainer.step
        interval = self._config.eval_every or self._trainer.batches.steps_per_epoch
        is_due = (step > 0 and step % interval == 0) or step == self._trainer.total_steps
        return self._score is not None and is_due

    def _train_until_a_save_is_due(self, bar: tqdm) -> None:
        trainer, config = self._trainer, self._config
        self._clock = time.monotonic()
        deadline = self._clock + 60 * config.checkpoint_minutes
        while True:
            metrics = trainer.advance()
            # The step before is read only now, so that the devices always have work queued.
            self._read_metrics(bar)
            self._unread.append((trainer.step, metrics))
            is_last = trainer.step == trainer.total_steps
            if is_last or trainer.step % config.log_every == 0:
                self._read_metrics(bar)
                self._log_step()
            if (
                is_last
                or trainer.step % config.checkpoint_every == 0
                or self._scoring_is_due()
                or time.monotonic() > deadline
                or self._signals.received
            ):
                self._read_metrics(bar)
                return

    def _read_metrics(self, bar: tqdm) -> None:
        while self._unread:
            step, replicated = self._unread.pop()
            metrics = parallel.first_copy(replicated)
            _require_finite(metrics, "loss or its gradient", step)
            self._history.losses.append(float(metrics.loss))
            now = time.monotonic()
            self._seconds, self._clock = self._seconds + now - self._clock, now
            self._examples += len(self._trainer.batches.examples_at(step - 1))
            speed = self._examples / self._seconds
            bar.set_postfix_str(f"loss {metrics.loss:.3f}, {speed:.1f} examples/s", refresh=False)
            bar.update()

    def _log_step(self) -> None:
        step = self._trainer.step
        self._logs.add(
            {
                "step": step,
                "loss": self._history.take_mean_loss(),
                "learning_rate": float(np.asarray(self._trainer.schedule(step - 1))),
                "examples_per_second": round(self._examples / self._seconds, 2),
            }
        )
        self._examples, self._seconds = 0, 0.0

    def _checkpoint(self) -> None:
        state = parallel.first_copy(self._trainer.state)
        _require_finite(state, "model", self._trainer.step)
        self._save(state)
        if self._signals.received:
            _log.info("Saved step %d.", self._trainer.step)


def _require_finite(tree: State | StepMetrics, what: str, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise RunError(
            f"The {what} is not finite at step {step}. Nothing of that step was saved, and earlier "
            "checkpoints are whole. Try a lower train.learning_rate in a new workdir."
        )
