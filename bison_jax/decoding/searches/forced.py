"""Writes a given target from left to right, to see how probable the model finds each token."""

from typing import NamedTuple

from flax import struct
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.rules import log_prob
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.passes import Prediction, Query
from bison_jax.text.codes import form_of, token_of


class Following(NamedTuple):
    canvas: Canvas
    target: Padded[Array]  # with its closing [SEP], if there is room for that


class Forced(Search[Following], struct.PyTreeNode):
    """The target comes in the template's place."""

    plain: Uncover  # with the strategy left_to_right

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Following:
        assert template
        return Following(self.plain.init(source, None), template)

    def query(self, state: Following) -> Query:
        return self.plain.query(state.canvas)

    def step(self, state: Following, prediction: Prediction, key: Array) -> Following:
        slot, tokens = state.canvas.steps, prediction.tokens
        code = state.target.ids[slot]
        (logits,) = self.plain.rules.writable(prediction.logits, tokens)
        own = log_prob(logits, tokens, token_of(code))
        if prediction.forms:
            own += prediction.forms(token_of(code)[None])[0, form_of(code)]
        canvas = self.plain.write(state.canvas, slot, code, own)
        return Following(canvas, state.target)

    def done(self, state: Following) -> Array:
        return state.canvas.steps >= state.target.lengths

    def output(self, state: Following) -> Canvas:
        return state.canvas
