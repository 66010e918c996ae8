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
from jaxtyping import Bool, Int

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.searches.base import Progress, Search
from bison_jax.method.passes import Memory, Pass, Query
from bison_jax.runtime.arrays import Tree


class Rows(NamedTuple):
    examples: Int[Array, "B"]  # that each row works on
    is_new: Bool[Array, "B"]  # it has just taken its example


class _Carry(NamedTuple, Generic[Progress]):
    rows: Rows  # A row whose example is `count` or beyond is idle.
    states: Progress  # the search's, for each row
    memory: Memory | None
    outputs: Canvas  # for each example


def decode(
    search: Search,
    *,
    model: Callable[[Rows, Query, Memory | None], Pass],
    empty_memory: Callable[[int, Query], Memory | None],  # for so many rows, and such queries
    sources: Padded[Array],  # [N, S]
    keys: Array,  # [N], each example's random key
    count: Array | int,  # only the first so many examples are real
    row_count: int,
    templates: Padded[Array] | None = None,  # [N, T]
) -> Canvas:
    blanks = jax.vmap(search.init)(sources, templates)

    def blanks_of(examples: Array) -> Any:
        return jax.tree.map(lambda x: x[jnp.minimum(examples, count - 1)], blanks)

    # To the model, each of a search's hypotheses is a row of its own.
    query_shapes = jax.eval_shape(jax.vmap(search.query), blanks)
    hypotheses = math.prod(query_shapes.slot_ids.shape[1:-1])
    for_each_hypothesis = functools.partial(jnp.repeat, repeats=hypotheses)

    def advance(carry: _Carry) -> _Carry:
        examples, is_busy = carry.rows.examples, carry.rows.examples < count
        # An idle row repeats the last example, and its result is thrown away.
        rows = Rows(jnp.minimum(examples, count - 1), carry.rows.is_new & is_busy)
        query = jax.vmap(search.query)(carry.states)
        flat_query = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), query)
        found = model(jax.tree.map(for_each_hypothesis, rows), flat_query, carry.memory)

        # All but the logits and forms are the same for an example's hypotheses.
        prediction, is_ready = jax.tree.map(lambda x: x[::hypotheses], found[:2])
        of_slots = (found.prediction.logits, found.prediction.forms)
        logits, forms = jax.tree.map(lambda x: x.reshape(*query.read.shape, -1), of_slots)
        prediction = prediction._replace(logits=logits, forms=forms)
        stepped = jax.vmap(search.step)(carry.states, prediction, keys[rows.examples])
        states, memory = _where(is_ready, stepped, carry.states), found.memory
        if (parents := jax.vmap(search.parents)(states)) is not None:
            parents = jnp.where(is_ready[:, None], parents, jnp.arange(hypotheses))
            parents += hypotheses * jnp.arange(row_count)[:, None]
            memory = jax.tree.map(lambda x: x[parents.ravel()], memory)

        is_done = jax.vmap(search.done)(states)
        places = jnp.where(is_done & is_busy, examples, len(keys))
        canvases = jax.vmap(search.output)(states)
        outputs = jax.tree.map(
            lambda x, y: x.at[places].set(y, mode="drop"), carry.outputs, canvases
        )
        # Examples are handed out in order, so the first that waits follows the highest at work.
        rows = Rows(jnp.where(is_done, examples.max() + jnp.cumsum(is_done), examples), is_done)
        return _Carry(rows, _where(is_done, blanks_of(rows.examples), states), memory, outputs)

    start: _Carry = _Carry(
        rows=Rows(jnp.arange(row_count), is_new=jnp.ones(row_count, bool)),
        states=blanks_of(jnp.arange(row_count)),
        memory=empty_memory(row_count * hypotheses, query_shapes),
        outputs=jax.vmap(search.output)(blanks),
    )
    return jax.lax.while_loop(lambda c: (c.rows.examples < count).any(), advance, start).outputs


def _where(condition: Bool[Array, "B"], first: Tree, second: Tree) -> Tree:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), first, second)
