"""From a run's examples to its training batches."""

import logging

import numpy as np

from bison_jax.config import Config, block_size_of
from bison_jax.data import splits
from bison_jax.data.batches import Batches
from bison_jax.data.examples import Example, references
from bison_jax.tasks import TASKS
from bison_jax.text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)
_TOKENIZE_AT_ONCE = 10_000


def make_batches(config: Config, tokenizer: Tokenizer, data: splits.Splits) -> Batches:
    # Dev and test are encoded only to report how much of them is beyond the limits.
    encoded = {split: _encode(config, tokenizer, split, rows) for split, rows in data.items()}
    return Batches(
        *encoded["train"],
        batch_size=config.train.batch_size,
        source_limit=config.data.max_source_length,
        slot_count=config.data.max_target_length,
        seed=config.train.seed,
        block_size=block_size_of(config.model),
    )


def _encode(
    config: Config, tokenizer: Tokenizer, split: str, rows: list[Example]
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The token ids of sources and targets. Logs how many of each were cut."""
    task, data = TASKS[config.data.task], config.data
    sources: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    cut_sources = cut_targets = 0
    for start in range(0, len(rows), _TOKENIZE_AT_ONCE):
        part = rows[start : start + _TOKENIZE_AT_ONCE]
        texts = [row.source for row in part]
        for ids, cut in tokenizer.encode_sources(
            texts, data.max_source_length, task.keep_source_end
        ):
            sources.append(np.array(ids, np.int32))
            cut_sources += cut
        texts = references(part)
        for ids, cut in tokenizer.encode_targets(
            texts, data.max_target_length, task.close_cut_targets
        ):
            targets.append(np.array(ids, np.int32))
            cut_targets += cut
    _log.info(
        "%s %s: %d rows; %d sources cut to %d tokens, %d targets cut to %d.",
        *(task.title, split, len(rows)),
        *(cut_sources, data.max_source_length, cut_targets, data.max_target_length),
    )
    return sources, targets
