"""All that differs between data sets."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bison_jax.config import DataConfig
from bison_jax.data.examples import Example, Group, Request, group_by_source, references
from bison_jax.scoring import bleu
from bison_jax.scoring.sari import sari
from bison_jax.scoring.tally import References, Scores, Tally
from bison_jax.tasks.conversation import Conversation, without_history
from bison_jax.tasks.splits import Splits
from bison_jax.text import pieces

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Task:
    title: str
    read: Callable[[str, Request], Iterator[Example]]
    splits: Callable[[DataConfig], Splits]
    metrics: Callable[[Sequence[str], References], Scores]
    tally: Callable[[Sequence[str], References], Tally] = bleu.token_tally  # for intervals
    details: Callable[[Tally], Scores] = lambda counted: {}
    selection: str = "bleu_4"  # the dev score that picks the best model
    # A user's own rows. Some are held out if need be, and returning the source is a baseline.
    is_of_pairs: bool = False
    keep_source_end: bool = False  # of a source that is too long
    close_cut_targets: bool = True  # whether a target that is cut still ends in [SEP]
    several_references: bool = False  # whether rows with the same source are one example
    writes_unknown: bool = True  # whether [UNK] may be generated
    field_labels: tuple[str, ...] = ()  # if a source has fields; see text/fields.py
    has_own_ids: bool = False  # whether an id names an example, however its source is written
    extensions: tuple[str, ...] = ()  # of its own files; others are read as pairs
    conversation: Callable[[list[str]], Conversation] = without_history  # of the source's columns
    example_replies: tuple[str, ...] = ()  # to its first prompts, for a page to suggest

    def group(self, rows: Sequence[Example]) -> list[Group]:
        """The examples to score."""
        groups = group_by_source(rows) if self.several_references else [[row] for row in rows]
        if empty := sum(not "".join(references(group)).strip() for group in groups):
            _log.warning("%d examples have only an empty target, and are scored against it.", empty)
        return groups

    def score(self, outputs: Sequence[str], groups: Sequence[Group]) -> Scores:
        sources, golds = [group[0].source for group in groups], list(map(references, groups))
        is_editing = self.is_of_pairs and pieces.are_edits(sources, [x[0] for x in golds])
        return self.metrics(outputs, golds) | (
            {"sari": sari(sources, outputs, golds)} if is_editing else {}
        )
