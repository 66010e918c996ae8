"""A backbone's tokeniser, and the cutting of sources and targets to their limits."""

import functools
import os
import re
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from etils import epath

from bison_jax.errors import UserError, first_line

_CONTRACTION = re.compile(r"(?<=\w) (['\u2019]) (s|t|d|m|re|ve|ll)\b")


class SpecialTokens(NamedTuple):
    cls: int
    sep: int  # closes the source, and the output
    mask: int  # the placeholder
    pad: int


class Encoded(NamedTuple):
    ids: list[int]
    was_cut: bool


class Tokenizer:
    def __init__(self, folder: epath.Path) -> None:
        # Without this check transformers builds a tokeniser that knows no word.
        if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.txt")):
            raise UserError(f"{folder} has no tokenizer.json or vocab.txt. Add the model's own.")
        try:
            self._tokenizer = _transformers().BertTokenizer.from_pretrained(os.fspath(folder))
        except Exception as error:  # The tokenizers library raises the base class.
            raise UserError(
                f"Cannot read the tokeniser in {folder}: {first_line(error)}. Copy it again."
            ) from error
        ids = (getattr(self._tokenizer, f"{name}_token_id") for name in SpecialTokens._fields)
        self.special = SpecialTokens(*ids)
        self.size = len(self._tokenizer)

    def encode_sources(self, texts: Sequence[str], limit: int, keep_end: bool) -> list[Encoded]:
        """`[CLS] text [SEP]` in at most `limit` tokens."""
        room = limit - 2
        kept = slice(-room, None) if keep_end else slice(room)
        return [
            Encoded([self.special.cls, *ids[kept], self.special.sep], len(ids) > room)
            for ids in self._encode(texts)
        ]

    def encode_targets(self, texts: Sequence[str], limit: int, close_cut: bool) -> list[Encoded]:
        """`text [SEP]` in at most `limit` tokens. A cut text keeps its [SEP] if `close_cut`."""
        room = limit - 1 if close_cut else limit
        return [
            Encoded([*ids[:room], self.special.sep][:limit], len(ids) > room)
            for ids in self._encode(texts)
        ]

    def decode(self, token_ids: Sequence[int]) -> str:
        """Readable text: word pieces, closing punctuation and contractions are joined up."""
        text = self._tokenizer.decode(list(token_ids)).removeprefix("##")
        return _CONTRACTION.sub(r"\1\2", text)

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        return list(self._tokenizer.convert_ids_to_tokens(list(token_ids)))

    def save(self, folder: epath.Path) -> None:
        try:
            self._tokenizer.save_pretrained(os.fspath(folder))
        except Exception as error:  # as above, also for a full disk
            raise OSError(first_line(error)) from error

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        if not texts:
            return []
        # With split_special_tokens, a "[SEP]" that the user typed is ordinary text.
        encoded = self._tokenizer(
            list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return list(encoded["input_ids"])


def basic_tokens(texts: Sequence[str]) -> list[str]:
    """Each text as uncased BERT's words, joined by spaces: lower case, no accents, no pieces."""
    backend = _transformers().BertTokenizer(do_lower_case=True).backend_tokenizer
    normalize, split = backend.normalizer.normalize_str, backend.pre_tokenizer.pre_tokenize_str
    return [" ".join(word for word, _ in split(normalize(text))) for text in texts]


@functools.cache
def _transformers() -> ModuleType:
    """Imported late, since it takes seconds, and without its advice to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers
