"""Made-up records, and a codec that has learnt them."""

import functools
import json

import numpy as np
from support import TINY

import bison_jax
from bison_jax.config import with_values
from bison_jax.data.examples import Example
from bison_jax.training.running.preparing import starting_point


@functools.cache
def empty_model(encoder=TINY):
    limits = {"data.max_source_length": 48, "data.max_target_length": 48}
    values = {"model.name": encoder, "data.records": True, **limits}
    return starting_point(with_values(bison_jax.Config(), values)).model


def codec_for(pairs, parent=None):
    """Each pair counts as a source of its own. A target may be a value, or its text."""
    rows = [Example(source, x if isinstance(x, str) else json.dumps(x)) for source, x in pairs]
    return (parent or empty_model().codec).fit_to_all(rows, np.arange(len(rows)))


def encoded(codec, source, target):
    text = target if isinstance(target, str) else json.dumps(target)
    (codes,) = codec.encode_targets([source], [text])
    return codes


def typed_paths(value, path=()):
    """Returns each place in a record, with the type of JSON that it has there."""
    found = {(path, "number" if type(value) in (int, float) else type(value).__name__)}
    if isinstance(value, dict):
        for key, member in value.items():
            found |= typed_paths(member, (*path, key))
    elif isinstance(value, list):
        for member in value:
            found |= typed_paths(member, (*path, 0))
    return found
