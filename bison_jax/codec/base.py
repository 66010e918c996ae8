"""What a codec has to supply, and what all share: the limits, the fields and the fixed answers."""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from etils import epath

from bison_jax.codec import answers
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.examples import Example
from bison_jax.settings import Settings
from bison_jax.tasks import TASKS
from bison_jax.tasks.base import Task
from bison_jax.text import fields, records, template
from bison_jax.text.codes import token_of
from bison_jax.text.phrases import Phrase
from bison_jax.text.spelling import Word
from bison_jax.text.tokenizer import Encoded, SpecialTokens, Tokenizer

_CHARACTERS_A_TOKEN, _SPARE_TOKENS = 8, 128  # The word at a cut may get other tokens.


@dataclass(frozen=True)
class Codec(abc.ABC):
    settings: Settings
    tokenizer: Tokenizer
    positions: int  # of the encoder
    size: int  # of its embedding table
    # The tokens that can be written without being copied, ascending. None is all of them.
    vocabulary: tuple[int, ...] | None = None
    statistics: DataStatistics = field(default_factory=DataStatistics)
    phrases: tuple[Phrase, ...] = ()  # the last tokens of the table
    needs_marks: ClassVar[bool] = False  # the tokens of text/marks.py, after the tokeniser's
    has_forms: ClassVar[bool] = False  # whether its ids are the codes of text/codes.py

    @staticmethod
    def suits(settings: Settings) -> bool:
        return True

    @abc.abstractmethod
    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """Whole, and without [SEP]."""

    @abc.abstractmethod
    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        """`typed` has a template's words, by their first slot."""

    def source_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole, and without [CLS] and the closing [SEP]."""
        return fields.encode(self.tokenizer, self.task.field_labels, texts)

    def located(self, source: str) -> list[tuple[int, int, int]]:
        """The tokens of `source_tokens`, each with where in the text it starts and ends."""
        return fields.located(self.tokenizer, self.task.field_labels, source)

    def template_of(self, text: str) -> template.Template:
        return template.parse(text, self.tokenizer)

    def writable(self, source_ids: Sequence[int], target_ids: list[int]) -> list[int]:
        """With another spelling, if there is one, for what can be neither written nor copied."""
        return target_ids

    def fit(self, rows: Sequence[Example]) -> Self:
        """With what it learns from the training rows, added to what it knew."""
        return self

    def phrase_saving(self, rows: Sequence[Example]) -> float:
        """Returns the share of the targets' tokens that this codec's phrases save."""
        return 0.0

    def save(self, folder: epath.Path) -> None:
        """Writes what it has learnt, as JSON files."""
        return

    def restored(self, folder: epath.Path) -> Self:
        return self

    def with_vocabulary(self, token_ids: Iterable[int]) -> Self:
        ids = tuple(sorted(set(token_ids)))
        return replace(self, vocabulary=ids if len(ids) < self.size else None)

    def encode_sources(self, texts: Sequence[str]) -> list[Encoded]:
        """As the network reads them."""
        for text in texts:
            fields.check(text, self.task.field_labels)
        return list(map(self.as_source, self.source_tokens(list(map(self.clipped, texts)))))

    def encode_targets(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """Whole, and without [SEP]. A fixed answer has its reserved token in front."""
        encoded = self.target_tokens(sources, targets)
        if not self.answers:
            return encoded
        chosen = zip(answers.choices(self.answers, targets), encoded, strict=True)
        return [ids if choice == answers.WRITE else [-choice, *ids] for choice, ids in chosen]

    def decode(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word] = {}) -> str:
        if choice := answers.choice_of(token_ids):
            return self.answers[choice - 1]
        return self.text_of(token_ids, self.clipped(source), typed)

    def fault(self, text: str) -> str | None:
        """Why an output is not to be handed back."""
        keys = self.statistics.json_keys
        found = keys is not None and records.fault(text, keys)
        return f"The model wrote no valid JSON for this source: {found}." if found else None

    def shown_tokens(self, token_ids: list[int]) -> list[int]:
        """With a fixed answer's own tokens in place of its reserved one."""
        choice = answers.choice_of(token_ids)
        return list(self.answer_tokens[choice - 1]) if choice else token_ids

    def as_source(self, ids: list[int]) -> Encoded:
        return self.tokenizer.as_source(ids, self.settings.max_source_length, self.keeps_source_end)

    def as_target(self, ids: list[int]) -> Encoded:
        limit = self.settings.max_target_length
        return self.tokenizer.as_target(ids, limit, self.task.close_cut_targets)

    def clipped(self, text: str, is_target: bool = False) -> str:
        """Enough of a long text to fill the positions, so that the rest need not be tokenised."""
        most = self.positions + _SPARE_TOKENS
        size = _CHARACTERS_A_TOKEN * most
        while size < len(text):
            part = text[-size:] if self.keeps_source_end and not is_target else text[:size]
            if self.token_count(part) > most:
                return part
            size *= 4
        return text

    def token_count(self, text: str) -> int:
        return len(self.tokenizer.encode([text])[0])

    def uncopied(self, source_ids: Sequence[int], target_ids: Sequence[int]) -> list[int]:
        """The target's tokens that only the vocabulary head can give."""
        copyable = set(source_ids) if self.settings.pointer else set()
        return [token for token in target_ids if token >= 0 and token not in copyable]

    def unwritable(self, source_ids: Sequence[int], target_ids: Sequence[int]) -> list[int]:
        """The tokens of the target's codes that the head lacks, and that cannot be copied."""
        if self.vocabulary is None:
            return []
        lacking = [token for token in map(token_of, target_ids) if token not in self._in_head]
        return lacking and self.uncopied(list(map(token_of, source_ids)), lacking)

    @functools.cached_property
    def _in_head(self) -> frozenset[int]:
        return frozenset(self.vocabulary or ())

    @property
    def always_in_head(self) -> set[int]:
        return {self.special.sep}

    @property
    def task(self) -> Task:
        return TASKS[self.settings.task]

    @property
    def special(self) -> SpecialTokens:
        return self.tokenizer.special

    @property
    def keeps_source_end(self) -> bool:
        if self.settings.keep_source == "auto":
            return self.task.keep_source_end
        return self.settings.keep_source == "end"

    @functools.cached_property
    def answers(self) -> tuple[str, ...]:
        return answers.parse(self.settings.decisions)

    @functools.cached_property
    def answer_tokens(self) -> list[list[int]]:
        return self.tokenizer.encode(self.answers)

    @functools.cached_property
    def label_tokens(self) -> tuple[int, ...]:
        """For each kind of field, the token that stands before its [SEP]."""
        return fields.label_ids(self.tokenizer, self.task.field_labels)

    @functools.cached_property
    def banned(self) -> tuple[int, ...]:
        """The tokens that are never written."""
        special, unknown = self.special, self.tokenizer.unknown
        banned = {special.mask, special.pad, special.cls} - {special.sep}
        # Where it can only have been copied, it is written as the source has it.
        is_copied = self.settings.pointer and self.vocabulary and unknown not in self.vocabulary
        if not (self.task.writes_unknown or unknown is None or is_copied):
            banned.add(unknown)
        # A table may be padded past the tokeniser's tokens.
        banned.update(range(self.tokenizer.size, min(self.tokenizer.first_mark, self.size)))
        return tuple(sorted(banned))
