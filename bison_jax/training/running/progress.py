"""Reads the steps' metrics as they arrive, and makes the progress bar and the log's records."""

import collections
import time
from collections.abc import Iterator

import jax
import numpy as np

from bison_jax.errors import RunError
from bison_jax.runtime import devices, log
from bison_jax.training.running import arithmetic
from bison_jax.training.running.arithmetic import Work
from bison_jax.training.running.history import History, Record
from bison_jax.training.running.step import StepMetrics, TrainState
from bison_jax.training.running.trainer import Trainer

_MIN_SECONDS = 1e-9  # The clock may not have moved between two steps.


class Progress:
    """Follows a run's steps. It reads their metrics late, since reading waits for the devices."""

    def __init__(self, trainer: Trainer, history: History, log_every: int) -> None:
        self._network = trainer.network
        self._batches = trainer.batches
        self._last_step = trainer.total_steps
        self._history = history
        self._log_every = log_every
        self._peak_operations = devices.peak_operations(trainer.network.config.dtype)
        self._unread: collections.deque[tuple[int, StepMetrics]] = collections.deque()

        # The work and the time of the steps since the last record.
        self._work = Work()
        self._seconds = 0.0
        self._clock = time.monotonic()
        # The bar shows the last record's speed, since single steps' metrics arrive too unevenly.
        self._recorded_speed: Work | None = None

        self.bar = log.progress(
            desc="train",
            initial=trainer.step,
            total=trainer.total_steps,
            bar_format="{desc} {n}/{total} |{bar}| {elapsed}<{remaining}{postfix}",
            smoothing=0,  # Buckets differ in speed, so only the overall mean predicts well.
            mininterval=1,
        )

    def restart_clock(self) -> None:
        """Leaves the time since the last step out of the speed, after work that is not training."""
        self._clock = time.monotonic()

    def add(self, step: int, metrics: StepMetrics) -> None:
        """Notes a step that has been started. Steps are counted from 1 here."""
        self._unread.append((step, metrics))

    def records(self, leave: int) -> Iterator[Record]:
        """Waits for the steps under way, and yields the records that are due.

        The last `leave` steps are not waited for, so that they keep the devices at work.
        """
        while len(self._unread) > leave:
            step, replicated_metrics = self._unread.popleft()
            metrics = devices.first_copy(replicated_metrics)
            require_finite(metrics, "loss or its gradient", step)
            self._history.losses.append(float(metrics.loss))

            self._count_step(step)
            speed = self._work.per_second(max(self._seconds, _MIN_SECONDS))
            self._update_bar(metrics, self._recorded_speed or speed)

            if step == self._last_step or step % self._log_every == 0:
                self._work = Work()
                self._seconds = 0.0
                self._recorded_speed = speed
                yield self._make_record(step, metrics, speed)

    def _count_step(self, step: int) -> None:
        now = time.monotonic()
        self._seconds += now - self._clock
        self._clock = now
        work = arithmetic.work_at(self._network, self._batches, step - 1)
        self._work = self._work.plus(work)

    def _update_bar(self, metrics: StepMetrics, speed: Work) -> None:
        status = (
            f"loss {metrics.loss:.3f}, {speed.examples:.1f} examples/s, "
            f"{speed.tokens:,.0f} tokens/s, {self._utilisation(speed):.0%} of peak"
        )
        self.bar.set_postfix_str(status, refresh=False)
        self.bar.update()

    def _make_record(self, step: int, metrics: StepMetrics, speed: Work) -> Record:
        return {
            "step": step,
            "loss": self._history.take_mean_loss(),
            "learning_rate": float(metrics.learning_rate),
            "examples_per_second": round(speed.examples, 2),
            "tokens_per_second": round(speed.tokens),
            "utilisation": round(self._utilisation(speed), 3),
        }

    def _utilisation(self, speed: Work) -> float:
        return speed.operations / self._peak_operations


def require_finite(tree: TrainState | StepMetrics, what: str, step: int) -> None:
    """Ends the run if the tree holds a NaN or an infinity. The message calls the tree `what`."""
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise RunError(
            f"The {what} is not finite at step {step}. Nothing of that step was saved, and earlier "
            "checkpoints are whole. Try a lower train.learning_rate in a new workdir."
        )
