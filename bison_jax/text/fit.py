"""Whether a tokeniser suits a text, and which backbone would if it does not."""

from collections.abc import Sequence
from typing import NamedTuple

from bison_jax.text.tokenizer import Tokenizer

# English through bert-base-uncased takes 1.0 to 1.3 tokens a word, and German above 2.
_MOST_TOKENS_A_WORD = 1.8
_MOST_UNKNOWN = 0.01  # of the tokens
_MOST_STRIPPED = 0.05  # of the distinct words
_MULTILINGUAL_SIZE = 100_000


class Fit(NamedTuple):
    faults: list[str]
    is_english: bool  # as far as an English tokeniser tells


def of(tokenizer: Tokenizer, texts: Sequence[str]) -> Fit:
    encoded = tokenizer.encode(texts)
    words = [word for text in tokenizer.words(texts) for word in text]
    letters = [word for word in words if word.key.isalpha()]
    tokens = sum(map(len, tokenizer.encode([word.text for word in letters[:20_000]])))
    tokens_a_word = tokens / max(min(len(letters), 20_000), 1)
    unknown = sum(ids.count(tokenizer.unknown) for ids in encoded) / max(sum(map(len, encoded)), 1)
    distinct = {word.text.lower(): word.key.lower() for word in letters}
    stripped = sum(text != key for text, key in distinct.items()) / max(len(distinct), 1)
    faults = [
        fault
        for fault, is_so in (
            (f"{unknown:.1%} of its tokens are unknown", unknown > _MOST_UNKNOWN),
            (f"{stripped:.0%} of its distinct words lose accents", stripped > _MOST_STRIPPED),
            (f"a word takes {tokens_a_word:.1f} tokens", tokens_a_word > _MOST_TOKENS_A_WORD),
        )
        if is_so
    ]
    plain = sum(word.text.isascii() for word in letters) >= (1 - _MOST_STRIPPED) * len(letters)
    return Fit(
        faults, plain and stripped <= _MOST_STRIPPED and tokens_a_word <= _MOST_TOKENS_A_WORD
    )


def complaint(tokenizer: Tokenizer, texts: Sequence[str]) -> str | None:
    """A warning, unless the texts survive the tokeniser."""
    faults, is_english = of(tokenizer, texts)
    if not faults:
        return None
    # English that has symbols needs only bytes. XLM-R has fewer tokens a word than multilingual
    # BERT in most languages, and keeps emoji.
    better = (
        f"--config.model.name=FacebookAI/{'roberta-base' if is_english else 'xlm-roberta-base'}"
    )
    if tokenizer.size > _MULTILINGUAL_SIZE:
        better = "a model that was pretrained on this kind of text"
    return f"The backbone's tokeniser does not suit this text: {'; '.join(faults)}. Try {better}."
