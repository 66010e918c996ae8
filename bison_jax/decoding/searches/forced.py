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
        token, (logits,) = (
            state.target.ids[slot],
            self.plain.rules.writable(prediction.logits, tokens),
        )
        canvas = self.plain.write(state.canvas, slot, token, log_prob(logits, tokens, token))
        return Following(canvas, state.target)

    def done(self, state: Following) -> Array:
        return state.canvas.steps >= state.target.lengths

    def output(self, state: Following) -> Canvas:
        return state.canvas
