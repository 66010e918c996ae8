"""Source and target in one code, which holds case and spacing and reads back by itself."""

import functools
from collections.abc import Mapping, Sequence

from bison_jax.codec.base import Codec
from bison_jax.settings import Settings
from bison_jax.text import marks, template
from bison_jax.text.codes import token_of
from bison_jax.text.forms import Forms
from bison_jax.text.spelling import Word


class Formed(Codec):
    needs_marks = has_forms = True

    @staticmethod
    def suits(settings: Settings) -> bool:
        return settings.exact_text and not settings.marks

    @functools.cached_property
    def forms(self) -> Forms:
        return Forms(self.tokenizer)

    def source_tokens(self, texts: Sequence[str]) -> list[list[int]]:
        if self.task.field_labels:  # Their layout is fixed, so it tells nothing.
            return super().source_tokens(texts)
        return list(map(self.forms.encode, texts))

    def token_count(self, text: str) -> int:
        return len(self.source_tokens([text])[0])

    def located(self, source: str) -> list[tuple[int, int, int]]:
        return super().located(source) if self.task.field_labels else self.forms.located(source)

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        encoded = list(map(self.forms.encode, targets))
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
        return template.in_forms(text, self.forms.encode_part, self.special.mask)

    @property
    def always_in_head(self) -> set[int]:
        first = self.tokenizer.first_mark
        return {self.special.sep, *range(first, first + marks.BYTES)}

    @functools.cached_property
    def banned(self) -> tuple[int, ...]:
        """Bytes spell what is unknown, and the other marks are not for this code."""
        unused = {
            self.tokenizer.unknown,
            *range(self.tokenizer.first_mark + marks.BYTES, self.size),
        }
        return tuple(sorted({*super().banned, *unused} - {None}))
