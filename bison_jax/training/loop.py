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
from tqdm.auto import tqdm

from bison_jax import hosts, parallel
from bison_jax.config import TrainConfig
from bison_jax.errors import RunError
from bison_jax.training import memory
from bison_jax.training.history import History
from bison_jax.training.keeper import Keeper
from bison_jax.training.profiling import Profiler
from bison_jax.training.signals import StopSignals
from bison_jax.training.step import State, StepMetrics
from bison_jax.training.trainer import Trainer, Work

_log = logging.getLogger(__name__)
_TIME_TO_SAVE = 1  # as a request; any higher one is a signal's number


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        config: TrainConfig,
        history: History,
        keeper: Keeper,
        signals: StopSignals,
        save: Callable[[State], None],
        score: Callable[[], bool] | None,  # says whether to go on; None without a dev set
    ) -> None:
        self._trainer, self._config, self._history, self._keeper = trainer, config, history, keeper
        self._signals, self._save, self._score = signals, save, score
        self._peak = parallel.peak_operations(trainer.network.config.dtype)
        self._profiler = Profiler(
            keeper.folder, trainer.step, config.profile_steps * (hosts.index() == 0)
        )
        self._unread = collections.deque[tuple[int, StepMetrics]]()  # steps under way
        self._request = 0  # the highest that any host has made since the last save
        self._work, self._seconds = Work(), 0.0  # of training since the last logged step
        self._clock = time.monotonic()
        layout = "{desc} {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(
            desc="train",
            initial=trainer.step,
            total=trainer.total_steps,
            bar_format=layout,
            smoothing=0,  # Buckets differ in speed, so only the overall mean predicts well.
            mininterval=1,
        )

    def run(self) -> None:
        with self._bar, self._profiler:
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
        trainer, config = self._trainer, self._config
        self._clock, self._request = time.monotonic(), 0
        deadline = self._clock + 60 * config.checkpoint_minutes

        def own_request() -> int:
            is_time = hosts.index() == 0 and time.monotonic() > deadline
            return self._signals.received or _TIME_TO_SAVE * is_time

        while not self._request:
            self._profiler.before(trainer.step, lambda: jax.block_until_ready(trainer.state))
            # A request travels with the gradients, so all hosts learn of it at the same step.
            metrics = trainer.advance(own_request())
            self._unread.append((trainer.step, metrics))
            # Earlier steps are read only now, so that the devices always have work queued.
            self._read(leave=parallel.steps_ahead())
            if hosts.count() == 1:
                self._request = max(self._request, own_request())
            is_last = trainer.step == trainer.total_steps
            if is_last or trainer.step % config.checkpoint_every == 0 or self._scoring_is_due():
                break
        self._read(leave=0)
        if self._request > _TIME_TO_SAVE:
            self._signals.agreed = self._request

    def _read(self, leave: int) -> None:
        while len(self._unread) > leave:
            step, replicated = self._unread.popleft()
            metrics = parallel.first_copy(replicated)
            _require_finite(metrics, "loss or its gradient", step)
            self._history.losses.append(float(metrics.loss))
            self._request = max(self._request, int(metrics.request))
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
                    "loss": self._history.take_mean_loss(),
                    "learning_rate": float(metrics.learning_rate),
                    "examples_per_second": round(examples, 2),
                    "tokens_per_second": round(tokens),
                    "utilisation": round(used, 3),
                }
                self._keeper.log(self._history.add(record))
                self._work, self._seconds = Work(), 0.0

    def _checkpoint(self) -> None:
        state = parallel.first_copy(self._trainer.state)
        _require_finite(state, "model", self._trainer.step)
        self._save(state)
        if self._signals.agreed:
            _log.info("Saved step %d.", self._trainer.step)


def _require_finite(tree: State | StepMetrics, what: str, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise RunError(
            f"The {what} is not finite at step {step}. Nothing of that step was saved, and earlier "
            "checkpoints are whole. Try a lower train.learning_rate in a new workdir."
        )
