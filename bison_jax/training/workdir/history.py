"""What a run has logged: metrics.jsonl and TensorBoard events.

The history is saved in every checkpoint, and both logs are written anew from it on resume.
"""

import json
import statistics
import time
from dataclasses import dataclass, field
from typing import Any

from etils import epath

from bison_jax.runtime import storage
from bison_jax.runtime.imports import optional

Record = dict[str, Any]
# In a record, "loss" is the training loss and nothing else.
_RENAMED = {"loss": "dev_loss"}


def as_record(step: int, split: str, scores: dict[str, Any]) -> Record:
    return {"step": step, "split": split} | {_RENAMED.get(k, k): x for k, x in scores.items()}


def scores_of(record: Record) -> dict[str, Any]:
    names = {renamed: name for name, renamed in _RENAMED.items()}
    return {names.get(k, k): x for k, x in record.items() if k not in ("step", "split", "time")}


@dataclass
class History:
    records: list[Record] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)  # of the steps since the last record

    def add(self, record: Record) -> Record:
        self.records.append({**record, "time": round(time.time(), 3)})
        return self.records[-1]

    def take_mean_loss(self) -> float:
        mean, self.losses = statistics.fmean(self.losses), []
        return mean

    def of(self, split: str) -> list[Record]:
        return [record for record in self.records if record.get("split") == split]


class Logs:
    """Writes a history's records as they come."""

    def __init__(self, workdir: epath.Path, history: History) -> None:
        self._path = workdir / "metrics.jsonl"
        storage.write_text(self._path, "".join(map(_line, history.records)))
        for stale in workdir.glob("events.out.tfevents.*"):
            stale.unlink()
        board = optional("tensorboardX", "The log for TensorBoard")
        self._events = board and board.SummaryWriter(str(workdir), max_queue=0, flush_secs=5)
        for record in history.records:
            self._add_scalars(record)

    def add(self, record: Record) -> None:
        with self._path.open("a") as file:
            file.write(_line(record))
        self._add_scalars(record)

    def close(self) -> None:
        if self._events:
            self._events.close()

    def _add_scalars(self, record: Record) -> None:
        for name, value in record.items():
            if self._events and name not in ("step", "time") and not isinstance(value, (str, dict)):
                tag = f"{record.get('split', 'train')}/{name}"
                self._events.add_scalar(tag, value, record["step"], walltime=record["time"])


def _line(record: Record) -> str:
    return json.dumps(record) + "\n"
