"""The speed that a run shows while it trains."""

from unittest import mock

from bison_jax.training.running import progress
from bison_jax.training.running.arithmetic import Work
from bison_jax.training.running.step import StepMetrics


def test_a_step_that_is_read_at_once_does_not_show_as_fast(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress, "time", mock.Mock(monotonic=lambda: clock[0]))
    monkeypatch.setattr(progress.devices, "peak_operations", lambda _: 100)
    monkeypatch.setattr(progress.devices, "first_copy", lambda metrics: metrics)
    monkeypatch.setattr(progress.arithmetic, "work_at", lambda *_: Work(16, 400, 50))
    shown = progress.Progress(mock.Mock(step=0, total_steps=10), mock.Mock(), log_every=2)
    for step, seconds in enumerate([1, 1, 0.01], 1):
        clock[0] += seconds
        shown.add(step, StepMetrics(*[1.0] * len(StepMetrics._fields)))
        list(shown.records(0))
    shown.bar.close()
    assert shown.bar.postfix == "loss 1.000, 16.0 examples/s, 400 tokens/s, 50% of peak"
