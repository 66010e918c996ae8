"""The tokeniser's own tokens, whose case and spacing are put back by the rules of spelling.py."""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from etils import epath

from bison_jax import formats
from bison_jax.codec.base import Codec
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.errors import UserError
from bison_jax.runtime import storage
from bison_jax.text import spelling
from bison_jax.text.spelling import Spelling, Word

_SAMPLE, _AT_ONCE = 20_000, 500  # pairs. The words of all long sources would not fit in memory.


@dataclass(frozen=True)
class Spelled(Codec):
    learnt: Spelling = field(default_factory=Spelling)

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode(targets)

    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        return self.tokenizer.decode(token_ids, self.learnt, source, typed, self.settings.pointer)

    def fit(self, rows: Sequence[Example]) -> Self:
        if self.tokenizer.keeps_spelling:
            return self
        sample, words = sample_of(rows, _SAMPLE), self.tokenizer.words

        def pairs() -> Iterator[tuple[list[Word], list[Word]]]:
            for start in range(0, len(sample), _AT_ONCE):
                part = sample[start : start + _AT_ONCE]
                sources = words([row.source for row in part])
                yield from zip(sources, words(references(part)), strict=True)

        return replace(self, learnt=spelling.learn(pairs(), self.learnt))

    def save(self, folder: epath.Path) -> None:
        storage.write_text(folder / formats.SPELLING_FILE, json.dumps(vars(self.learnt)))

    def restored(self, folder: epath.Path) -> Self:
        with contextlib.suppress(TypeError):
            if (learnt := Spelling(**formats.read_spelling(folder))).is_well_formed():
                return replace(self, learnt=learnt)
        raise UserError(f"{folder / formats.SPELLING_FILE} is damaged. Restore the file.")
