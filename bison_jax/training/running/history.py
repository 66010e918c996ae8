"""Keeps what a run has logged, and writes it to metrics.jsonl and as TensorBoard events.

The history is saved in every checkpoint, and both logs are written anew from it on resume.
"""

import json
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from bison_jax.runtime import storage
from bison_jax.runtime.imports import import_optional

Record = dict[str, Any]  # one line of metrics.jsonl

EVENT_FILES = "events.out.tfevents.*"
# In a record, "loss" is the training loss and nothing else, so a scoring's loss has another key.
_SCORED_LOSS_KEY = "dev_loss"


def as_record(step: int, split: str, scores: dict[str, Any]) -> Record:
    """Returns the record that logs a scoring."""
    record: Record = {"step": step, "split": split}
    for name, value in scores.items():
        key = _SCORED_LOSS_KEY if name == "loss" else name
        record[key] = value
    return record


def scores_of(record: Record) -> dict[str, Any]:
    """Returns the scores that `as_record` made the record from."""
    scores = {}
    for key, value in record.items():
        if key not in ("step", "split", "time"):
            name = "loss" if key == _SCORED_LOSS_KEY else key
            scores[name] = value
    return scores


@dataclass
class History:
    """Holds a run's records. Checkpoints save its fields by their names."""

    records: list[Record] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # one for each step since the last record

    def add(self, record: Record) -> Record:
        """Appends the record with the present time, and returns it with that time."""
        timed_record = record | {"time": round(time.time(), 3)}
        self.records.append(timed_record)
        return timed_record

    def take_mean_loss(self) -> float:
        """Returns the mean loss of the steps since the last call, and forgets their losses."""
        mean = statistics.fmean(self.losses)
        self.losses = []
        return mean

    def scorings(self, split: str) -> list[Record]:
        """Returns the records of the scorings on this split."""
        return [record for record in self.records if record.get("split") == split]


class Logs:
    """Writes both logs anew from a history, and then appends records as they come."""

    def __init__(self, workdir: epath.Path, history: History) -> None:
        self._metrics_file = workdir / "metrics.jsonl"
        lines = [_json_line(record) for record in history.records]
        storage.write_text(self._metrics_file, "".join(lines))

        for stale_file in workdir.glob(EVENT_FILES):
            stale_file.unlink()
        self._event_writer: Any = None
        tensorboard = import_optional("tensorboardX", "The log for TensorBoard")
        if tensorboard:
            self._event_writer = tensorboard.SummaryWriter(str(workdir), max_queue=0, flush_secs=5)
        for record in history.records:
            self._write_events(record)

    def add(self, record: Record) -> None:
        with self._metrics_file.open("a") as file:
            file.write(_json_line(record))
        self._write_events(record)

    def close(self) -> None:
        if self._event_writer:
            self._event_writer.close()

    def _write_events(self, record: Record) -> None:
        if not self._event_writer:
            return
        split = record.get("split", "train")
        for name, value in record.items():
            if name in ("step", "time") or isinstance(value, (str, dict)):
                continue
            tag = f"{split}/{name}"
            self._event_writer.add_scalar(tag, value, record["step"], walltime=record["time"])


def _json_line(record: Record) -> str:
    return json.dumps(record) + "\n"
