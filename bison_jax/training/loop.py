"""The training loop: steps, logs, saves and dev scoring, in an order that survives a kill.

A step is logged, then saved, then scored. A resumed run scores its checkpoint's step again if that
was due, so it logs exactly what an unbroken run does.
"""

import collections
import logging
import operator
import time
from collections.abc import Callable

import jax
import numpy as np

from bison_jax.config import TrainConfig
from bison_jax.errors import RunError
from bison_jax.runtime import devices, log
from bison_jax.training import memory
from bison_jax.training.arithmetic import Work
from bison_jax.training.profiling import Profiler
from bison_jax.training.signals import SaveRequests, StopSignals
from bison_jax.training.step import State, StepMetrics
from bison_jax.training.trainer import Trainer
from bison_jax.training.workdir.store import Store

_log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        *,
        config: TrainConfig,
        store: Store,
        signals: StopSignals,
        score: Callable[[], bool] | None,  # says whether to go on; None without a dev set
    ) -> None:
        self._trainer, self._config, self._store = trainer, config, store
        self._signals, self._score = signals, score
        self._peak = devices.peak_operations(trainer.network.config.dtype)
        self._profiler = Profiler(store.folder, trainer.step, config.profile_steps)
        self._unread = collections.deque[tuple[int, StepMetrics]]()  # steps under way
        self._work, self._seconds = Work(), 0.0  # of training since the last logged step
        self._clock = time.monotonic()
        self._bar = log.progress(
            desc="train",
            initial=trainer.step,
            total=trainer.total_steps,
            bar_format="{desc} {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}",
            smoothing=0,  # Buckets differ in speed, so only the overall mean predicts well.
            mininterval=1,
        )

    def run(self) -> None:
        with self._bar, self._profiler:
            if devices.compiles_ahead():
                with memory.explained(self._trainer.memory_advice):
                    self._trainer.compile_shapes()
            while True:
                if self._score and self._scoring_is_due() and not self._score():
                    return
                if self._trainer.step == self._trainer.total_steps:
                    return
                with self._signals.held():
                    with memory.explained(self._trainer.memory_advice):
                        self._train_until_a_save_is_due()
                    self._checkpoint()

    def _scoring_is_due(self) -> bool:
        step = self._trainer.step
        interval = self._config.eval_every or self._trainer.batches.steps_per_epoch
        is_due = (step > 0 and step % interval == 0) or step == self._trainer.total_steps
        return self._score is not None and is_due

    def _train_until_a_save_is_due(self) -> None:
        trainer = self._trainer
        requests = SaveRequests(self._signals, self._config.checkpoint_minutes)
        self._clock, is_due = time.monotonic(), False
        while not is_due:
            self._profiler.before(trainer.step, lambda: jax.block_until_ready(trainer.state))
            metrics = trainer.advance()
            self._unread.append((trainer.step, metrics))
            # Earlier steps are read only now, so that the devices always have work queued.
            self._read(leave=devices.steps_ahead())
            is_due = trainer.step % self._config.checkpoint_every == 0 or self._scoring_is_due()
            is_due |= trainer.step == trainer.total_steps
            is_due |= requests.poll(is_last=is_due)
        self._read(leave=0)

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            step, replicated = self._unread.popleft()
            metrics = devices.first_copy(replicated)
            _require_finite(metrics, "loss or its gradient", step)
            self._store.history.losses.append(float(metrics.loss))
            now = time.monotonic()
            self._seconds, self._clock = self._seconds + now - self._clock, now
            self._work = Work(*map(operator.add, self._work, self._trainer.work_at(step - 1)))
            examples, tokens, operations = (x / max(self._seconds, 1e-9) for x in self._work)
            used = operations / self._peak
            speed = f"{examples:.1f} examples/s, {tokens:,.0f} tokens/s, {used:.0%} of peak"
            self._bar.set_postfix_str(f"loss {metrics.loss:.3f}, {speed}", refresh=False)
            self._bar.update()
            if step == self._trainer.total_steps or step % self._config.log_every == 0:
                record = {
                    "step": step,
                    "loss": self._store.history.take_mean_loss(),
                    "learning_rate": float(metrics.learning_rate),
                    "examples_per_second": round(examples, 2),
                    "tokens_per_second": round(tokens),
                    "utilisation": round(used, 3),
                }
                self._store.log(record)
                self._work, self._seconds = Work(), 0.0

    def _checkpoint(self) -> None:
        step, state = self._trainer.step, devices.first_copy(self._trainer.state)
        _require_finite(state, "model", step)
        is_stopping = self._signals.agreed is not None
        self._store.save(step, state, total_steps=self._trainer.total_steps, is_urgent=is_stopping)
        if is_stopping:
            _log.info("Saved step %d.", step)


def _require_finite(tree: State | StepMetrics, what: str, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise RunError(
            f"The {what} is not finite at step {step}. Nothing of that step was saved, and earlier "
            "checkpoints are whole. Try a lower train.learning_rate in a new workdir."
        )
