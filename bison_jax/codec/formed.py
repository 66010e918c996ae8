"""Source and target in one code, which holds case and spacing and reads back by itself."""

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
from bison_jax.text.spelling import Word

_PHRASES_FILE = "phrases.json"
_SAMPLE, _SAMPLED_TOKENS = 2000, 100  # rows, and of each target


class Formed(Codec):
    needs_marks = has_forms = True

    @staticmethod
    def suits(settings: Settings) -> bool:
        return settings.exact_text and not settings.marks

    @functools.cached_property
    def forms(self) -> Forms:
        return Forms(self.tokenizer, bool(self.settings.letters))

    def fit(self, rows: Sequence[Example]) -> Self:
        """Returns the codec with phrases, if its settings ask for them and it has none yet."""
        if self.phrases or not self.settings.phrases:
            return self
        sample = sample_of(rows, _SAMPLE)
        sources = self.source_tokens([row.source for row in sample])
        learnt = phrases.learn(sources, self._target_starts(sample), self.tokenizer.first_phrase)
        return self._with_phrases(learnt)

    def phrase_saving(self, rows: Sequence[Example]) -> float:
        targets = self._target_starts(sample_of(rows, _SAMPLE))
        before = sum(len(codes) for codes in targets)
        after = sum(len(self._shortened(codes)) for codes in targets)
        return 1 - after / max(before, 1)

    def _target_starts(self, rows: list[Example]) -> list[list[int]]:
        return [self.forms.encode(text)[:_SAMPLED_TOKENS] for text in references(rows)]

    def save(self, folder: epath.Path) -> None:
        if self.phrases:
            storage.write_text(folder / _PHRASES_FILE, json.dumps({"codes": self.phrases}))

    def restored(self, folder: epath.Path) -> Self:
        if self.size == self.tokenizer.first_phrase:
            return self
        saved = storage.read_json(path := folder / _PHRASES_FILE)
        with contextlib.suppress(LookupError, OverflowError, TypeError, ValueError):
            if (codec := self._with_phrases(saved["codes"])).size == self.size:
                return codec
        raise UserError(f"{path} is damaged. Restore the file.")

    def _with_phrases(self, given: Iterable[Iterable[int]]) -> Self:
        found = tuple(map(tuple, given))
        texts = [b"".join(map(self.forms.bytes_of, phrase)) for phrase in found]
        tokenizer = self.tokenizer.with_marks(self.tokenizer.first_mark, texts)
        size = tokenizer.first_phrase + len(found)
        return replace(self, phrases=found, tokenizer=tokenizer, size=size)

    @functools.cached_property
    def _phrase_starts(self) -> dict[phrases.Phrase, int | None]:
        return phrases.starts_of(self.phrases, self.tokenizer.first_phrase)

    def _shortened(self, codes: list[int]) -> list[int]:
        return phrases.shortened(codes, self._phrase_starts)

    def source_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if self.task.field_labels:  # Their layout is fixed, so it tells nothing.
            return super().source_tokens(texts)
        return list(map(self.forms.encode, texts))

    def token_count(self, text: str) -> int:
        return len(self.source_tokens([text])[0])

    def located(self, source: str) -> list[tuple[int, int, int]]:
        return super().located(source) if self.task.field_labels else self.forms.located(source)

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        encoded = [self._shortened(self.forms.encode(text)) for text in targets]
        if self.vocabulary is None:
            return encoded
        read = (
            self.as_source(ids).ids for ids in self.source_tokens([*map(self.clipped, sources)])
        )
        return list(map(self.writable, read, encoded))

    def writable(self, source_ids: Sequence[int], target_ids: list[int]) -> list[int]:
        if not (lacking := self.unwritable(source_ids, target_ids)):
            return target_ids
        spelt = (self.forms.in_bytes(x) if token_of(x) in lacking else [x] for x in target_ids)
        return [code for codes in spelt for code in codes]

    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        return self.forms.decode(token_ids)

    def template_of(self, text: str) -> template.Template:
        found = template.in_forms(text, self.forms.encode_part, self.special.mask)
        return found._replace(ids=self._shortened(found.ids))

    @property
    def always_in_head(self) -> set[int]:
        return {self.special.sep, *range(self.tokenizer.first_mark, self.size)} - self._other_marks

    @property
    def _other_marks(self) -> set[int]:
        return {*range(self.tokenizer.first_mark + marks.BYTES, self.tokenizer.first_phrase)}

    @functools.cached_property
    def banned(self) -> tuple[int, ...]:
        """Bytes spell what is unknown, and the other marks are not for this code."""
        return tuple(sorted({*super().banned, self.tokenizer.unknown, *self._other_marks} - {None}))
