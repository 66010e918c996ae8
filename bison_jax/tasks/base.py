"""A task holds all that differs between data sets."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bison_jax.config import ChatParts, DataConfig
from bison_jax.data.examples import Example, Group, ReadRequest, Replay, group_by_source, references
from bison_jax.scoring import bleu
from bison_jax.scoring.sari import sari
from bison_jax.scoring.tally import References, Scores, Tally
from bison_jax.settings import Settings
from bison_jax.tasks.conversation import Conversation, of_chat, replay, without_history
from bison_jax.tasks.splits import Splits
from bison_jax.text import pieces

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Task:
    """A task says how a data set is read, encoded and scored, and how to chat with its models."""

    title: str

    # Reading.
    read: Callable[[str, ReadRequest], Iterator[Example]]  # reads the file at a path
    splits: Callable[[DataConfig], Splits]
    extensions: tuple[str, ...] = ()  # of the task's files; any other file is read as pairs
    has_own_ids: bool = False  # whether an id names an example, however its source is written
    # Whether the rows are a user's own. If so, some are held out where need be, and returning
    # the source is scored as a baseline.
    is_of_pairs: bool = False

    # Encoding.
    keep_source_end: bool = False  # whether a source that is too long keeps its end
    close_cut_targets: bool = True  # whether a target that is cut still ends in [SEP]
    writes_unknown: bool = True  # whether [UNK] may be generated
    field_labels: tuple[str, ...] = ()  # if a source has fields; see text/fields.py

    # Scoring.
    metrics: Callable[[Sequence[str], References], Scores]  # scores the outputs
    # This counts what each example adds to the scores, from which their intervals are found.
    tally: Callable[[Sequence[str], References], Tally] = bleu.token_tally
    details: Callable[[Tally], Scores] = lambda counts: {}  # such as a confusion matrix
    selection: str = "bleu_4"  # the dev score that picks the best model
    several_references: bool = False  # whether rows with the same source are one example

    # Chatting.
    # This starts a conversation, given the names of the source's columns.
    conversation: Callable[[list[str]], Conversation] = without_history
    example_replies: tuple[str, ...] = ()  # to its first prompts, for a page to suggest

    def begin_conversation(self, settings: Settings) -> Conversation:
        """Begins a conversation with a model of this task."""
        if self.conversation is without_history and settings.chat and settings.chat != "last":
            return of_chat(settings.chat)
        return self.conversation(settings.source_columns)

    def chat_reading(self, parts: ChatParts) -> ChatParts | Replay:
        """Returns how a model of this task, with these parts in its settings, reads a chat."""
        if self.conversation is without_history:
            return parts
        return functools.partial(replay, self.conversation)

    def group(self, rows: Sequence[Example]) -> list[Group]:
        """Groups the rows into the examples to score, and warns of those without a reference."""
        groups = group_by_source(rows) if self.several_references else [[row] for row in rows]
        empty_count = sum(not "".join(references(group)).strip() for group in groups)
        if empty_count:
            _log.warning(
                "%d examples have only an empty target, and are scored against it.", empty_count
            )
        return groups

    def score(self, outputs: Sequence[str], groups: Sequence[Group]) -> Scores:
        """Returns the task's metrics, and SARI too if a user's targets edit their sources."""
        sources = [group[0].source for group in groups]
        golds = [references(group) for group in groups]
        scores = self.metrics(outputs, golds)
        first_golds = [alternatives[0] for alternatives in golds]
        if self.is_of_pairs and "field_f1" not in scores and pieces.are_edits(sources, first_golds):
            return scores | {"sari": sari(sources, outputs, golds)}
        return scores
