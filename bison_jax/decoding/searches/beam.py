"""Beam search from left to right. Not in the paper.

There are W hypotheses. A finished one stays among them until better ones push it out, so one
hypothesis is greedy search, and enough of them are exhaustive search.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding import rules
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.decoding.searches.base import Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.sequence import Query
from bison_jax.runtime.shapes import Bool, Float, Int


class Beams(NamedTuple):
    drafts: Draft  # W of them, the best first
    scores: Float[Array, "W"]  # sums of log-probabilities; -inf where there is no hypothesis
    parents: Int[Array, "W"]


class BeamSearch(Search[Beams]):
    @staticmethod
    def suits(options: Options) -> bool:
        return options.beams > 1

    @property
    def _greedy(self) -> Uncover:
        return Uncover(self.options, self.block_size)

    def init(self, source: Padded[Array], template: Padded[Array] | None) -> Beams:
        numbers = jnp.arange(self.options.beams)
        drafts = jax.vmap(lambda _: self._greedy.init(source, template))(numbers)
        return Beams(drafts, scores=jnp.where(numbers == 0, 0, -jnp.inf), parents=numbers)

    def query(self, beams: Beams) -> Query:
        query = jax.vmap(self._greedy.query)(beams.drafts)
        # All that are open stand at one slot. The others keep pace, and their logits go unused.
        slot = query.read[self._is_open(beams).argmax()]
        return query._replace(read=jnp.broadcast_to(slot, query.read.shape))

    def step(self, beams: Beams, logits: Float[Array, "W 1 C"], tokens: Array, key: Array) -> Beams:
        slot, is_open = self.query(beams).read[0, 0], self._is_open(beams)
        of_one = functools.partial(self._log_probs, tokens=tokens, slot=slot)
        log_probs = jax.vmap(of_one)(beams.drafts, logits)
        # A finished hypothesis has one continuation: itself, unchanged.
        unchanged = jnp.where(jnp.arange(logits.shape[2]) == 0, 0, -jnp.inf)
        scores = beams.scores[:, None] + jnp.where(is_open[:, None], log_probs, unchanged)
        lengths = jnp.maximum(beams.drafts.steps + is_open, 1)[:, None]
        _, best = jax.lax.top_k(
            (scores / lengths**self.options.length_penalty).ravel(), len(scores)
        )
        parents, columns = jnp.divmod(best, logits.shape[2])

        def go_on(parent: Array, column: Array) -> Draft:
            draft = jax.tree.map(lambda x: x[parent], beams.drafts)
            longer = self._greedy.write(draft, slot, tokens[column], log_probs[parent, column])
            return jax.tree.map(functools.partial(jnp.where, is_open[parent]), longer, draft)

        return Beams(jax.vmap(go_on)(parents, columns), scores[parents, columns], parents)

    def parents(self, beams: Beams) -> Array:
        return beams.parents

    def done(self, beams: Beams) -> Array:
        return ~self._is_open(beams).any()

    def output(self, beams: Beams) -> Draft:
        # Where the controls leave fewer hypotheses than beams, the rest get the length -1.
        lengths = jnp.where(beams.scores > -jnp.inf, beams.drafts.length, -1)
        return beams.drafts._replace(length=lengths.at[0].max(0))

    def _is_open(self, beams: Beams) -> Bool[Array, "W"]:
        return ~jax.vmap(self._greedy.done)(beams.drafts) & (beams.scores > -jnp.inf)

    def _log_probs(self, draft: Draft, logits: Array, tokens: Array, slot: Array) -> Array:
        """The model's own, or -inf for a token that is banned."""
        logits = rules.writable(logits, tokens, self.options)
        (allowed,) = rules.allowed(logits, tokens, slot[None], draft, self.options)
        if self.options.no_repeat_ngram:
            allowed = rules.without_repeats(allowed, tokens, draft.slot_ids, slot, self.options)
        log_probs = jax.nn.log_softmax(logits[0])
        return jnp.where(
            (allowed > rules.BANNED_LOGIT) & ~jnp.isnan(log_probs), log_probs, -jnp.inf
        )
