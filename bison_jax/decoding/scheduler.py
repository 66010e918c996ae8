"""All of generation as one compiled loop.

It works through a chunk of N examples with B rows. As soon as some rows are free they take the next
examples, so a short output never waits for a long one.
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


class _Rows(NamedTuple, Generic[Progress]):
    examples: Int[Array, "B"]  # that each works on, or last did
    is_busy: Bool[Array, "B"]
    states: Progress  # the search's
    memory: Memory | None


def decode(
    search: Search,
    *,
    model: Callable[[Array, Query, Memory | None], Pass],  # given each row's example
    sources: Padded[Array],  # [N, S]
    keys: Array,  # [N], each example's random key
    count: Array | int,  # only the first so many examples are real
    row_count: int,
    at_once: int = 1,  # rows that take examples together
    # For so many rows and such queries; and with some examples' sources put into some rows.
    empty_memory: Callable[[int, Query], Memory | None] = lambda rows, query: None,
    with_sources: Callable[[Memory, Array, Array], Memory] = lambda memory, examples, rows: memory,
    templates: Padded[Array] | None = None,  # [N, T]
) -> Canvas:
    @jax.jit
    def blanks_of(examples: Array) -> Any:
        return jax.vmap(search.init)(*jax.tree.map(lambda x: x[examples], (sources, templates)))

    # To the model, each of a search's hypotheses is a row of its own.
    blanks = jax.eval_shape(blanks_of, jnp.arange(at_once))
    query_shapes = jax.eval_shape(jax.vmap(search.query), blanks)
    hypotheses = math.prod(query_shapes.slot_ids.shape[1:-1])

    def take(rows: _Rows, first: Array) -> _Rows:
        """Past the last example a row repeats it, and stays free."""
        (free,) = jnp.nonzero(~rows.is_busy, size=at_once)
        wanted = first + jnp.arange(at_once)
        examples = jnp.minimum(wanted, count - 1)
        new = _Rows(examples, wanted < count, blanks_of(examples), None)
        taken = jax.tree.map(lambda x, y: x.at[free].set(y), rows._replace(memory=None), new)
        own = hypotheses * free[:, None] + jnp.arange(hypotheses)
        return taken._replace(memory=rows.memory and with_sources(rows.memory, examples, own))

    def advance(rows: _Rows) -> _Rows:
        query = jax.vmap(search.query)(rows.states)
        flat_query = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), query)
        found = model(rows.examples.repeat(hypotheses), flat_query, rows.memory)

        # All but the logits and forms are the same for an example's hypotheses.
        prediction, is_ready = jax.tree.map(lambda x: x[::hypotheses], found[:2])
        of_slots = (found.prediction.logits, found.prediction.forms)
        logits, forms = jax.tree.map(lambda x: x.reshape(*query.read.shape, -1), of_slots)
        prediction = prediction._replace(logits=logits, forms=forms)
        stepped = jax.vmap(search.step)(rows.states, prediction, keys[rows.examples])
        moves, memory = is_ready & rows.is_busy, found.memory
        states = _where(moves, stepped, rows.states)
        if (parents := jax.vmap(search.parents)(states)) is not None:
            parents = jnp.where(moves[:, None], parents, jnp.arange(hypotheses))
            parents += hypotheses * jnp.arange(row_count)[:, None]
            memory = jax.tree.map(lambda x: x[parents.ravel()], memory)
        return _Rows(rows.examples, rows.is_busy & ~jax.vmap(search.done)(states), states, memory)

    def turn(carry: tuple[Array, _Rows, Canvas]) -> tuple[Array, _Rows, Canvas]:
        """Hands examples out, and works until the rows for the next ones are free."""
        first, rows, outputs = carry
        begun, first = take(rows, first), first + at_once
        may_stay = jnp.where(first < count, row_count - at_once, 0)
        rows = jax.lax.while_loop(lambda rows: rows.is_busy.sum() > may_stay, advance, begun)
        places = jnp.where(begun.is_busy & ~rows.is_busy, rows.examples, len(keys))
        canvases = jax.vmap(search.output)(rows.states)
        outputs = jax.tree.map(lambda x, y: x.at[places].set(y, mode="drop"), outputs, canvases)
        return first, rows, outputs

    idle = _Rows(
        examples=jnp.zeros(row_count, jnp.int32),
        is_busy=jnp.zeros(row_count, bool),
        states=_zeros(row_count, blanks),
        memory=empty_memory(row_count * hypotheses, query_shapes),
    )
    outputs = _zeros(len(keys), jax.eval_shape(jax.vmap(search.output), blanks))
    return jax.lax.while_loop(lambda x: x[0] < count, turn, (jnp.int32(0), idle, outputs))[2]


def _zeros(rows: int, like: Any) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype), like)


def _where(condition: Bool[Array, "B"], first: Tree, second: Tree) -> Tree:
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), first, second)
