"""For a model with a decision head: a fixed answer, or else what another search writes."""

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


class Decided(NamedTuple):
    writing: Any  # the other search's state
    is_allowed: Bool[Array, "choices"]
    choice: Array
    log_prob: Array


class Deciding(Search[Decided], struct.PyTreeNode):
    writer: Search
    rules: Rules
    fits: Bool[Array, "choices"]  # those that the limits on the length allow

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Decided:
        """A template settles the choice: it is filled, unless it starts with a reserved token."""
        is_allowed = self.fits
        if template:
            is_allowed = jnp.arange(len(self.fits)) == jnp.maximum(-template.ids[0], WRITE)
            template = template._replace(ids=jnp.maximum(template.ids, 0))
        writing = self.writer.init(source, template)
        return Decided(writing, is_allowed, jnp.int32(WRITE), jnp.float32(0))

    def query(self, state: Decided) -> Query:
        return self.writer.query(state.writing)

    def step(self, state: Decided, prediction: Prediction, key: Array) -> Decided:
        """The choice follows from the source and the key alone, so it is the same in each step."""
        assert prediction.choices is not None
        allowed = jnp.where(state.is_allowed, prediction.choices, IMPOSSIBLE)
        choice = self.rules.column(allowed, jax.random.fold_in(key, 2**31 - 1))  # no slot's key
        writing = self.writer.step(state.writing, prediction, key)
        return Decided(writing, state.is_allowed, choice, prediction.choices[choice])

    def done(self, state: Decided) -> Array:
        return (state.choice != WRITE) | self.writer.done(state.writing)

    def output(self, state: Decided) -> Canvas:
        """The choice's probability counts as part of the first token's."""
        written = self.writer.output(state.writing)
        # A fixed answer is one output, however many hypotheses there are.
        is_first = jnp.arange(written.length.size).reshape(written.length.shape) == 0
        answered = Canvas(
            slot_ids=jnp.full_like(written.slot_ids, -state.choice),
            order=jnp.zeros_like(written.order),
            log_probs=jnp.zeros_like(written.log_probs),
            length=jnp.where(is_first, 1, -1),
            steps=written.steps,
        )
        canvas = jax.tree.map(lambda *x: jnp.where(state.choice == WRITE, *x), written, answered)
        return canvas._replace(log_probs=canvas.log_probs.at[..., 0].add(state.log_prob))

    def parents(self, state: Decided) -> Int[Array, "hypotheses"] | None:
        return self.writer.parents(state.writing)
