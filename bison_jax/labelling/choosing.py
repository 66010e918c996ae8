"""Picks the texts that would teach a model most: those that it doubts, in words that it lacks."""

import collections
import itertools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from scipy import sparse

from bison_jax.inference.generation import Generation
from bison_jax.runtime import log
from bison_jax.tasks.splits import hash_of, likeness
from bison_jax.text.codes import token_of

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

_log = logging.getLogger(__name__)

# Of more texts than both of these allow, the model reads only a sample.
_MAX_CANDIDATES = 20_000
_CANDIDATES_PER_CHOSEN_TEXT = 10
_MAX_LABELLED = 50_000  # whose n-grams are counted
_MAX_DOUBT = 0.8  # The most doubtful texts are often junk, so they get no lead.
_DECAY = 0.5  # of an n-gram's weight, for each labelled text that has it
# A text gains nothing by being longer than this percentile, or a few huge ones would come first.
_LONGEST_PERCENTILE = 95
_LEAST_WEIGHT = 1e-6  # Where texts share no n-gram, their doubts still order them.

_NGram = tuple[int, ...]


def new_texts(texts: Iterable[str], labelled: Iterable[str]) -> list[str]:
    """Returns the texts that are not blank or labelled, and only the first of those alike."""
    taken = {"", *map(likeness, labelled)}
    kept = []
    for text in texts:
        key = likeness(text)
        if key not in taken:
            taken.add(key)
            kept.append(text)
    return kept


def sample(texts: Sequence[str], count: int) -> list[str]:
    """Draws texts by their hashes, so the draw hardly changes when some are added or removed."""
    # The hash of the text itself would draw just those that a run holds out.
    return sorted(texts, key=lambda text: hash_of(f"sample {text}"))[:count]


def choose(
    model: "Model", texts: Sequence[str], labelled: Sequence[str], count: int
) -> list[Generation]:
    """Returns the model's outputs for the chosen texts, the most useful first."""
    from bison_jax.inference import documents

    max_candidates = max(_MAX_CANDIDATES, _CANDIDATES_PER_CHOSEN_TEXT * count)
    if len(texts) > max_candidates:
        _log.info(f"To save time, the model reads {max_candidates:,} of them, drawn at random.")
        texts = sample(texts, max_candidates)
    readable = [text for text in texts if not documents.read(model.codec, text, cut=None).error]
    if len(readable) < len(texts):
        _log.warning("Left out %d texts that are too long for it.", len(texts) - len(readable))
    if not readable:
        return []

    generations = list(model.attempts(readable, model.decoder(), progress=True))
    doubts = np.array([_doubt(generation) for generation in generations])
    tokens = _tokens(model, readable)
    labelled_tokens = _tokens(model, sample(labelled, _MAX_LABELLED))
    return [generations[index] for index in most_useful(doubts, tokens, labelled_tokens, count)]


def most_useful(
    doubts: np.ndarray, texts: Sequence[list[int]], labelled: Sequence[list[int]], count: int
) -> list[int]:
    """Picks one by one the text with the largest product of its doubt and its n-grams' weight.

    An n-gram weighs as much as the doubts of the other texts that have it. Each text that is
    labelled or picked lowers that, as in feature decay (Biçici and Yuret, 2011).
    """
    doubts = np.minimum(doubts, _MAX_DOUBT)
    ngrams, has_ngram = _ngram_table(texts)
    labelled_counts = collections.Counter(itertools.chain.from_iterable(map(_ngrams, labelled)))
    weights = np.maximum(has_ngram.T @ doubts - _MAX_DOUBT, _LEAST_WEIGHT)
    weights *= _DECAY ** np.array([labelled_counts[ngram] for ngram in ngrams])
    sizes = has_ngram.sum(axis=1)
    factors = doubts * np.minimum(np.percentile(sizes, _LONGEST_PERCENTILE) / sizes, 1)

    picked: list[int] = []
    for _ in log.progress(range(min(count, len(texts))), desc="choose", leave=False, delay=2):
        worth = factors * (has_ngram @ weights)
        worth[picked] = -1
        best = int(worth.argmax())
        picked.append(best)
        weights[has_ngram[[best]].indices] *= _DECAY
    return picked


def _ngrams(tokens: list[int]) -> set[_NGram]:
    """Returns the tokens and their pairs. The start and the end count as a token -1."""
    return {*zip(tokens), *itertools.pairwise([-1, *tokens, -1])}


def _ngram_table(texts: Sequence[list[int]]) -> tuple[list[_NGram], sparse.csr_array]:
    """Returns all n-grams, and a matrix [texts, n-grams] with a 1 where a text has one."""
    column_of: dict[_NGram, int] = {}
    rows = []
    columns = []
    for row, tokens in enumerate(texts):
        for ngram in _ngrams(tokens):
            rows.append(row)
            columns.append(column_of.setdefault(ngram, len(column_of)))
    return list(column_of), sparse.csr_array((np.ones(len(rows)), (rows, columns)))


def _doubt(generation: Generation) -> float:
    if generation.score is None:
        return 1.0
    if generation.p_correct is None:
        return 1 - math.exp(generation.score)
    return 1 - generation.p_correct


def _tokens(model: "Model", texts: Sequence[str]) -> list[list[int]]:
    return [list(map(token_of, codes)) for codes in model.codec.source_tokens(texts)]
