"""This codec gives each token a form, which holds its case and spacing."""

import contextlib
import functools
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Self

from etils import epath

from bison_jax.codec.base import Codec
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.errors import UserError
from bison_jax.runtime import storage
from bison_jax.settings import Settings
from bison_jax.text import marks, phrases, template
from bison_jax.text.codes import token_of
from bison_jax.text.forms import Forms
from bison_jax.text.tokenizer import LocatedToken
from bison_jax.text.words import Word

_PHRASES_FILE = "phrases.json"

# Phrases are learnt from this many rows, and from this many tokens at the start of each target.
_SAMPLED_ROWS = 2000
_SAMPLED_TOKENS = 100


class FormedCodec(Codec):
    """Sources and targets share one code, which reads back as the same text by itself."""

    needs_marks = True
    has_forms = True

    @staticmethod
    def suits(settings: Settings) -> bool:
        return settings.exact_text and not settings.marks

    @functools.cached_property
    def forms(self) -> Forms:
        return Forms(self.tokenizer, bool(self.settings.letters))

    # Encoding and decoding.

    def source_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if self.task.field_labels:  # Fields have a fixed layout, so forms would tell nothing.
            return super().source_tokens(texts)
        return [self.forms.encode(text) for text in texts]

    def located_tokens(self, source: str) -> list[LocatedToken]:
        if self.task.field_labels:
            return super().located_tokens(source)
        return self.forms.located(source)

    def token_count(self, text: str) -> int:
        return len(self.source_tokens([text])[0])

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        encoded_targets = list(map(self.encode_target, sources, targets))
        if self.vocabulary is None:
            return encoded_targets
        encoded_sources = self._encode_unchecked_sources(sources)
        return [
            self.respelled(source.ids, target_ids)
            for source, target_ids in zip(encoded_sources, encoded_targets, strict=False)
        ]

    def encode_target(self, source: str, target: str) -> list[int]:
        """Returns a target's codes, whether or not the head can write them."""
        return self._substitute_phrases(self.forms.encode(target))

    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        return self.forms.decode(token_ids)

    def template_of(self, text: str) -> template.Template:
        parsed = template.parse_to_codes(text, self.forms.encode_part, self.special.mask)
        return parsed._replace(ids=self._substitute_phrases(parsed.ids))

    # Which tokens can be written.

    def respelled(self, source_ids: Sequence[int], target_ids: list[int]) -> list[int]:
        """Spells in bytes the target's tokens that can be neither written nor copied."""
        unwritable = self.unwritable(source_ids, target_ids)
        if not unwritable:
            return target_ids
        respelt = []
        for code in target_ids:
            if token_of(code) in unwritable:
                respelt.extend(self.forms.in_bytes(code))
            else:
                respelt.append(code)
        return respelt

    @property
    def always_in_head(self) -> set[int]:
        """The vocabulary head always has [SEP], the bytes and the phrases."""
        added_tokens = range(self.tokenizer.first_mark, self.size)
        return {self.special.sep, *added_tokens} - self._unused_marks

    @functools.cached_property
    def banned(self) -> tuple[int, ...]:
        """This codec also bans the marks that it does not use, and [UNK], as bytes spell all."""
        banned = set(super().banned) | self._unused_marks
        if self.tokenizer.unknown is not None:
            banned.add(self.tokenizer.unknown)
        return tuple(sorted(banned))

    @property
    def _unused_marks(self) -> set[int]:
        """These are the marks that are not bytes, which only a model of format 3 uses."""
        return set(range(self.tokenizer.first_mark + marks.BYTES, self.tokenizer.first_phrase))

    # Phrases.

    def fit(self, rows: Sequence[Example]) -> Self:
        """Returns the codec with phrases, if its settings ask for them and it has none yet."""
        if self.phrases or not self.settings.phrases:
            return self
        sample = sample_of(rows, _SAMPLED_ROWS)
        sources = self.source_tokens([row.source for row in sample])
        targets = self._target_starts(sample)
        return self._with_phrases(phrases.learn(sources, targets, self.tokenizer.first_phrase))

    def phrase_saving(self, rows: Sequence[Example]) -> float:
        targets = self._target_starts(sample_of(rows, _SAMPLED_ROWS))
        before = sum(len(codes) for codes in targets)
        after = sum(len(self._substitute_phrases(codes)) for codes in targets)
        return 1 - after / max(before, 1)

    def save(self, folder: epath.Path) -> None:
        if self.phrases:
            storage.write_text(folder / _PHRASES_FILE, json.dumps({"codes": self.phrases}))

    def restored(self, folder: epath.Path) -> Self:
        table_has_phrases = self.size != self.tokenizer.first_phrase
        if not table_has_phrases:
            return self
        path = folder / _PHRASES_FILE
        saved = storage.read_json(path)
        with contextlib.suppress(LookupError, OverflowError, TypeError, ValueError):
            codec = self._with_phrases(saved["codes"])
            if codec.size == self.size:
                return codec
        raise UserError(f"{path} is damaged. Restore the file.")

    def _target_starts(self, rows: list[Example]) -> list[list[int]]:
        """Returns the first codes of each target, without phrases."""
        return [self.forms.encode(text)[:_SAMPLED_TOKENS] for text in references(rows)]

    def _with_phrases(self, runs_of_codes: Iterable[Iterable[int]]) -> Self:
        """Returns the codec with these phrases, and a row in its table for each."""
        new_phrases = tuple(tuple(codes) for codes in runs_of_codes)
        texts = [b"".join(map(self.forms.bytes_of, phrase)) for phrase in new_phrases]
        tokenizer = self.tokenizer.with_marks(self.tokenizer.first_mark, texts)
        size = tokenizer.first_phrase + len(new_phrases)
        return replace(self, phrases=new_phrases, tokenizer=tokenizer, size=size)

    def _substitute_phrases(self, codes: list[int]) -> list[int]:
        return phrases.substitute(codes, self._phrase_prefixes)

    @functools.cached_property
    def _phrase_prefixes(self) -> dict[phrases.Phrase, int | None]:
        return phrases.prefix_table(self.phrases, self.tokenizer.first_phrase)
