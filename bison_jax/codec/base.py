"""This module says what a codec must supply, and holds what all codecs share.

token         a row of the encoder's embedding table
code          a token with its form, which is its case and the space before it (text/codes.py)
field         a labelled line of a source, such as "Question: Am I insured?"
fixed answer  a whole output that is chosen and not written, such as "Yes" (answers.py)
cut           shortened to the model's limit, in tokens
clipped       shortened before it is tokenised, to some more than any cut keeps

The table has the tokeniser's own tokens first. Then come any unused rows that the encoder was
saved with, the marks, which are added tokens such as bytes, and last the phrases.
"""

import abc
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

import numpy as np
from etils import epath

from bison_jax.codec import answers, characters
from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.examples import Example
from bison_jax.settings import Settings
from bison_jax.tasks import TASKS
from bison_jax.tasks.base import Task
from bison_jax.text import fields, privacy, strict_json, template
from bison_jax.text.codes import token_of
from bison_jax.text.phrases import Phrase
from bison_jax.text.tokenizer import Encoded, LocatedToken, SpecialTokens, Tokenizer
from bison_jax.text.words import Word

# These serve `Codec.clipped`.
_SPARE_TOKENS = 128  # The word at a cut may get other tokens than it has in the whole text.
_GUESSED_CHARACTERS_PER_TOKEN = 8
_GUESS_GROWTH = 4  # the factor by which a guess grows if it gave too few tokens


@dataclass(frozen=True)
class Codec(abc.ABC):
    """A codec turns one model's texts into tokens, and its tokens back into texts.

    A subclass says how a target is encoded and decoded. This class adds the limits on length, the
    fields of a source, the fixed answers, and which tokens can be written.
    """

    settings: Settings
    tokenizer: Tokenizer
    positions: int  # the most tokens that the encoder takes in one sequence
    size: int  # how many tokens the embedding table has
    # The tokens that can be written without being copied, ascending. None is all of them.
    vocabulary: tuple[int, ...] | None = None
    statistics: DataStatistics = field(default_factory=DataStatistics)
    phrases: tuple[Phrase, ...] = ()  # the last tokens of the table

    needs_marks: ClassVar[bool] = False  # whether the table has the marks of text/marks.py
    has_forms: ClassVar[bool] = False  # whether its ids are the codes of text/codes.py

    # What a subclass supplies, or may change.

    @staticmethod
    def suits(settings: Settings) -> bool:
        """Returns whether this kind of codec can serve a model with these settings."""
        return True

    @abc.abstractmethod
    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """Returns each target's tokens, uncut and without [SEP]."""

    @abc.abstractmethod
    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        """Returns an output's text.

        `typed` has the words that the user wrote in a template, by their first slot. They come
        back exactly as they were typed.
        """

    def source_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each source's tokens, uncut and without [CLS] and the closing [SEP]."""
        return fields.encode(self.tokenizer, self.task.field_labels, texts)

    def located_tokens(self, source: str) -> list[LocatedToken]:
        """Returns the tokens of `source_tokens`, with the offsets at which they start and end."""
        return fields.located(self.tokenizer, self.task.field_labels, source)

    def token_count(self, text: str) -> int:
        return len(self.tokenizer.encode([text])[0])

    def template_of(self, text: str) -> template.Template:
        return template.parse(text, self.tokenizer)

    def respelled(self, source_ids: Sequence[int], target_ids: list[int]) -> list[int]:
        """Respells the target's tokens that can be neither written nor copied, if it is able to."""
        return target_ids

    @property
    def json_keys(self) -> tuple[str, ...] | None:
        """These are the keys that are known of the outputs, or None unless those are JSON."""
        return self.statistics.json_keys

    @property
    def field_tokens(self) -> Sequence[int]:
        """These tokens stand for the fields of a record."""
        return ()

    def fit(self, rows: Sequence[Example]) -> Self:
        """Returns the codec with what it learns from the training rows added to what it knew."""
        return self

    def fit_to_all(self, rows: Sequence[Example], source_numbers: np.ndarray) -> Self:
        """Fits the codec to rows of which some may share a source, as text/privacy.py asks."""
        return self.fit(privacy.one_per_source(rows, source_numbers))

    def phrase_saving(self, rows: Sequence[Example]) -> float:
        """Returns the share of the targets' tokens that this codec's phrases save."""
        return 0.0

    def save(self, folder: epath.Path) -> None:
        """Writes what the codec has learnt, as JSON files."""
        return

    def restored(self, folder: epath.Path) -> Self:
        """Returns the codec with what `save` wrote to this folder."""
        return self

    # Encoding and decoding.

    def encode_sources(self, texts: Sequence[str]) -> list[Encoded]:
        """Returns the sources as the network reads them: cut, and with their special tokens."""
        for text in texts:
            fields.check(text, self.task.field_labels)
        return self._encode_unchecked_sources(texts)

    def _encode_unchecked_sources(self, texts: Sequence[str]) -> list[Encoded]:
        clipped_texts = [self.clipped(text) for text in texts]
        return [self.as_source(ids) for ids in self.source_tokens(clipped_texts)]

    def encode_targets(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        """Returns each target's tokens, uncut and without [SEP].

        A fixed answer starts with minus its number, which no real token can be mistaken for.
        """
        encoded = self.target_tokens(sources, targets)
        if not self.answers:
            return encoded
        choices = answers.choices(self.answers, targets)
        return [
            ids if choice == answers.WRITE else [-choice, *ids]
            for choice, ids in zip(choices, encoded, strict=True)
        ]

    def decode(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word] = {}) -> str:
        """Returns the text of an output, which may be a fixed answer."""
        choice = answers.choice_of(token_ids)
        if choice != answers.WRITE:
            return self.answers[choice - 1]
        return self.text_of(token_ids, self.clipped(source), typed)

    def output_fault(self, text: str) -> str | None:
        """Returns why an output must not be handed back, or None if it may be."""
        if self.statistics.json_keys is None:
            return None
        reason = strict_json.fault(text, self.statistics.json_keys)
        if not reason:
            return None
        return f"The model wrote no valid JSON for this source: {reason}."

    # The limits on length.

    def as_source(self, ids: list[int]) -> Encoded:
        """Cuts a source's tokens to the model's limit, and adds its special tokens."""
        return self.tokenizer.as_source(ids, self.settings.max_source_length, self.keeps_source_end)

    def as_target(self, ids: list[int]) -> Encoded:
        """Cuts a target's tokens to the model's limit, and closes it."""
        limit = self.settings.max_target_length
        return self.tokenizer.as_target(ids, limit, self.task.close_cut_targets)

    def clipped(self, text: str, is_target: bool = False) -> str:
        """Returns enough of a long text to fill the positions, to spare tokenising the rest."""
        tokens_needed = self.positions + _SPARE_TOKENS
        characters = _GUESSED_CHARACTERS_PER_TOKEN * tokens_needed
        while characters < len(text):
            keeps_end = self.keeps_source_end and not is_target
            part = text[-characters:] if keeps_end else text[:characters]
            if self.token_count(part) > tokens_needed:
                return part
            characters *= _GUESS_GROWTH
        return text

    @property
    def keeps_source_end(self) -> bool:
        """This is true if a source that is too long loses its start, and not its end."""
        if self.settings.keep_source == "auto":
            return self.task.keep_source_end
        return self.settings.keep_source == "end"

    # Which tokens can be written.

    def with_vocabulary(self, token_ids: Iterable[int]) -> Self:
        """Returns the codec of a model whose vocabulary head has only these tokens."""
        ids = tuple(sorted(set(token_ids)))
        return replace(self, vocabulary=ids if len(ids) < self.size else None)

    def uncopied(self, source_ids: Sequence[int], target_ids: Sequence[int]) -> list[int]:
        """Returns the target's tokens that only the vocabulary head can give."""
        copyable = set(source_ids) if self.settings.pointer else set()
        # The reserved token of a fixed answer is negative, and has a head of its own.
        return [token for token in target_ids if token >= 0 and token not in copyable]

    def unwritable(self, source_ids: Sequence[int], target_ids: Sequence[int]) -> list[int]:
        """Returns the tokens of the target's codes that are neither in the head nor copyable."""
        if self.vocabulary is None:
            return []
        lacking = [token for token in map(token_of, target_ids) if token not in self._head_tokens]
        if not lacking:
            return []
        return self.uncopied([token_of(code) for code in source_ids], lacking)

    @functools.cached_property
    def _head_tokens(self) -> frozenset[int]:
        return frozenset(self.vocabulary or ())

    @property
    def always_in_head(self) -> set[int]:
        """The vocabulary head has these tokens, whatever the targets hold."""
        return {self.special.sep}

    @functools.cached_property
    def banned(self) -> tuple[int, ...]:
        """These tokens are never written."""
        special = self.special
        # In GPT-2, one token is both [CLS] and [SEP].
        banned = {special.mask, special.pad, special.cls} - {special.sep}
        if self._bans_unknown():
            banned.add(self.tokenizer.unknown)
        # A table may be padded past the tokeniser's tokens.
        padding_end = min(self.tokenizer.first_mark, self.size)
        banned.update(range(self.tokenizer.size, padding_end))
        return tuple(sorted(banned))

    def _bans_unknown(self) -> bool:
        unknown = self.tokenizer.unknown
        if unknown is None or self.task.writes_unknown:
            return False
        # If only the pointer can give [UNK], it stands for a word of the source, which is written.
        is_only_copied = (
            self.settings.pointer and self.vocabulary and unknown not in self.vocabulary
        )
        return not is_only_copied

    # The characters within a token.

    @property
    def has_character_pointer(self) -> bool:
        return bool(self.settings.pointer and self.settings.character_pointer)

    @functools.cached_property
    def character_tokens(self) -> np.ndarray:
        return characters.characters_of(self.tokenizer, self.size)

    # The fixed answers, the task and the special tokens.

    @functools.cached_property
    def answers(self) -> tuple[str, ...]:
        return answers.parse(self.settings.decisions)

    @functools.cached_property
    def answer_tokens(self) -> list[list[int]]:
        return self.tokenizer.encode(self.answers)

    def shown_tokens(self, token_ids: list[int]) -> list[int]:
        """Returns an output's tokens, with a fixed answer's text in place of its reserved token."""
        choice = answers.choice_of(token_ids)
        if choice == answers.WRITE:
            return token_ids
        return list(self.answer_tokens[choice - 1])

    @property
    def task(self) -> Task:
        return TASKS[self.settings.task]

    @property
    def special(self) -> SpecialTokens:
        return self.tokenizer.special

    @functools.cached_property
    def label_tokens(self) -> tuple[int, ...]:
        """Each kind of field has one of these tokens before its [SEP]."""
        return fields.label_ids(self.tokenizer, self.task.field_labels)
