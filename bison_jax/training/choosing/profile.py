"""The profile holds the facts of the data that the rules choose by.

Some facts depend on a tokeniser, and which tokeniser matters depends on what the rules choose.
Opening them all would mean needless downloads. So each fact is measured when a rule first asks
for it, and only once.
"""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from etils import epath

from bison_jax.codec import Codec, codec_class
from bison_jax.config import Config
from bison_jax.data.examples import Example, chat_parts_of, references, sample_of
from bison_jax.inference.assembly import assemble, read_network
from bison_jax.inference.saved_model import SavedModel
from bison_jax.models import hub
from bison_jax.records.values import parse_record
from bison_jax.settings import Settings
from bison_jax.text import fit, pieces, privacy
from bison_jax.text.codes import token_of
from bison_jax.training.start import backbone_name, effective_settings, start_folder

FEW_SOURCES = 1500
_SAMPLE_ROWS = 1000
_SPECIAL_TOKENS_PER_TEXT = 2


class TextFacts:
    """These facts are of the texts as they are written, in a sample of the rows."""

    def __init__(self, rows: Sequence[Example]) -> None:
        self._rows = rows
        sample = sample_of(rows, _SAMPLE_ROWS)
        self.sources = [row.source for row in sample]
        self.targets = references(sample)
        self.chat_parts = chat_parts_of(rows)

    @cached_property
    def rows_to_fit(self) -> list[Example]:
        """Returns the rows that a codec learns from, which are from the whole file."""
        numbers = privacy.source_numbers(row.source for row in self._rows)
        return privacy.one_per_source(self._rows, numbers)

    @property
    def source_count(self) -> int:
        return len(self.rows_to_fit)

    @cached_property
    def median_target_characters(self) -> float:
        return statistics.median(len(target) for target in self.targets)

    @cached_property
    def long_characters(self) -> float:
        """Returns the length that both sides of 95% of the pairs stay within."""
        pairs = zip(self.sources, self.targets, strict=True)
        return float(np.percentile([max(len(source), len(target)) for source, target in pairs], 95))

    @cached_property
    def median_source_words(self) -> float:
        return statistics.median(len(source.split()) for source in self.sources)

    @cached_property
    def median_target_words(self) -> float:
        """Counts only words of letters, so that numbers and markup make no sentence."""
        counts = [sum(word.isalpha() for word in target.split()) for target in self.targets]
        return statistics.median(counts)

    @cached_property
    def distinct_target_share(self) -> float:
        return len(set(self.targets)) / len(self.targets)

    @cached_property
    def record_share(self) -> float:
        """Returns the share of records among the targets that are not empty."""
        whole_rows = self._rows[:: math.ceil(len(self._rows) / _SAMPLE_ROWS)]
        targets = [row.target for row in whole_rows if row.target]
        return sum(parse_record(target) is not None for target in targets) / max(len(targets), 1)

    @cached_property
    def are_of_few_symbols(self) -> bool:
        return pieces.are_of_few_symbols([*self.sources, *self.targets])

    @cached_property
    def targets_have_fixed_places(self) -> bool:
        """Tells whether each target is as long as its source, or as all the other targets."""
        source_lengths = [len(source) for source in self.sources]
        lengths = [len(target) for target in self.targets]
        return lengths == source_lengths or len(set(lengths)) == 1

    @cached_property
    def targets_are_edits(self) -> bool:
        return pieces.are_edits(self.sources, self.targets)


class TokenFacts:
    """These facts are of the texts in one codec's tokens."""

    def __init__(self, rows: Sequence[Example], texts: TextFacts, unfitted: Codec) -> None:
        self._rows = rows
        self._texts = texts
        self._unfitted = unfitted

    @cached_property
    def is_english(self) -> bool:
        # The keys and signs of records are never written, so they say nothing of the language.
        targets = [] if self._unfitted.settings.records else self._texts.targets
        texts = self._texts.sources + targets
        return fit.measure(self._unfitted.tokenizer, texts).is_english

    @cached_property
    def uncopied_share(self) -> float:
        """Returns the share of the targets' word pieces that their own sources lack."""
        sources = self._unfitted.tokenizer.encode(self._texts.sources)
        targets = self._unfitted.tokenizer.encode(self._texts.targets)
        return _count_uncopied(sources, targets) / max(sum(len(ids) for ids in targets), 1)

    @cached_property
    def uncopied_per_target(self) -> float:
        """Returns how many of a target's tokens its source lacks, on average."""
        sources, targets = self._encoded_sample
        field_tokens = self._codec.field_tokens
        targets = [[code for code in codes if code not in field_tokens] for codes in targets]
        return _count_uncopied(sources, targets) / len(targets)

    @cached_property
    def phrase_saving(self) -> float:
        """Returns the share of the targets' tokens that the codec's phrases save."""
        return self._codec.phrase_saving(self._rows)

    @property
    def mean_lengths(self) -> tuple[float, float]:
        """Returns the mean number of tokens in a source and in a target."""
        source, target = self._sample_lengths.mean(axis=0)
        return source, target

    @property
    def long_length(self) -> float:
        """Returns the number of tokens that both sides of 95% of the pairs stay within."""
        return float(np.percentile(self._sample_lengths.max(axis=1), 95))

    def target_length_at(self, percentage: float) -> int:
        """Returns the number of tokens that this percentage of all the targets stay within."""
        return int(np.percentile(self._all_target_lengths, percentage, method="higher"))

    @cached_property
    def _codec(self) -> Codec:
        return self._unfitted.fit(self._texts.rows_to_fit)

    @cached_property
    def _encoded_sample(self) -> tuple[list[list[int]], list[list[int]]]:
        sources = self._codec.source_tokens(self._texts.sources)
        targets = self._codec.target_tokens(self._texts.sources, self._texts.targets)
        return sources, targets

    @cached_property
    def _sample_lengths(self) -> np.ndarray:
        """Returns the lengths [rows, 2] of the sources and targets, with their special tokens."""
        pairs = zip(*self._encoded_sample, strict=True)
        lengths = np.array([(len(source), len(target)) for source, target in pairs])
        # The sample has only the start of a long text, so its length is scaled up by characters.
        whole_rows = self._rows[:: math.ceil(len(self._rows) / _SAMPLE_ROWS)]
        scales = _characters(whole_rows) / _characters(sample_of(self._rows, _SAMPLE_ROWS))
        return lengths * scales + _SPECIAL_TOKENS_PER_TEXT

    @cached_property
    def _all_target_lengths(self) -> list[int]:
        lengths = []
        for start in range(0, len(self._rows), _SAMPLE_ROWS):
            rows = list(self._rows[start : start + _SAMPLE_ROWS])
            sources = [row.source for row in rows]
            targets = [self._codec.clipped(text, is_target=True) for text in references(rows)]
            lengths += [len(ids) for ids in self._codec.encode_targets(sources, targets)]
        return lengths


class EncoderFacts(NamedTuple):
    width: int
    layers: int
    positions: int
    commit: str | None  # on the hub. A local folder or a parent has none.


@dataclass(frozen=True)
class Profile:
    rows: int  # for training
    held_out: Mapping[str, int]  # the examples to score, by split
    texts: TextFacts
    # These two give the facts for the encoder that a config names.
    tokens: Callable[[Config], TokenFacts]
    encoder: Callable[[Config], EncoderFacts]

    @property
    def source_count(self) -> int:
        """Returns how many distinct sources there are, in all splits."""
        return self.texts.source_count + sum(self.held_out.values())

    @property
    def has_few_sources(self) -> bool:
        """Tells whether the training file is so small that a twentieth of it is no dev set."""
        return self.texts.source_count < FEW_SOURCES

    def training_rows(self, config: Config) -> int:
        """Returns about how many rows the model trains on. With folds, those are all."""
        if not config.train.folds:
            return self.rows
        return round(self.rows * self.source_count / self.texts.source_count)


def measure(
    rows: Sequence[Example], held_out: Mapping[str, int], parent: SavedModel | None
) -> Profile:
    """Returns the profile of these training rows. A parent's tokeniser is the one to measure by."""
    texts = TextFacts(rows)
    encoders = _Encoders(rows, texts, parent)
    return Profile(len(rows), held_out, texts, encoders.token_facts, encoders.encoder_facts)


class _Encoders:
    """This opens the encoders that the rules ask about, and remembers what it has measured."""

    def __init__(
        self, rows: Sequence[Example], texts: TextFacts, parent: SavedModel | None
    ) -> None:
        self._rows = rows
        self._texts = texts
        self._parent = parent
        self._folders: dict[tuple[str, str | None], epath.Path] = {}
        self._codecs: dict[tuple[epath.Path, type[Codec]], Codec] = {}
        self._token_facts: dict[tuple[epath.Path, Settings], TokenFacts] = {}

    def encoder_facts(self, config: Config) -> EncoderFacts:
        folder = self._folder(config)
        sizes = read_network(folder, Settings.from_config(config), config.model).config
        commit = None if self._parent else hub.commit_of(backbone_name(config.model), folder)
        return EncoderFacts(sizes.width, sizes.layers, sizes.positions, commit)

    def token_facts(self, config: Config) -> TokenFacts:
        settings = replace(effective_settings(config), slot_layers=None)  # They change no token.
        key = (self._folder(config), settings)
        if key not in self._token_facts:
            codec = replace(self._codec(config), settings=settings)
            self._token_facts[key] = TokenFacts(self._rows, self._texts, codec)
        return self._token_facts[key]

    def _codec(self, config: Config) -> Codec:
        folder = self._folder(config)
        key = (folder, codec_class(effective_settings(config)))
        if key not in self._codecs:
            is_trained = self._parent is not None
            self._codecs[key] = assemble(
                folder, Settings.from_config(config), config.model, is_trained
            ).codec
        return self._codecs[key]

    def _folder(self, config: Config) -> epath.Path:
        key = (config.model.name, config.model.revision)
        if key not in self._folders:
            self._folders[key] = start_folder(config, self._parent)
        return self._folders[key]


def _count_uncopied(sources: Sequence[list[int]], targets: Sequence[list[int]]) -> int:
    count = 0
    for source, target in zip(sources, targets, strict=True):
        in_source = {token_of(code) for code in source}
        count += sum(token_of(code) not in in_source for code in target)
    return count


def _characters(rows: Sequence[Example]) -> np.ndarray:
    """Returns the characters [rows, 2] of each source and target, but at least one."""
    return np.array([(len(row.source), len(row.target or "")) for row in rows]).clip(1)
