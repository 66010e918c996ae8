"""This module tells whether a tokeniser suits some texts, and which backbone would if not."""

from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.text.tokenizer import Tokenizer
from bison_jax.text.words import Word

# English through bert-base-uncased takes 1.0 to 1.3 tokens a word, and German above 2.
_MAX_TOKENS_PER_WORD = 1.8
_MAX_UNKNOWN_SHARE = 0.01  # of the tokens
_MAX_ACCENTED_SHARE = 0.05  # of the words
_MAX_SAMPLED_WORDS = 20_000
_MAX_MONOLINGUAL_VOCABULARY = 100_000  # A tokeniser with more tokens is multilingual already.


class TokenizerFit(NamedTuple):
    faults: list[str]  # each as a clause of a warning
    is_english: bool  # as far as an English tokeniser tells


def measure(tokenizer: Tokenizer, texts: Sequence[str]) -> TokenizerFit:
    """Measures how well the texts survive the tokeniser."""
    words: list[Word] = []
    for words_of_text in tokenizer.words(texts):
        words.extend(word for word in words_of_text if word.key.isalpha())
    unknown_share = _unknown_share(tokenizer, texts)
    stripped_share = _stripped_share(words)
    tokens_per_word = _tokens_per_word(tokenizer, words[:_MAX_SAMPLED_WORDS])

    faults = []
    if unknown_share > _MAX_UNKNOWN_SHARE:
        faults.append(f"{unknown_share:.1%} of its tokens are unknown")
    if stripped_share > _MAX_ACCENTED_SHARE:
        faults.append(f"{stripped_share:.0%} of its distinct words lose accents")
    if tokens_per_word > _MAX_TOKENS_PER_WORD:
        faults.append(f"a word takes {tokens_per_word:.1f} tokens")

    ascii_count = sum(word.text.isascii() for word in words)
    is_english = (
        ascii_count >= (1 - _MAX_ACCENTED_SHARE) * len(words)
        and stripped_share <= _MAX_ACCENTED_SHARE
        and tokens_per_word <= _MAX_TOKENS_PER_WORD
    )
    return TokenizerFit(faults, is_english)


def complaint(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """Returns a warning that names a better backbone, or None if the tokeniser suits the texts."""
    faults, is_english = measure(tokenizer, texts)
    if not faults:
        return None
    if tokenizer.size > _MAX_MONOLINGUAL_VOCABULARY:
        better = "a model that was pretrained on this kind of text"
    elif is_english:
        # English that has symbols needs only bytes.
        better = "--config.model.name=FacebookAI/roberta-base"
    else:
        # XLM-R has fewer tokens a word than multilingual BERT in most languages, and keeps emoji.
        better = "--config.model.name=FacebookAI/xlm-roberta-base"
    return f"The backbone's tokeniser does not suit this text: {'; '.join(faults)}. Try {better}."


def _unknown_share(tokenizer: Tokenizer, texts: Sequence[str]) -> float:
    encoded = tokenizer.encode(texts)
    unknown_count = sum(ids.count(tokenizer.unknown) for ids in encoded)
    token_count = sum(len(ids) for ids in encoded)
    return unknown_count / max(token_count, 1)


def _stripped_share(words: list[Word]) -> float:
    """Returns the share of the distinct words that lose more than their case."""
    key_by_text = {word.text.lower(): word.key.lower() for word in words}
    stripped_count = sum(text != key for text, key in key_by_text.items())
    return stripped_count / max(len(key_by_text), 1)


def _tokens_per_word(tokenizer: Tokenizer, words: list[Word]) -> float:
    encoded = tokenizer.encode([word.text for word in words])
    return sum(len(ids) for ids in encoded) / max(len(words), 1)
