"""A backbone's tokeniser, and the cutting of sources and targets to their limits."""

import bisect
import collections
import copy
import functools
import itertools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax.errors import UserError
from bison_jax.text import marks, tokenizer_files, unknown
from bison_jax.text.codes import token_of
from bison_jax.text.spelling import Speller, Spelling, Word

NO_MARKS = 2**31  # as the id of the first
_CONTINUATION = "##"  # WordPiece marks the pieces within a word,
_SPACES = ("\u0120", "\u2581")  # and the others those after a space.
_WORD = re.compile(r"[\u2e80-\u9fff]|[^\W\u2e80-\u9fff]+|\S")
# A byte-level vocabulary has a visible character for each byte: itself, or one from U+0100 on.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE}
_BYTE_OF |= {chr(256 + i): byte for i, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))}


class SpecialTokens(NamedTuple):
    cls: int
    sep: int  # closes the source, and the output
    mask: int  # the placeholder
    pad: int


class Encoded(NamedTuple):
    ids: list[int]
    was_cut: bool


class Tokenizer:
    """Nothing in it changes once it is made, so threads can share one."""

    def __init__(
        self, folder: epath.Path, usual_class: str = "BertTokenizer", has_only_eos: bool = False
    ) -> None:
        self._backend, roles, self.save = tokenizer_files.opened(folder, usual_class)
        self.size: int = self._backend.get_vocab_size()
        self.first_mark = NO_MARKS
        self.phrases: Sequence[bytes] = ()  # their texts, each with the space before it
        ids: list[Any] = [roles[name] for name in SpecialTokens._fields]
        self.unknown: Any = roles["unk"]  # None where bytes can spell anything
        if has_only_eos:
            # As GPT-2. Slots that are still open are marked by an id past the vocabulary.
            end, nothing = roles["eos"], 2**30
            ids, self.unknown = [end, end, nothing, nothing], nothing
        if None in ids:
            lacking = SpecialTokens._fields[ids.index(None)]
            raise UserError(f"The tokeniser in {folder} has no {lacking}_token. Name one in it.")
        self.special = SpecialTokens(*ids)
        model = type(self._backend.model).__name__
        self.keeps_spelling = model != "WordPiece"  # spaces, case and accents are in its tokens
        self._is_byte_level = "ByteLevel" in repr(self._backend.pre_tokenizer)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # A "[SEP]" that the user typed is text.
        normalizer = self._backend.normalizer
        self.is_uncased = bool(normalizer) and "A" not in normalizer.normalize_str("A")
        # SentencePiece would find "</s>" even so, as a piece of its vocabulary.
        self._spelled_out = {
            token: [self._backend.token_to_id(letter) or self.unknown for letter in piece]
            for token, piece in zip(ids, self.pieces(ids), strict=True)
            if model == "Unigram"
        }

    def with_marks(self, first_mark: int, phrases: Sequence[bytes] = ()) -> "Tokenizer":
        marked = copy.copy(self)
        marked.first_mark, marked.phrases = first_mark, phrases
        return marked

    @property
    def first_phrase(self) -> int:
        return self.first_mark + marks.COUNT

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Whole, and without special tokens."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        encoded, spelled = [encoding.ids for encoding in encodings], self._spelled_out
        if not spelled:
            return encoded
        return [[part for token in ids for part in spelled.get(token, [token])] for ids in encoded]

    def located(self, texts: Sequence[str]) -> list[list[tuple[int, int, int]]]:
        """Each token, and where in its text it starts and ends."""
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [
            [(token, *span) for token, span in zip(each.ids, each.offsets, strict=True)]
            for each in encodings
        ]

    def encode_after_word(self, text: str) -> list[int]:
        """Without the space that SentencePiece puts before a text."""
        word, both, alone = self.encode(["a", "a" + text, text])
        return both[len(word) :] if both[: len(word)] == word else alone

    def encode_word(self, word: str) -> list[int]:
        """As it is after a space."""
        text = f" {word}" if self._is_byte_level else word
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def spelling(self, token: int) -> bytes:
        """The token's own text, without what marks it as starting a word or going on with one."""
        piece = self._backend.id_to_token(token) or ""
        if self._is_byte_level and _BYTE_OF.keys() >= set(piece):
            return bytes(map(_BYTE_OF.__getitem__, piece)).removeprefix(b" ")
        if self.keeps_spelling:
            return piece.removeprefix(_SPACES[1]).encode()
        return (piece.removeprefix(_CONTINUATION) or piece).encode()

    def portable(self) -> tuple[str, dict[str, Any]]:
        """Its tokenizer.json, and what else a program needs to do as `spelling` does."""
        letters = "".join(sorted(_BYTE_OF, key=_BYTE_OF.__getitem__))
        normalizer, changes = self._backend.normalizer, None
        if "Precompiled" in repr(normalizer):  # JavaScript's library only guesses at such a table.
            known = (x for x in map(chr, range(0x30000)) if unicodedata.category(x) != "Cs")
            changes = {x: new for x in known if (new := normalizer.normalize_str(x)) != x}
        return self._backend.to_str(), {
            "normalised": changes,
            "byte_letters": letters if self._is_byte_level else None,
            "piece_mark": _SPACES[1] if self.keeps_spelling else _CONTINUATION,
            "is_uncased": self.is_uncased,
        }

    def as_source(self, ids: list[int], limit: int, keep_end: bool) -> Encoded:
        """`[CLS] ids [SEP]` in at most `limit` tokens."""
        room = limit - 2
        kept = ids[-room:] if keep_end else ids[:room]
        return Encoded([self.special.cls, *kept, self.special.sep], len(ids) > room)

    def as_target(self, ids: list[int], limit: int, close_cut: bool) -> Encoded:
        """`ids [SEP]` in at most `limit` tokens. One that is cut keeps its [SEP] if `close_cut`."""
        room = limit - 1 if close_cut else limit
        return Encoded([*ids[:room], self.special.sep][:limit], len(ids) > room)

    def words(self, texts: Sequence[str]) -> list[list[Word]]:
        """Each text's words, as the model has them and as they were written."""
        if self.keeps_spelling:
            return [[Word(word, word, True) for word in _WORD.findall(text)] for text in texts]
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [self._words(*pair) for pair in zip(texts, encodings, strict=True)]

    def decode(
        self,
        token_ids: Sequence[int],
        learnt: Spelling,
        source: str = "",
        typed: Mapping[int, Word] = {},  # a template's words, by their first slot
        copies: bool = False,  # whether an unknown token was copied from the source
    ) -> str:
        """Readable text."""
        own, found = marks.split(token_ids, self.first_mark)
        if not self.keeps_spelling:
            starts, before = self.word_starts(own), collections.defaultdict[int, list[int]](list)
            for place, some in found.items():
                before[bisect.bisect_left(starts, place)] += some
            speller = Speller(learnt, self.words([source])[0])
            return marks.applied(self.spelled(own, speller, source, typed, copies), before)
        text = "".join(
            marks.gap(found.get(start, ())) + self.raw_text(own[start:end]).strip()
            for start, end in itertools.pairwise([*sorted({0, *found}), len(own)])
        )
        for word in self._copied_unknowns(own, source).values() if copies else ():
            text = text.replace(word.key, word.text, 1)
        return text

    def raw_text(self, token_ids: list[int]) -> str:
        return str(self._backend.decode(token_ids, skip_special_tokens=False))

    def spelled(
        self,
        token_ids: list[int],
        speller: Speller,
        source: str,
        typed: Mapping[int, Word],
        copies: bool,
    ) -> list[Word]:
        """The words of WordPiece's tokens."""
        typed = {**(self._copied_unknowns(token_ids, source) if copies else {}), **typed}
        starts = self.word_starts(token_ids)
        typed = {number: typed[start] for number, start in enumerate(starts) if start in typed}
        return speller.words(_keys(self.pieces(token_ids), starts), typed)

    def _copied_unknowns(self, token_ids: Sequence[int], source: str) -> dict[int, Word]:
        if self.unknown not in token_ids:
            return {}
        encoding = self._backend.encode(source, add_special_tokens=False)
        (key,) = self.pieces([self.unknown])
        places = unknown.sources_of(token_ids, encoding.ids, self.unknown)
        spans = {own: encoding.offsets[place] for own, place in places.items()}
        return {
            own: Word(key, source[start:end].strip(), start == 0 or source[start - 1].isspace())
            for own, (start, end) in spans.items()
        }

    def word_starts(self, token_ids: Sequence[int]) -> list[int]:
        continues = self.continuations
        return [i for i, token in enumerate(token_ids) if i == 0 or not continues[token]]

    @functools.cached_property
    def continuations(self) -> np.ndarray:
        """[V], true for the tokens that go on with the word before them."""
        pieces = self.pieces(range(self.size))
        if self.keeps_spelling:
            return np.array([piece[:1].isalnum() and piece[0] not in _SPACES for piece in pieces])
        return np.array([piece.startswith(_CONTINUATION) and len(piece) > 2 for piece in pieces])

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        return [self._backend.id_to_token(int(token)) or "" for token in token_ids]

    def labels(self, token_ids: Sequence[int]) -> list[str]:
        """The tokens for a person to read."""
        return [self._label(token_of(int(token))) for token in token_ids]

    def _label(self, token: int) -> str:
        if token >= self.first_phrase:
            return self.phrases[token - self.first_phrase].decode(errors="replace").strip(" ")
        if token >= self.first_mark:
            return marks.label(token - self.first_mark)
        return self.raw_text([token]).strip() if self.keeps_spelling else self.pieces([token])[0]

    def _words(self, text: str, encoding: Any) -> list[Word]:
        ids, offsets = encoding.ids, encoding.offsets
        starts, words = self.word_starts(ids), []
        for key, (first, end) in zip(
            _keys(encoding.tokens, starts), itertools.pairwise([*starts, len(ids)]), strict=True
        ):
            start, stop = offsets[first][0], offsets[end - 1][1]
            # An accent that is stripped has no offset. A model with marks writes it in bytes.
            limit = offsets[end][0] if end < len(ids) else len(text)
            while self.first_mark == NO_MARKS and stop < limit and _is_accent(text[stop]):
                stop += 1
            written = key if ids[first] == self.unknown else text[start:stop]
            words.append(Word(key, written or key, text[start - 1 : start].isspace()))
        return words


def _is_accent(letter: str) -> bool:
    return unicodedata.category(letter) == "Mn"


def _keys(pieces: list[str], starts: list[int]) -> list[str]:
    bare = [piece.removeprefix(_CONTINUATION) or piece for piece in pieces]
    if len(starts) == len(bare):
        return bare
    return ["".join(bare[start:end]) for start, end in itertools.pairwise([*starts, len(bare)])]


def basic_tokens(texts: Sequence[str]) -> list[str]:
    """Each text as uncased BERT's words, joined by spaces: lower case, no accents, no pieces."""
    backend = _uncased_bert()
    normalize, split = backend.normalizer.normalize_str, backend.pre_tokenizer.pre_tokenize_str
    return [" ".join(word for word, _ in split(normalize(text))) for text in texts]


@functools.cache
def _uncased_bert() -> Any:
    return tokenizer_files.transformers().BertTokenizer(do_lower_case=True).backend_tokenizer
