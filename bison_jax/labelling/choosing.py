"""Picks the texts that would teach a model most: those that it doubts, and has no row like."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from bison_jax.inference.generation import Generation
from bison_jax.runtime import log
from bison_jax.tasks.splits import hash_of, likeness

if TYPE_CHECKING:
    from bison_jax.inference.model import Model

_log = logging.getLogger(__name__)

# Of more texts than both of these allow, the model reads only a sample.
_MAX_CANDIDATES = 20_000
_CANDIDATES_PER_CHOSEN_TEXT = 10
_MAX_LABELLED = 5_000  # that distances are measured from
_TEXTS_AT_ONCE = 1024
# A text counts as no farther than this percentile of them, or stray junk would always come first.
_FARTHEST_PERCENTILE = 95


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
    if not model.network.pools_source:
        return [generations[index] for index in np.argsort(-doubts, kind="stable")[:count]]
    states = _states(model, [*readable, *sample(labelled, _MAX_LABELLED)])
    indices = most_useful(doubts, states[: len(readable)], states[len(readable) :], count)
    return [generations[index] for index in indices]


def most_useful(
    doubts: np.ndarray, states: np.ndarray, labelled_states: np.ndarray, count: int
) -> list[int]:
    """Picks one by one the largest product of doubt and the distance to the nearest labelled text.

    The states are unit vectors [texts, H]. A text that is picked counts as labelled from then on.
    """
    cosines = np.full(len(states), -1.0)
    for start in range(0, len(labelled_states), _TEXTS_AT_ONCE):
        to_these = states @ labelled_states[start : start + _TEXTS_AT_ONCE].T
        cosines = np.maximum(cosines, to_these.max(axis=1))
    farthest = np.percentile(1 - cosines, _FARTHEST_PERCENTILE)

    picked: list[int] = []
    for _ in log.progress(range(min(count, len(states))), desc="choose", leave=False, delay=2):
        worth = doubts * np.clip(1 - cosines, 0, farthest)
        worth[picked] = -1
        picked.append(int(worth.argmax()))
        cosines = np.maximum(cosines, states @ states[picked[-1]])
    return picked


def _doubt(generation: Generation) -> float:
    if generation.score is None:
        return 1.0
    if generation.p_correct is None:
        return 1 - math.exp(generation.score)
    return 1 - generation.p_correct


def _states(model: "Model", texts: list[str]) -> np.ndarray:
    """Returns for each text a unit vector, from the mean of its states in the encoder."""
    decoder = model.decoder()
    means = []
    with log.progress(desc="compare", total=len(texts), unit=" texts", leave=False) as bar:
        at_once = math.ceil(len(texts) / math.ceil(len(texts) / (4 * _TEXTS_AT_ONCE)))
        for start in range(0, len(texts), at_once):
            by_text = model.source_states(texts[start : start + at_once], decoder)
            means += [pieces.sum(axis=0) / max(len(pieces), 1) for pieces in by_text]
            bar.update(len(by_text))
    centred = np.array(means) - np.mean(means, axis=0)
    return centred / np.linalg.norm(centred, axis=1, keepdims=True).clip(1e-9)
