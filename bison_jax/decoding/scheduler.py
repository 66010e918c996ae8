"""All of generation as one `while_loop`.

The loop works through a chunk of N examples with B rows. A row whose search is done takes the
next example that waits, so a short output never waits for a long one.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import Padded
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.decoding.rules import BANNED_LOGIT
from bison_jax.decoding.searches.base import Search, State
from bison_jax.method.sequence import Query
from bison_jax.runtime.shapes import Bool, Float, Int, Tree

jax.tree_util.register_pytree_node(Options, Options.flatten, Options.unflatten)


class Rows(NamedTuple):
    examples: Int[Array, "B"]  # that each row works on
    is_new: Bool[Array, "B"]  # it has just taken its example


class Answer(NamedTuple, Generic[Tree]):
    logits: Float[Array, "B K C"]
    is_ready: Bool[Array, "B"]  # A row that is not is asked again.
    memory: Tree  # whatever the model keeps between steps: arrays [B, ...]
    # The token of each logit, where a row can write only a few. None is all tokens, in order.
    # A token may stand here twice, and then has only one logit that is not hugely negative.
    tokens: Int[Array, "B C"] | None = None

    @property
    def logit_tokens(self) -> Int[Array, "B C"]:
        rows, _, count = self.logits.shape
        return jnp.tile(jnp.arange(count), (rows, 1)) if self.tokens is None else self.tokens

    def for_all_tokens(self, vocab_size: int) -> "Answer[Tree]":
        def spread(logits: Array, tokens: Array) -> Array:
            return jnp.full((len(logits), vocab_size), BANNED_LOGIT).at[:, tokens].max(logits)

        if self.tokens is None:
            return self
        return self._replace(logits=jax.vmap(spread)(self.logits, self.tokens), tokens=None)


class _Carry(NamedTuple, Generic[State, Tree]):
    rows: Rows  # A row whose example is `count` or beyond is idle.
    states: State  # the search's, for each row
    memory: Tree
    outputs: Draft  # for each example


def decode(
    search: Search,
    *,
    model: Callable[[Rows, Query, Tree], Answer[Tree]],
    empty_memory: Callable[[int], Tree],  # for so many rows
    sources: Padded[Array],  # [N, S]
    keys: Array,  # [N], each example's random key
    count: Array,  # only the first so many examples are real
    row_count: int,
    templates: Padded[Array] | None = None,  # [N, T]
) -> Draft:
    blanks = jax.vmap(search.init)(sources, templates)

    def blanks_of(examples: Array) -> Any:
        return jax.tree.map(lambda x: x[jnp.minimum(examples, count - 1)], blanks)

    # To the model, each of a search's hypotheses is a row of its own.
    axes = jax.eval_shape(jax.vmap(search.query), blanks).slot_ids.shape[1:-1]
    hypotheses = math.prod(axes)
    for_each_hypothesis = functools.partial(jnp.repeat, repeats=hypotheses)

    def advance(carry: _Carry) -> _Carry:
        examples, is_busy = carry.rows.examples, carry.rows.examples < count
        # An idle row repeats the last example, and its result is thrown away.
        rows = Rows(jnp.minimum(examples, count - 1), carry.rows.is_new & is_busy)
        query = jax.vmap(search.query)(carry.states)
        flat_query = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), query)
        answer = model(jax.tree.map(for_each_hypothesis, rows), flat_query, carry.memory)

        logits = answer.logits.reshape(*query.read.shape, -1)
        is_ready, tokens = answer.is_ready[::hypotheses], answer.logit_tokens[::hypotheses]
        stepped = jax.vmap(search.step)(carry.states, logits, tokens, keys[rows.examples])
        states, memory = _where(is_ready, stepped, carry.states), answer.memory
        if (parents := jax.vmap(search.parents)(states)) is not None:
            parents = jnp.where(is_ready[:, None], parents, jnp.arange(hypotheses))
            parents += hypotheses * jnp.arange(row_count)[:, None]
            memory = jax.tree.map(lambda x: x[parents.ravel()], memory)

        is_done = jax.vmap(search.done)(states)
        places = jnp.where(is_done & is_busy, examples, len(keys))
        drafts = jax.vmap(search.output)(states)
        outputs = jax.tree.map(lambda x, y: x.at[places].set(y, mode="drop"), carry.outputs, drafts)
        # Examples are handed out in order, so the first that waits follows the highest at work.
        rows = Rows(jnp.where(is_done, examples.max() + jnp.cumsum(is_done), examples), is_done)
        return _Carry(rows, _where(is_done, blanks_of(rows.examples), states), memory, outputs)

    start: _Carry = _Carry(
        rows=Rows(jnp.arange(row_count), is_new=jnp.ones(row_count, bool)),
        states=blanks_of(jnp.arange(row_count)),
        memory=empty_memory(row_count * hypotheses),
        outputs=jax.vmap(search.output)(blanks),
    )
    return jax.lax.while_loop(lambda c: (c.rows.examples < count).any(), advance, start).outputs


def _where(condition: Bool[Array, "B"], first: Tree, second: Tree) -> Tree:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), first, second)
