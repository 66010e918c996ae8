"""Held-out examples show how far to trust a model's outputs, and which sources are unfamiliar."""

from collections.abc import Sequence

import numpy as np

from bison_jax.data.examples import Group, references
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.chances import Confidence
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.familiarity import Familiarity
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.scoring import records
from bison_jax.scoring.bleu import normalize_texts
from bison_jax.scoring.overlap import is_exact

_FLAGGED_PERCENT = 3  # of the held-out sources count as unfamiliar
_MAX_TRAINING_SOURCES = 600  # that familiarity is measured on
_MIN_HELD_OUT_SOURCES = 40


def confidence_from(generations: Sequence[Generation], groups: Sequence[Group]) -> Confidence:
    """Fits the chances to those outputs of unseen sources that were finished in one piece."""
    scores = []
    are_right = []
    field_scores = []
    fields_are_right = []
    for generation, group in zip(generations, groups, strict=True):
        if not (generation.finished and generation.pieces == 1) or generation.score is None:
            continue
        (output,), (golds,) = normalize_texts([generation.text], [references(group)])
        scores.append(generation.score)
        are_right.append(is_exact(output, golds))
        if generation.field_scores:
            right_keys = records.right_keys(output, golds)
            for key, score in generation.field_scores.items():
                field_scores.append(score)
                fields_are_right.append(key in right_keys)
    outputs = Calibration.of(scores, are_right)
    return Confidence(outputs, Calibration.of(field_scores, fields_are_right))


def can_tell_unfamiliar(model: Model, held_out_count: int) -> bool:
    return model.network.pools_source and held_out_count >= _MIN_HELD_OUT_SOURCES


def familiarity_of(
    model: Model, decoder: Decoder, rows: Sequence[Group], at_once: int
) -> Familiarity:
    """Describes the training sources. As many `at_once` as a scoring has need no new program."""
    # An update's new sources are sampled apart, or too few of them would count.
    sources = []
    for is_new in (False, True):
        alike = [group[0].source for group in rows if group[0].is_new == is_new]
        sources += alike[:: 1 + len(alike) // _MAX_TRAINING_SOURCES]
    states = []
    for start in range(0, len(sources), at_once):
        part = sources[start : start + at_once]
        repeated = (part * at_once)[:at_once]
        states += model.source_states(repeated, decoder)[: len(part)]
    return Familiarity.of(np.concatenate(states))


def distances_of(
    model: Model, decoder: Decoder, familiarity: Familiarity, groups: Sequence[Group]
) -> list[float]:
    """Returns for each example the distance of its source, or of its most distant piece."""
    states = model.source_states([group[0].source for group in groups], decoder)
    return [float(familiarity.distances(pieces).max(initial=0)) for pieces in states]


def with_threshold(familiarity: Familiarity, held_out_distances: Sequence[float]) -> Familiarity:
    # By this method, new sources are flagged at that rate however few the held-out ones are.
    threshold = np.percentile(held_out_distances, 100 - _FLAGGED_PERCENT, method="weibull")
    return familiarity._replace(threshold=float(threshold))
