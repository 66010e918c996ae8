"""Reads the steps' metrics as they arrive, and makes the progress bar and the log's records."""

import collections
import operator
import time
from collections.abc import Iterator

import jax
import numpy as np

from bison_jax.errors import RunError
from bison_jax.runtime import devices, log
from bison_jax.training.running import arithmetic
from bison_jax.training.running.arithmetic import Work
from bison_jax.training.running.step import StepMetrics, TrainState
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.history import History, Record


class Progress:
    def __init__(self, trainer: Trainer, history: History, log_every: int) -> None:
        self._network, self._batches = trainer.network, trainer.batches
        self._history, self._log_every, self._last_step = history, log_every, trainer.total_steps
        self._peak = devices.peak_operations(trainer.network.config.dtype)
        self._unread = collections.deque[tuple[int, StepMetrics]]()  # steps under way
        self._work, self._seconds = Work(), 0.0  # of training since the last record
        self._clock = time.monotonic()
        self._recorded_speed = ""  # Single steps' metrics arrive too unevenly to tell it.
        self.bar = log.progress(
            desc="train",
            initial=trainer.step,
            total=trainer.total_steps,
            bar_format="{desc} {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}",
            smoothing=0,  # Buckets differ in speed, so only the overall mean predicts well.
            mininterval=1,
        )

    def restart_clock(self) -> None:
        """After work that is not training."""
        self._clock = time.monotonic()

    def add(self, step: int, metrics: StepMetrics) -> None:
        self._unread.append((step, metrics))

    def records(self, leave: int) -> Iterator[Record]:
        """Waits for all steps but the last so many, which keep the devices at work."""
        while len(self._unread) > leave:
            step, replicated = self._unread.popleft()
            metrics = devices.first_copy(replicated)
            require_finite(metrics, "loss or its gradient", step)
            self._history.losses.append(float(metrics.loss))
            now = time.monotonic()
            self._seconds, self._clock = self._seconds + now - self._clock, now
            work = arithmetic.work_at(self._network, self._batches, step - 1)
            self._work = Work(*map(operator.add, self._work, work))
            examples, tokens, operations = (x / max(self._seconds, 1e-9) for x in self._work)
            used = operations / self._peak
            speed = f"{examples:.1f} examples/s, {tokens:,.0f} tokens/s, {used:.0%} of peak"
            shown = f"loss {metrics.loss:.3f}, {self._recorded_speed or speed}"
            self.bar.set_postfix_str(shown, refresh=False)
            self.bar.update()
            if step == self._last_step or step % self._log_every == 0:
                self._work, self._seconds, self._recorded_speed = Work(), 0.0, speed
                yield {
                    "step": step,
                    "loss": self._history.take_mean_loss(),
                    "learning_rate": float(metrics.learning_rate),
                    "examples_per_second": round(examples, 2),
                    "tokens_per_second": round(tokens),
                    "utilisation": round(used, 3),
                }


def require_finite(tree: TrainState | StepMetrics, what: str, step: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise RunError(
            f"The {what} is not finite at step {step}. Nothing of that step was saved, and earlier "
            "checkpoints are whole. Try a lower train.learning_rate in a new workdir."
        )
