"""Beam search from left to right. Not in the paper.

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


class Beams(NamedTuple):
    canvases: Canvas  # N of them, the best first
    scores: Float[Array, "N"]  # sums of log-probabilities; -inf where there is no hypothesis
    parents: Int[Array, "N"]


class BeamSearch(Search[Beams], struct.PyTreeNode):
    greedy: Uncover
    length_penalty: float
    beams: int = struct.field(pytree_node=False)

    @classmethod
    def of(cls, plain: Uncover, controls: Controls, guide: Array | None) -> Self | None:
        return cls(plain, controls.length_penalty, controls.beams) if controls.beams > 1 else None

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Beams:
        numbers = jnp.arange(self.beams)
        canvases = jax.vmap(lambda _: self.greedy.init(source, template))(numbers)
        return Beams(canvases, scores=jnp.where(numbers == 0, 0, -jnp.inf), parents=numbers)

    def query(self, beams: Beams) -> Query:
        query = jax.vmap(self.greedy.query)(beams.canvases)
        # All that are open stand at one slot. The others keep pace, and their logits go unused.
        slot = query.read[self._is_open(beams).argmax()]
        return query._replace(read=jnp.broadcast_to(slot, query.read.shape))

    def step(self, beams: Beams, prediction: Prediction, key: Array) -> Beams:
        logits, tokens = prediction.logits, prediction.tokens
        slot, is_open = self.query(beams).read[0, 0], self._is_open(beams)
        of_one = functools.partial(self._log_probs, tokens=tokens, slot=slot)
        log_probs = jax.vmap(of_one)(beams.canvases, logits)
        # A finished hypothesis has one continuation: itself, unchanged.
        unchanged = jnp.where(jnp.arange(logits.shape[2]) == 0, 0, -jnp.inf)
        scores = beams.scores[:, None] + jnp.where(is_open[:, None], log_probs, unchanged)
        steps = beams.canvases.steps
        lengths = jnp.where(is_open, steps + 1, steps).clip(1)[:, None]
        ranks = scores / lengths**self.length_penalty
        _, best = jax.lax.top_k(ranks.ravel(), self.beams)
        parents, columns = jnp.divmod(best, logits.shape[2])

        def go_on(parent: Array, column: Array) -> tuple[Canvas, Array]:
            """A token is chosen by its own probability, and then takes its best form."""
            canvas, forms = jax.tree.map(lambda x: x[parent], (beams.canvases, prediction.forms))
            found = self.greedy.rules.with_forms(forms, tokens[column][None], slot[None], key)
            (code,), (of_form,) = found
            longer = self.greedy.write(canvas, slot, code, log_probs[parent, column] + of_form)
            kept = jax.tree.map(functools.partial(jnp.where, is_open[parent]), longer, canvas)
            return kept, scores[parent, column] + jnp.where(is_open[parent], of_form, 0)

        found = Beams(*jax.vmap(go_on)(parents, columns), parents)
        if prediction.forms is None:
            return found
        order = jnp.argsort(-found.scores / lengths[parents, 0] ** self.length_penalty)
        return jax.tree.map(lambda x: x[order], found)

    def parents(self, beams: Beams) -> Array:
        return beams.parents

    def done(self, beams: Beams) -> Array:
        return ~self._is_open(beams).any()

    def output(self, beams: Beams) -> Canvas:
        # Where the controls leave fewer hypotheses than beams, the rest get the length -1.
        lengths = jnp.where(beams.scores > -jnp.inf, beams.canvases.length, -1)
        return beams.canvases._replace(length=lengths.at[0].max(0))

    def _is_open(self, beams: Beams) -> Bool[Array, "N"]:
        return ~jax.vmap(self.greedy.done)(beams.canvases) & (beams.scores > -jnp.inf)

    def _log_probs(self, canvas: Canvas, logits: Array, tokens: Array, slot: Array) -> Array:
        """The model's own, or -inf for a token that is banned."""
        rules = self.greedy.rules
        logits = rules.writable(logits, tokens)
        (allowed,) = rules.allowed(logits, tokens, slot[None], canvas)
        if rules.no_repeat_ngram:
            allowed = rules.without_repeats(allowed, tokens, canvas.slot_ids, slot)
        log_probs = jax.nn.log_softmax(logits[0])
        return jnp.where((allowed > IMPOSSIBLE) & ~jnp.isnan(log_probs), log_probs, -jnp.inf)
