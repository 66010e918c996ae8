"""Chooses the tokens that a cut head has, and the tokens whose embeddings train.

A token that comes with fewer than three sources may be part of a secret. So the head does not list
it, and its embedding stays the backbone's, like that of a token which no row holds.
"""

import collections
import logging
from collections.abc import Iterable

import numpy as np

from bison_jax.codec import Codec
from bison_jax.codec.characters import NO_CHARACTER
from bison_jax.text import privacy
from bison_jax.training.running.corpus import Corpus

_log = logging.getLogger(__name__)

# A head that lacks too many tokens grows by this many of the tokeniser's first tokens.
_SMALLEST_GROWTH = 2**10
_LARGEST_GROWTH = 2**15  # This limit holds only where bytes can spell what the head lacks.
# The share of the target tokens that a head may lack, if bytes can spell them and if not.
_MAX_SPELT_SHARE = 0.02
_MAX_LOST_SHARE = 0.002
# With the character pointer, each of the commonest words of a head brings those nearest to it.
_WORDS_WITH_NEIGHBOURS = 100
_NEIGHBOURS = 30


def rare_tokens(codec: Codec, train: Corpus, source_numbers: np.ndarray) -> np.ndarray:
    """Returns [V] booleans that mark the tokens which the rows of too few sources hold."""

    def tokens_of(row: int) -> list[int]:
        return train.sources.tokens(row) + train.targets.tokens(row)

    common = privacy.safe_to_save(tokens_of, source_numbers)
    return ~np.isin(
        np.arange(codec.size), [*common, *codec.special, *codec.label_tokens, *codec.field_tokens]
    )


def outlying_rows(
    codec: Codec, train: Corpus, is_rare: np.ndarray, source_numbers: np.ndarray
) -> list[int]:
    """Returns the rows of the two sources whose targets have most rare tokens.

    A head does not grow for the sake of so few sources, if bytes can spell their targets.
    """
    if not codec.has_forms:
        return []
    rare_set = set(np.flatnonzero(is_rare).tolist())
    counts = np.zeros(source_numbers.max() + 1, int)
    for row, number in enumerate(source_numbers):
        rare = [token for token in train.targets.tokens(row) if token in rare_set]
        if rare:
            counts[number] += len(codec.uncopied(train.sources.tokens(row), rare))
    outliers = np.argsort(-counts, kind="stable")[: privacy.MIN_SOURCES_TO_SAVE - 1]
    return np.flatnonzero(np.isin(source_numbers, outliers)).tolist()


def head_tokens(
    codec: Codec,
    corpora: dict[str, Corpus],
    is_rare: np.ndarray | None,
    outlying: Iterable[int],
    embeddings: np.ndarray | None,  # If they are given, the head's words bring their neighbours.
) -> set[int]:
    """Returns the tokens of a cut head.

    They are the training targets' tokens that cannot be copied. If `is_rare` is given, the rare
    ones are left out, and the head grows until it lacks only a few. It grows by the tokeniser's
    first tokens, which are its most frequent and tell nothing about the data. What the
    `outlying` training rows lack does not make it grow.
    """
    uncopied: dict[str, collections.Counter[int]] = {}
    for split in ("train", "dev"):
        if split in corpora:
            uncopied[split] = _count_uncopied_tokens(
                codec, corpora[split], range(corpora[split].row_count)
            )

    head = {token for token in uncopied["train"] if is_rare is None or not is_rare[token]}
    if embeddings is not None:
        words = [token for token, _ in uncopied["train"].most_common() if token in head]
        head |= _neighbours(codec, words[:_WORDS_WITH_NEIGHBOURS], embeddings)
    head |= codec.always_in_head
    if is_rare is not None:
        uncopied["train"] -= _count_uncopied_tokens(codec, corpora["train"], outlying)
        growth = _needed_growth(codec, corpora, uncopied, head)
        head.update(range(growth))
    if not codec.task.writes_unknown:
        head.discard(codec.tokenizer.unknown)
    return head


def used_tokens(codec: Codec, train: Corpus) -> np.ndarray | None:
    """Returns the tokens that can get a gradient, or None for all if the head is not cut."""
    if codec.vocabulary is None:
        return None
    always_used = np.array([*codec.vocabulary, *codec.special, *codec.label_tokens])
    used = np.concatenate([always_used, train.sources.distinct(), train.targets.distinct()])
    if codec.has_character_pointer:
        characters = codec.character_tokens[used]
        used = np.concatenate([used, characters[characters != NO_CHARACTER]])
    _log.info(f"Of {codec.size} tokens, the head has {len(codec.vocabulary)}.")
    return np.unique(used)


def _neighbours(codec: Codec, words: list[int], embeddings: np.ndarray) -> set[int]:
    """Returns the tokens whose pretrained embeddings are nearest to those of the words.

    Few rows may have "fourth" and "ninth", but not "sixth". These tell no more than the words do.
    """
    words = [word for word in words if word < codec.tokenizer.size]
    # In float32, another machine might rank them otherwise, and could then not resume the run.
    candidates = embeddings[: min(_LARGEST_GROWTH, codec.tokenizer.size)].astype(np.float64)
    lengths = np.linalg.norm(candidates, axis=1).clip(1e-12)
    nearness = embeddings[words].astype(np.float64) @ candidates.T / lengths
    nearest = np.argsort(-nearness, axis=1, kind="stable")[:, :_NEIGHBOURS]
    return set(nearest.ravel().tolist()) - set(codec.special)


def _count_uncopied_tokens(
    codec: Codec, corpus: Corpus, rows: Iterable[int]
) -> collections.Counter[int]:
    """Counts how often each token is in a target and cannot be copied from the source."""
    counts: collections.Counter[int] = collections.Counter()
    for row in rows:
        source = codec.as_source(corpus.sources.tokens(row))
        target = codec.as_target(corpus.targets.tokens(row))
        counts.update(codec.uncopied(source.ids, target.ids))
    return counts


def _needed_growth(
    codec: Codec,
    corpora: dict[str, Corpus],
    uncopied: dict[str, collections.Counter[int]],  # by split
    head: set[int],
) -> int:
    """Returns how many of the tokeniser's first tokens the head needs, to lack few others."""
    token_totals = {split: max(corpora[split].targets.lengths.sum(), 1) for split in uncopied}

    def lacking_share(growth: int) -> float:
        """Returns the share of target tokens that the grown head lacks, in the worst split."""
        shares = []
        for split, counts in uncopied.items():
            lacking = [token for token in counts if token >= growth and token not in head]
            shares.append(sum(counts[token] for token in lacking) / token_totals[split])
        return max(shares)

    if codec.has_forms:
        max_growth = min(_LARGEST_GROWTH, codec.tokenizer.size)
        tolerance = _MAX_SPELT_SHARE
    else:
        max_growth = codec.tokenizer.size
        tolerance = _MAX_LOST_SHARE
    # What even the largest head would lack does not count against a smaller one.
    allowed_share = lacking_share(max_growth) + tolerance

    growth = 0
    while lacking_share(growth) > allowed_share:
        doubled = max(2 * growth, _SMALLEST_GROWTH)
        growth = min(doubled, max_growth)
    return growth
