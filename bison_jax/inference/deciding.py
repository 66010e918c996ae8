"""What a decision head chooses, before anything is written."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from bison_jax.data.batches import TokenIds, pad
from bison_jax.decoding.options import Options
from bison_jax.errors import RunError
from bison_jax.inference import program
from bison_jax.inference.batching import Job, Output
from bison_jax.inference.spec import ModelSpec
from bison_jax.kinds.bison import Bison
from bison_jax.method.decisions import WRITE
from bison_jax.models.layers import Params
from bison_jax.runtime import devices
from bison_jax.runtime.shapes import Float

_ACCELERATOR_ROWS = 16  # A CPU is as fast with one.


class Decision(NamedTuple):
    answer: str | None = None  # None is to write
    token_ids: list[int] = []  # noqa: RUF012
    log_prob: float = 0.0

    def outputs(self, written: Sequence[Output]) -> list[Output]:
        """The decision's probability counts as part of the first token's."""
        if self.answer is not None:
            count = len(self.token_ids)
            written = [Output(self.token_ids, [0] * count, [0.0] * count, steps=1, score=0.0)]
        return [
            x._replace(log_probs=self.added_to(x.log_probs), score=x.score + self.log_prob)
            for x in written
        ]

    def added_to(self, log_probs: list[float]) -> list[float]:
        return [first + self.log_prob for first in log_probs[:1]] + log_probs[1:]


def decide(
    spec: ModelSpec, params: Params, jobs: Sequence[Job], options: Options
) -> list[Decision]:
    """A template is always filled, and no answer is given that the length limits rule out."""
    if not spec.settings.answers:
        return [Decision()] * len(jobs)
    lengths = [len(ids) for ids in spec.tokenizer.encode(spec.settings.answers)]
    fits = np.array([True, *(options.min_length <= n <= options.length for n in lengths)])
    table, chosen = log_probs(spec, params, [job.source for job in jobs]), []
    for job, row in zip(jobs, table, strict=True):
        scores = np.where(fits, row, -np.inf)
        if options.is_sampling:
            scores = _with_noise(scores, job.seed, options)
        chosen.append(WRITE if _has_template(job, options) else int(scores.argmax()))
    return as_decisions(spec, table, chosen)


def as_decisions(spec: ModelSpec, table: np.ndarray, chosen: Sequence[int]) -> list[Decision]:
    answers, ids = (
        [None, *spec.settings.answers],
        [[], *spec.tokenizer.encode(spec.settings.answers)],
    )
    return [
        Decision(answers[n], ids[n], float(row[n])) for row, n in zip(table, chosen, strict=True)
    ]


def log_probs(
    spec: ModelSpec, params: Params, sources: Sequence[TokenIds]
) -> Float[np.ndarray, "N choices"]:
    count, widths = devices.device_count(), _widths(spec)
    size = count * (1 if devices.platform() == "cpu" else _ACCELERATOR_ROWS)
    order = np.argsort(list(map(len, sources)), kind="stable")
    table = np.zeros((len(sources), 1 + len(spec.settings.answers)))
    for members in np.split(order, range(size, len(order), size)):
        width = widths[np.searchsorted(widths, len(sources[members[-1]]))]
        batch = pad([sources[i] for i in members], size, width)
        batch = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[1:]), batch)
        with devices.LOCK:
            found = np.asarray(_compiled(spec.network)(params, batch))
        table[members] = found.reshape(size, -1)[: len(members)]
    if not np.isfinite(table).all():
        raise RunError("The model gives probabilities that are not finite. Check its weights.")
    return table


def warm_up(spec: ModelSpec, params: Params) -> None:
    for width in _widths(spec) if spec.settings.answers else ():
        log_probs(spec, params, [[spec.tokenizer.special.sep] * width])


def _widths(spec: ModelSpec) -> list[int]:
    return program.wide_buckets(spec.settings.max_source_length)


def _has_template(job: Job, options: Options) -> bool:
    return options.has_templates and any(token != options.special.mask for token in job.template)


def _with_noise(log_probs: np.ndarray, seed: TokenIds, options: Options) -> np.ndarray:
    """Scores whose argmax is a sample, under the same controls as a token's."""
    order = np.argsort(-log_probs)[: int(options.top_k)]
    scaled = (log_probs[order] - log_probs.max()) / options.temperature
    shares = np.exp(scaled) / np.exp(scaled).sum()
    is_kept = shares.cumsum() - shares < options.top_p
    noise = np.random.default_rng(np.array(seed, np.int32).view(np.uint32)).gumbel(size=len(order))
    scores = np.full(len(log_probs), -np.inf)
    scores[order[is_kept]] = (scaled + noise)[is_kept]
    return scores


@functools.lru_cache(maxsize=16)
def _compiled(network: Bison) -> Callable[..., Array]:
    return devices.map_devices(network.decision_log_probs)
