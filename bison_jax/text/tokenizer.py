"""This module wraps a backbone's tokeniser, and cuts sources and targets to their limits."""

import copy
import functools
import itertools
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from bison_jax.errors import UserError
from bison_jax.text import marks, tokenizer_files
from bison_jax.text.codes import token_of
from bison_jax.text.words import CONTINUATION, Word, split_words, word_keys

_NO_MARKS = 2**31  # A tokeniser without marks has this `first_mark`, which no token reaches.
_ABSENT_TOKEN = 2**30  # This id is past any vocabulary.

# Tokenisers other than WordPiece put one of these before a piece that follows a space.
_BYTE_LEVEL_SPACE = "\u0120"
_SENTENCEPIECE_SPACE = "\u2581"

_REPLACEMENT_CHARACTER = "\ufffd"  # The tokenizers library writes it for a part of a character.
_END_OF_EXPORTED_CHARACTERS = 0x30000  # This takes in the first three planes of Unicode.

# A token, with the offsets in its text at which it starts and ends.
LocatedToken = tuple[int, int, int]


def _byte_level_alphabet() -> str:
    """Returns the visible character by which a byte-level vocabulary writes each of the 256 bytes.

    A byte that is visible stands for itself. The others take the characters from U+0100 on.
    """
    stand_ins = itertools.count(0x100)
    alphabet = []
    for byte in range(256):
        is_visible = chr(byte).isprintable() and byte != ord(" ")
        alphabet.append(chr(byte if is_visible else next(stand_ins)))
    return "".join(alphabet)


_BYTE_ALPHABET = _byte_level_alphabet()
_BYTE_OF_CHARACTER = {character: byte for byte, character in enumerate(_BYTE_ALPHABET)}


class SpecialTokens(NamedTuple):
    cls: int
    sep: int  # closes the source, and the output
    mask: int  # the placeholder
    pad: int


class Encoded(NamedTuple):
    """These are the tokens of a source or a target, within its limit and with special tokens."""

    ids: list[int]
    was_cut: bool


class Tokenizer:
    """A tokeniser turns texts into a backbone's tokens.

    Nothing in it changes once it is made, so threads can share one.

    Args:
        folder: The backbone's folder, or a trained model's.
        usual_class: The class of transformers that reads a bare vocabulary, if no file names one.
        has_only_eos: Whether its only special token is the end of a text, as in GPT-2.
    """

    def __init__(
        self, folder: epath.Path, usual_class: str = "BertTokenizer", has_only_eos: bool = False
    ) -> None:
        self._backend, self._special_pieces = tokenizer_files.load(folder, usual_class)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.encode_special_tokens = True  # A "[SEP]" that the user typed is text.

        self.size: int = self._backend.get_vocab_size()
        self.special = self._special_tokens(folder, has_only_eos)
        # The unknown token is None where bytes can spell anything.
        self.unknown: Any = _ABSENT_TOKEN if has_only_eos else self._token_in_role("unk")
        self.first_mark = _NO_MARKS
        self.phrases: Sequence[bytes] = ()  # their texts, each with the space before it
        self._spellings: list[bytes] = []  # until they are asked for

        algorithm = type(self._backend.model).__name__
        normalizer = self._backend.normalizer
        self.keeps_spelling = algorithm != "WordPiece"  # Its tokens hold spaces, case and accents.
        self.is_uncased = bool(normalizer) and "A" not in normalizer.normalize_str("A")
        self._is_byte_level = "ByteLevel" in repr(self._backend.pre_tokenizer)

        # SentencePiece would still find a typed "</s>", as a piece of its vocabulary.
        self._letters_of_special: dict[int, list[int]] = {}
        if algorithm == "Unigram":
            self._letters_of_special = {token: self._in_letters(token) for token in self.special}

    def _token_in_role(self, role: str) -> Any:
        """Returns the id of the special token in a role such as "sep", or None."""
        piece = self._special_pieces[role]
        return self._backend.token_to_id(piece) if piece else None

    def _special_tokens(self, folder: epath.Path, has_only_eos: bool) -> SpecialTokens:
        if has_only_eos:
            end = self._token_in_role("eos")
            # Slots that are still covered are marked by an id past the vocabulary.
            special = SpecialTokens(cls=end, sep=end, mask=_ABSENT_TOKEN, pad=_ABSENT_TOKEN)
        else:
            special = SpecialTokens._make(map(self._token_in_role, SpecialTokens._fields))
        for role, token in special._asdict().items():
            if token is None:
                raise UserError(f"The tokeniser in {folder} has no {role}_token. Name one in it.")
        return special

    def _in_letters(self, token: int) -> list[int]:
        """Returns a token for each character of this token's piece."""
        (piece,) = self.pieces([token])
        return [self._backend.token_to_id(letter) or self.unknown for letter in piece]

    def with_marks(self, first_mark: int, phrases: Sequence[bytes] = ()) -> "Tokenizer":
        """Returns a copy that knows the marks from `first_mark` on, and the phrases after them."""
        marked = copy.copy(self)
        marked.first_mark = first_mark
        marked.phrases = phrases
        return marked

    @property
    def first_phrase(self) -> int:
        return self.first_mark + marks.COUNT

    # From text to tokens.

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's tokens, uncut and without special tokens."""
        encodings = self._backend.encode_batch_fast(list(texts), add_special_tokens=False)
        if self._letters_of_special:
            return [self._with_special_in_letters(encoding.ids) for encoding in encodings]
        return [encoding.ids for encoding in encodings]

    def _with_special_in_letters(self, token_ids: list[int]) -> list[int]:
        replaced = []
        for token in token_ids:
            replaced.extend(self._letters_of_special.get(token, [token]))
        return replaced

    def located(self, texts: Sequence[str]) -> list[list[LocatedToken]]:
        """Returns each text's tokens, with the offsets at which they start and end."""
        located = []
        for encoding in self._backend.encode_batch(list(texts), add_special_tokens=False):
            tokens = zip(encoding.ids, encoding.offsets, strict=True)
            located.append([(token, start, end) for token, (start, end) in tokens])
        return located

    def encode_after_word(self, text: str) -> list[int]:
        """Encodes a text as it stands straight after a word.

        By itself, the text would get the space that SentencePiece puts before every text.
        """
        word, word_and_text, text_alone = self.encode(["a", "a" + text, text])
        if word_and_text[: len(word)] == word:
            return word_and_text[len(word) :]
        return text_alone

    def encode_word(self, word: str) -> list[int]:
        """Encodes a word as it stands after a space."""
        text = f" {word}" if self._is_byte_level else word
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def as_source(self, ids: list[int], limit: int, keep_end: bool) -> Encoded:
        """Returns `[CLS] ids [SEP]` in at most `limit` tokens."""
        room = limit - 2
        body = ids[-room:] if keep_end else ids[:room]
        return Encoded([self.special.cls, *body, self.special.sep], was_cut=len(ids) > room)

    def as_target(self, ids: list[int], limit: int, close_cut: bool) -> Encoded:
        """Returns `ids [SEP]` in at most `limit` tokens.

        A target that fills its limit keeps its [SEP] only if `close_cut`.
        """
        room = limit - 1 if close_cut else limit
        closed = [*ids[:room], self.special.sep]
        return Encoded(closed[:limit], was_cut=len(ids) > room)

    # From tokens to text.

    def pieces(self, token_ids: Sequence[int]) -> list[str]:
        """Returns the tokens as the vocabulary writes them, such as "##ing"."""
        return [self._backend.id_to_token(int(token)) or "" for token in token_ids]

    def spelling(self, token: int) -> bytes:
        """Returns a token's text, without the prefix that says whether it starts a word."""
        piece = self._backend.id_to_token(token) or ""
        if self._is_byte_level and set(piece) <= _BYTE_OF_CHARACTER.keys():
            return bytes(_BYTE_OF_CHARACTER[character] for character in piece).removeprefix(b" ")
        if self.keeps_spelling:
            return piece.removeprefix(_SENTENCEPIECE_SPACE).encode()
        return (piece.removeprefix(CONTINUATION) or piece).encode()

    @property
    def spellings(self) -> list[bytes]:
        """Lists the `spelling` of every token. The copies of a tokeniser share the list."""
        if not self._spellings:
            self._spellings[:] = [self.spelling(token) for token in range(self.size)]
        return self._spellings

    def raw_text(self, token_ids: list[int]) -> str:
        """Decodes tokens as the tokenizers library does, which knows no marks or phrases.

        Bytes that make no character are left out.
        """
        text = str(self._backend.decode(token_ids, skip_special_tokens=False))
        return text.replace(_REPLACEMENT_CHARACTER, "")

    def labels(self, token_ids: Sequence[int]) -> list[str]:
        """Returns tokens or codes for a person to read."""
        return [self._label(token_of(int(code))) for code in token_ids]

    def _label(self, token: int) -> str:
        if token >= self.first_phrase:
            phrase = self.phrases[token - self.first_phrase]
            return phrase.decode(errors="backslashreplace").strip(" ")
        if token >= self.first_mark:
            return marks.label(token - self.first_mark)
        if self.keeps_spelling:
            return self.spelling(token).decode(errors="backslashreplace").strip()
        return self.pieces([token])[0]

    # Words.

    @functools.cached_property
    def continuations(self) -> np.ndarray:
        """This array of shape [V] is true for the tokens that go on with the word before them."""
        return np.array([self._continues_word(piece) for piece in self.pieces(range(self.size))])

    def _continues_word(self, piece: str) -> bool:
        if self.keeps_spelling:
            first = piece[:1]
            return first.isalnum() and first not in (_BYTE_LEVEL_SPACE, _SENTENCEPIECE_SPACE)
        return piece.startswith(CONTINUATION) and piece != CONTINUATION

    def word_starts(self, token_ids: Sequence[int]) -> list[int]:
        """Returns the index of each word's first token."""
        continuations = self.continuations
        return [i for i, token in enumerate(token_ids) if i == 0 or not continuations[token]]

    def words(self, texts: Sequence[str]) -> list[list[Word]]:
        """Returns each text's words, as the model has them and as they were written."""
        if self.keeps_spelling:
            return [split_words(text) for text in texts]
        encodings = self._backend.encode_batch(list(texts), add_special_tokens=False)
        return [
            self._wordpiece_words(text, encoding)
            for text, encoding in zip(texts, encodings, strict=True)
        ]

    def _wordpiece_words(self, text: str, encoding: Any) -> list[Word]:
        ids = encoding.ids
        offsets = encoding.offsets
        starts = self.word_starts(ids)
        keys = word_keys(encoding.tokens, starts)
        bounds = itertools.pairwise([*starts, len(ids)])

        words = []
        for key, (first_token, end_token) in zip(keys, bounds, strict=True):
            start = offsets[first_token][0]
            end = offsets[end_token - 1][1]
            # An accent that is stripped has no offset, so a word's last one has to be taken in
            # here. A model with marks writes it in bytes instead.
            if self.first_mark == _NO_MARKS:
                next_word_start = offsets[end_token][0] if end_token < len(ids) else len(text)
                while end < next_word_start and _is_accent(text[end]):
                    end += 1
            written = key if ids[first_token] == self.unknown else text[start:end]
            is_spaced = text[start - 1 : start].isspace()
            words.append(Word(key, written or key, is_spaced))
        return words

    # Files.

    def save(self, folder: epath.Path) -> None:
        tokenizer_files.save(self._backend, self._special_pieces, folder)

    def portable(self) -> tuple[str, dict[str, Any]]:
        """Returns its tokenizer.json, and what else a program needs to do as `spelling` does."""
        return self._backend.to_str(), {
            "normalised": self._normalisation_table(),
            "byte_letters": _BYTE_ALPHABET if self._is_byte_level else None,
            "piece_mark": _SENTENCEPIECE_SPACE if self.keeps_spelling else CONTINUATION,
            "is_uncased": self.is_uncased,
        }

    def _normalisation_table(self) -> dict[str, str] | None:
        """Returns the characters that a precompiled normaliser changes, if it has such a one.

        JavaScript's library only guesses at what such a normaliser does.
        """
        normalizer = self._backend.normalizer
        if "Precompiled" not in repr(normalizer):
            return None
        table = {}
        for character in map(chr, range(_END_OF_EXPORTED_CHARACTERS)):
            if unicodedata.category(character) == "Cs":  # A surrogate is no whole character.
                continue
            normalised = normalizer.normalize_str(character)
            if normalised != character:
                table[character] = normalised
        return table


def _is_accent(character: str) -> bool:
    return unicodedata.category(character) == "Mn"


def basic_tokens(texts: Sequence[str]) -> list[str]:
    """Returns each text as uncased BERT's whole words, joined by spaces.

    "It's a Café!" gives "it ' s a cafe !".
    """
    backend = _uncased_bert()
    normalize = backend.normalizer.normalize_str
    split = backend.pre_tokenizer.pre_tokenize_str
    return [" ".join(word for word, _ in split(normalize(text))) for text in texts]


@functools.cache
def _uncased_bert() -> Any:
    transformers = tokenizer_files.import_transformers()
    return transformers.BertTokenizer(do_lower_case=True).backend_tokenizer
