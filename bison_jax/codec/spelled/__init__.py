"""These codecs write the tokeniser's plain tokens, and put their case and spacing back by rule.

- `SpelledCodec`, in this module, has only the rules, so a target may come back spelt otherwise.
- marked.py adds marks wherever the rules would go wrong, which exact.py finds.
- spelling.py learns the rules from the training rows, and speller.py applies them. Both look at
  a word's surroundings through contexts.py.
- detokenize.py turns tokens into text. unknown.py tells it what a copied [UNK] stands for.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from etils import epath

from bison_jax import formats
from bison_jax.codec.base import Codec
from bison_jax.codec.spelled.detokenize import detokenize
from bison_jax.codec.spelled.spelling import Spelling, learn_spelling
from bison_jax.data.examples import Example, references, sample_of
from bison_jax.errors import UserError
from bison_jax.runtime import storage
from bison_jax.text.words import Word

_SAMPLED_ROWS = 20_000
_ROWS_PER_CHUNK = 500  # The words of all long sources would not fit in memory at once.


@dataclass(frozen=True)
class SpelledCodec(Codec):
    """A target is the tokeniser's tokens, and learnt rules make an output readable."""

    spelling: Spelling = field(default_factory=Spelling)

    def target_tokens(self, sources: Sequence[str], targets: Sequence[str]) -> list[list[int]]:
        return self.tokenizer.encode(targets)

    def text_of(self, token_ids: Sequence[int], source: str, typed: Mapping[int, Word]) -> str:
        return detokenize(
            self.tokenizer,
            token_ids,
            self.spelling,
            source,
            typed,
            copies_unknown=self.settings.pointer,
        )

    def fit(self, rows: Sequence[Example]) -> Self:
        if self.tokenizer.keeps_spelling:
            return self
        word_pairs = self._word_pairs(sample_of(rows, _SAMPLED_ROWS))
        return replace(self, spelling=learn_spelling(word_pairs, parent=self.spelling))

    def _word_pairs(self, rows: list[Example]) -> Iterator[tuple[list[Word], list[Word]]]:
        """Yields the words of each row's source and of its target."""
        for start in range(0, len(rows), _ROWS_PER_CHUNK):
            chunk = rows[start : start + _ROWS_PER_CHUNK]
            sources = self.tokenizer.words([row.source for row in chunk])
            targets = self.tokenizer.words(references(chunk))
            yield from zip(sources, targets, strict=True)

    def save(self, folder: epath.Path) -> None:
        storage.write_text(folder / formats.SPELLING_FILE, json.dumps(vars(self.spelling)))

    def restored(self, folder: epath.Path) -> Self:
        with contextlib.suppress(TypeError):  # The file may have other keys than the fields.
            spelling = Spelling(**formats.read_spelling(folder))
            if spelling.is_well_formed():
                return replace(self, spelling=spelling)
        raise UserError(f"{folder / formats.SPELLING_FILE} is damaged. Restore the file.")
