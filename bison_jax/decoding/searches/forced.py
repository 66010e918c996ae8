"""This search writes a given target from left to right, to score each of its tokens."""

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


class ForcedState(NamedTuple):
    canvas: Canvas
    target: Padded[Array]  # with its closing [SEP], if there is room for that


class Forced(Search[ForcedState], struct.PyTreeNode):
    """The target comes in the template's place."""

    uncover: Uncover  # with the strategy left_to_right

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> ForcedState:
        assert template is not None
        return ForcedState(self.uncover.init(source, None), target=template)

    def query(self, state: ForcedState) -> Query:
        return self.uncover.query(state.canvas)

    def step(self, state: ForcedState, prediction: Prediction, key: Array) -> ForcedState:
        slot = state.canvas.steps
        code = state.target.ids[slot]
        token = token_of(code)
        (log_probs,) = self.uncover.rules.log_probs(prediction)
        code_log_prob = log_prob(log_probs, prediction.tokens, token)
        if prediction.forms is not None:
            code_log_prob += prediction.forms(token[None])[0, form_of(code)]
        canvas = self.uncover.write(state.canvas, slot, code, code_log_prob)
        return ForcedState(canvas, state.target)

    def done(self, state: ForcedState) -> Array:
        return state.canvas.steps >= state.target.lengths

    def output(self, state: ForcedState) -> Canvas:
        return state.canvas
