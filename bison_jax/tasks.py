"""All that differs between data sets, in one table."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from bison_jax import conversation as conversations
from bison_jax.config import DataConfig
from bison_jax.data import dailydialog, pairs, sharc, splits
from bison_jax.data.examples import Example, Group, Request, group_by_source, references
from bison_jax.scoring import bleu
from bison_jax.scoring import sharc as sharc_scoring
from bison_jax.scoring.tally import References, Scores, Tally

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Task:
    title: str
    read: Callable[[str, Request], Iterator[Example]]
    splits: Callable[[DataConfig], splits.Splits]
    metrics: Callable[[Sequence[str], References], Scores]
    tally: Callable[[Sequence[str], References], Tally] = bleu.token_tally  # for intervals
    details: Callable[[Tally], Scores] = lambda counted: {}
    selection: str = "bleu_4"  # the dev score that picks the best model
    keep_source_end: bool = False  # of a source that is too long
    close_cut_targets: bool = True  # whether a target that is cut still ends in [SEP]
    several_references: bool = False  # whether rows with the same source are one example
    writes_unknown: bool = True  # whether [UNK] may be generated
    extensions: tuple[str, ...] = ()  # of its own files; others are read as pairs
    conversation: conversations.Start = conversations.single

    def group(self, rows: Sequence[Example]) -> list[Group]:
        """The examples to score."""
        if empty := sum(not text.strip() for text in references(list(rows))):
            _log.warning("%d gold rows have an empty target, and are scored as they are.", empty)
        return group_by_source(rows) if self.several_references else [[row] for row in rows]

    def score(self, outputs: Sequence[str], groups: Sequence[Group]) -> Scores:
        return self.metrics(outputs, [references(group) for group in groups])


_SHARC = Task(
    "ShARC",
    sharc.read,
    splits.of_sharc,
    sharc_scoring.scores,
    sharc_scoring.tally,
    sharc_scoring.confusion,
    extensions=(".json", ".zip", ""),
    conversation=conversations.rule_text,
)
_DAILYDIALOG = Task(
    "DailyDialog",
    dailydialog.read,
    splits.of_dailydialog,
    bleu.token_scores,
    selection="precision_4",
    keep_source_end=True,
    extensions=(".txt", ".zip", ""),
    conversation=conversations.dialogue,
)
_PAIRS = Task(
    "pairs",
    pairs.read,
    splits.of_pairs,
    bleu.pairs_scores,
    close_cut_targets=False,
    several_references=True,
    writes_unknown=False,
)

TASKS = {
    "sharc": _SHARC,
    "dailydialog": _DAILYDIALOG,
    "pairs": _PAIRS,
    "tfds": replace(_PAIRS, title="TFDS", splits=splits.of_tfds),
    "demo": replace(_SHARC, title="synthetic demo", splits=splits.of_demo),
    "demo_dialogue": replace(_DAILYDIALOG, title="synthetic dialogue", splits=splits.of_demo),
}
