"""This is beam search from left to right. It is not in the paper.

There are N hypotheses. A finished one stays among them until better ones push it out, so one
hypothesis is greedy search, and enough of them are exhaustive search.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.passes import IMPOSSIBLE, Prediction, Query


class BeamState(NamedTuple):
    canvases: Canvas  # N of them, the best first
    scores: Float[Array, "N"]  # sums of log-probabilities; -inf where there is no hypothesis
    parents: Int[Array, "N"]  # the hypothesis that each went on from in the last step


class BeamSearch(Search[BeamState], struct.PyTreeNode):
    uncover: Uncover  # It keeps each hypothesis's canvas, and has the rules.
    length_penalty: float
    beams: int = struct.field(pytree_node=False)

    @classmethod
    def for_call(cls, uncover: Uncover, controls: Controls, guide: Array | None) -> Self | None:
        return cls(uncover, controls.length_penalty, controls.beams) if controls.beams > 1 else None

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> BeamState:
        indices = jnp.arange(self.beams)
        canvases = jax.vmap(lambda _: self.uncover.init(source, template))(indices)
        # All start alike, so only the first counts as a hypothesis.
        return BeamState(canvases, scores=jnp.where(indices == 0, 0, -jnp.inf), parents=indices)

    def query(self, state: BeamState) -> Query:
        query = jax.vmap(self.uncover.query)(state.canvases)
        # All that are open stand at one slot. The others keep pace, and their logits go unused.
        slot = query.read[self._is_open(state).argmax()]
        return query._replace(read=jnp.broadcast_to(slot, query.read.shape))

    def step(self, state: BeamState, prediction: Prediction, key: Array) -> BeamState:
        tokens = prediction.tokens
        column_count = prediction.logits.shape[2]
        slot = self.query(state).read[0, 0]
        is_open = self._is_open(state)

        # 1. Score the continuations [N, C]. A finished hypothesis has one: itself, unchanged.
        allowed_log_probs = functools.partial(self._allowed_log_probs, tokens=tokens, slot=slot)
        log_probs = jax.vmap(allowed_log_probs)(
            state.canvases, self.uncover.rules.log_probs(prediction)
        )
        unchanged = jnp.where(jnp.arange(column_count) == 0, 0, -jnp.inf)
        scores = state.scores[:, None] + jnp.where(is_open[:, None], log_probs, unchanged)

        # 2. Keep the N best, by their scores under the length penalty.
        steps = state.canvases.steps
        lengths = jnp.where(is_open, steps + 1, steps).clip(1)[:, None]
        penalised_scores = scores / lengths**self.length_penalty
        _, best = jax.lax.top_k(penalised_scores.ravel(), self.beams)
        parents, columns = jnp.divmod(best, column_count)

        # 3. Write their tokens. Each was chosen by its own probability, and takes its best form.
        def extend(parent: Array, column: Array) -> tuple[Canvas, Array]:
            canvas, forms = jax.tree.map(lambda x: x[parent], (state.canvases, prediction.forms))
            token = tokens[column]
            rules = self.uncover.rules
            (code,), (form_log_prob,) = rules.pick_forms(forms, token[None], slot[None], key)
            log_prob = log_probs[parent, column] + form_log_prob
            extended = self.uncover.write(canvas, slot, code, log_prob)
            canvas = jax.tree.map(functools.partial(jnp.where, is_open[parent]), extended, canvas)
            score = scores[parent, column] + jnp.where(is_open[parent], form_log_prob, 0)
            return canvas, score

        canvases, new_scores = jax.vmap(extend)(parents, columns)
        new_state = BeamState(canvases, new_scores, parents)
        if prediction.forms is None:
            return new_state

        # 4. The forms have changed the scores, so sort again.
        order = jnp.argsort(-new_scores / lengths[parents, 0] ** self.length_penalty)
        return jax.tree.map(lambda x: x[order], new_state)

    def parents(self, state: BeamState) -> Array:
        return state.parents

    def done(self, state: BeamState) -> Array:
        return ~self._is_open(state).any()

    def output(self, state: BeamState) -> Canvas:
        # Where the controls leave fewer hypotheses than beams, the rest get the length -1.
        lengths = jnp.where(state.scores > -jnp.inf, state.canvases.length, -1)
        # There is always a first output, if only an empty one.
        return state.canvases._replace(length=lengths.at[0].max(0))

    def _is_open(self, state: BeamState) -> Bool[Array, "N"]:
        """Marks the hypotheses that exist and have not finished."""
        return ~jax.vmap(self.uncover.done)(state.canvases) & (state.scores > -jnp.inf)

    def _allowed_log_probs(
        self, canvas: Canvas, log_probs: Float[Array, "1 C"], tokens: Int[Array, "C"], slot: Array
    ) -> Float[Array, "C"]:
        """Returns the model's log-probabilities for one hypothesis, with -inf where banned."""
        rules = self.uncover.rules
        (allowed,) = rules.allowed(log_probs, tokens, slot[None], canvas)
        if rules.no_repeat_ngram:
            allowed = rules.without_repeats(allowed, tokens, canvas.slot_ids, slot)
        return jnp.where(allowed > IMPOSSIBLE / 2, allowed, -jnp.inf)  # NaN is not greater.
