"""A model with a decision head gives a fixed answer, or else what another search writes.

In a template and in an output, a fixed answer is one token: the negative of its choice's number.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.codec.answers import WRITE
from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.rules import Rules
from bison_jax.decoding.searches.base import Search
from bison_jax.method.passes import IMPOSSIBLE, Prediction, Query

# A slot's random key is made from its number. The decision's is made from one that no slot has.
_DECISION_KEY_NUMBER = 2**31 - 1


class DecisionState(NamedTuple):
    writer_state: Any
    is_allowed: Bool[Array, "choices"]
    choice: Array
    log_prob: Array  # of the choice


class Deciding(Search[DecisionState], struct.PyTreeNode):
    writer: Search
    rules: Rules
    fits: Bool[Array, "choices"]  # the choices that the limits on the length allow

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> DecisionState:
        is_allowed = self.fits
        if template is not None:
            # A template settles the choice: it is filled, unless it is a fixed answer.
            template_choice = jnp.maximum(-template.ids[0], WRITE)
            is_allowed = jnp.arange(len(self.fits)) == template_choice
            template = template._replace(ids=jnp.maximum(template.ids, 0))
        writer_state = self.writer.init(source, template)
        return DecisionState(writer_state, is_allowed, jnp.int32(WRITE), jnp.float32(0))

    def query(self, state: DecisionState) -> Query:
        return self.writer.query(state.writer_state)

    def step(self, state: DecisionState, prediction: Prediction, key: Array) -> DecisionState:
        """The choice follows from the source and the key alone, so it is the same in each step."""
        assert prediction.choices is not None
        log_probs = jnp.where(state.is_allowed, prediction.choices, IMPOSSIBLE)
        choice = self.rules.pick_column(log_probs, jax.random.fold_in(key, _DECISION_KEY_NUMBER))
        writer_state = self.writer.step(state.writer_state, prediction, key)
        return DecisionState(writer_state, state.is_allowed, choice, prediction.choices[choice])

    def done(self, state: DecisionState) -> Array:
        return (state.choice != WRITE) | self.writer.done(state.writer_state)

    def output(self, state: DecisionState) -> Canvas:
        written = self.writer.output(state.writer_state)
        # A fixed answer is one output, however many hypotheses there are. The others get the
        # length -1.
        is_first = jnp.arange(written.length.size).reshape(written.length.shape) == 0
        answered = Canvas(
            slot_ids=jnp.full_like(written.slot_ids, -state.choice),
            order=jnp.zeros_like(written.order),
            log_probs=jnp.zeros_like(written.log_probs),
            length=jnp.where(is_first, 1, -1),
            steps=written.steps,
        )
        writes = state.choice == WRITE
        canvas = jax.tree.map(functools.partial(jnp.where, writes), written, answered)
        # The choice's probability counts as part of the first token's.
        return canvas._replace(log_probs=canvas.log_probs.at[..., 0].add(state.log_prob))

    def parents(self, state: DecisionState) -> Int[Array, "hypotheses"] | None:
        return self.writer.parents(state.writer_state)
