"""All of generation is one compiled loop.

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
from jaxtyping import Bool, Float, Int

from bison_jax.data.batches import Padded
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.searches.base import Search, SearchState
from bison_jax.method.passes import DecodeCache, Pass, Prediction, Query
from bison_jax.runtime.arrays import Tree


class _Rows(NamedTuple, Generic[SearchState]):
    examples: Int[Array, "B"]  # the one that each row works on, or last did
    is_busy: Bool[Array, "B"]
    states: SearchState
    cache: DecodeCache | None


class Decoded(NamedTuple):
    outputs: Canvas  # N of them
    source_means: Float[Array, "N H"] | None  # if the cache has them


class _LoopState(NamedTuple):
    next_example: Array  # the first that no row has taken
    rows: _Rows
    decoded: Decoded


def decode(
    search: Search,
    *,
    model: Callable[[Array, Query, DecodeCache | None], Pass],  # is told each row's example
    sources: Padded[Array],  # [N, S]
    keys: Array,  # [N], each example's random key
    count: Array | int,  # This many examples are real, and the rest are padding.
    row_count: int,
    at_once: int = 1,  # how many rows take examples together
    # Returns an empty cache for this many rows and for queries of these shapes, or None.
    allocate_cache: Callable[[int, Query], DecodeCache | None] = lambda rows, query: None,
    # Returns the cache with the sources of some examples encoded into some rows.
    with_sources: Callable[[DecodeCache, Array, Array], DecodeCache] = lambda cache, *_: cache,
    templates: Padded[Array] | None = None,  # [N, T]
    writes: Array | bool = True,  # Otherwise the sources are only encoded.
) -> Decoded:
    """Runs the search on each example of a chunk."""

    @jax.jit
    def initial_states(examples: Array) -> Any:
        their_sources, their_templates = jax.tree.map(lambda x: x[examples], (sources, templates))
        return jax.vmap(search.init)(their_sources, their_templates)

    state_shapes = jax.eval_shape(initial_states, jnp.arange(at_once))
    query_shapes = jax.eval_shape(jax.vmap(search.query), state_shapes)
    # To the model, each of a search's hypotheses is a row of its own.
    hypothesis_count = math.prod(query_shapes.slot_ids.shape[1:-1])

    def take_examples(rows: _Rows, first_example: Array, means: Any) -> tuple[_Rows, Any]:
        """Gives `at_once` free rows an example each. Past the last example a row stays free."""
        (free_rows,) = jnp.nonzero(~rows.is_busy, size=at_once)
        next_examples = first_example + jnp.arange(at_once)
        examples = jnp.minimum(next_examples, count - 1)
        is_busy = writes & (next_examples < count)
        new_rows = _Rows(examples, is_busy, initial_states(examples), cache=None)

        cache = rows.cache
        rows = jax.tree.map(
            lambda old, new: old.at[free_rows].set(new), rows._replace(cache=None), new_rows
        )
        if cache is not None:
            model_rows = hypothesis_count * free_rows[:, None] + jnp.arange(hypothesis_count)
            cache = with_sources(cache, examples, model_rows)
            if cache.source_mean is not None:
                means = means.at[examples].set(cache.source_mean[model_rows[:, 0]])
        return rows._replace(cache=cache), means

    def advance(rows: _Rows) -> _Rows:
        """Runs one pass of the model, and one step of the search in each row that is ready."""
        query = jax.vmap(search.query)(rows.states)
        flat_query = jax.tree.map(lambda x: x.reshape(-1, x.shape[-1]), query)
        result = model(rows.examples.repeat(hypothesis_count), flat_query, rows.cache)
        prediction, is_ready = _group_by_example(result, query, hypothesis_count)

        stepped_states = jax.vmap(search.step)(rows.states, prediction, keys[rows.examples])
        moves = is_ready & rows.is_busy
        states = _where(moves, stepped_states, rows.states)

        # A hypothesis takes over the cache of the one that it went on from.
        cache = result.cache
        parents = jax.vmap(search.parents)(states)
        if parents is not None:
            parents = jnp.where(moves[:, None], parents, jnp.arange(hypothesis_count))
            parent_rows = parents + hypothesis_count * jnp.arange(row_count)[:, None]
            cache = jax.tree.map(lambda x: x[parent_rows.ravel()], cache)

        is_busy = rows.is_busy & ~jax.vmap(search.done)(states)
        return _Rows(rows.examples, is_busy, states, cache)

    def turn(loop: _LoopState) -> _LoopState:
        """Hands examples out, and works until the rows for the next ones are free."""
        started, means = take_examples(loop.rows, loop.next_example, loop.decoded.source_means)
        next_example = loop.next_example + at_once

        # After the last examples, all rows must finish.
        max_busy = jnp.where(next_example < count, row_count - at_once, 0)
        rows = jax.lax.while_loop(lambda rows: rows.is_busy.sum() > max_busy, advance, started)

        # The rows that have just finished store their outputs. The others aim past the end.
        has_finished = started.is_busy & ~rows.is_busy
        indices = jnp.where(has_finished, rows.examples, len(keys))
        canvases = jax.vmap(search.output)(rows.states)
        outputs = jax.tree.map(
            lambda old, new: old.at[indices].set(new, mode="drop"), loop.decoded.outputs, canvases
        )
        return _LoopState(next_example, rows, Decoded(outputs, means))

    idle_rows = _Rows(
        examples=jnp.zeros(row_count, jnp.int32),
        is_busy=jnp.zeros(row_count, bool),
        states=_zeros(row_count, state_shapes),
        cache=allocate_cache(row_count * hypothesis_count, query_shapes),
    )
    output_shapes = jax.eval_shape(jax.vmap(search.output), state_shapes)
    means = idle_rows.cache.source_mean if idle_rows.cache else None
    loop = _LoopState(jnp.int32(0), idle_rows, _zeros(len(keys), Decoded(output_shapes, means)))
    loop = jax.lax.while_loop(lambda loop: loop.next_example < count, turn, loop)
    return loop.decoded


def _group_by_example(
    result: Pass, query: Query, hypothesis_count: int
) -> tuple[Prediction, Bool[Array, "B"]]:
    """Returns the prediction and `is_ready` with a row for each example, not each hypothesis."""
    # All but the logits, forms and penalties are the same for an example's hypotheses.
    prediction = jax.tree.map(lambda x: x[::hypothesis_count], result.prediction)
    is_ready = result.is_ready[::hypothesis_count]
    logits, forms, penalties = jax.tree.map(
        lambda x: x.reshape(*query.read.shape, -1),
        (result.prediction.logits, result.prediction.forms, result.prediction.penalties),
    )
    return prediction._replace(logits=logits, forms=forms, penalties=penalties), is_ready


def _zeros(row_count: int, shapes: Any) -> Any:
    """Returns a tree of zeros with these shapes, but with this many rows."""
    return jax.tree.map(lambda x: jnp.zeros((row_count, *x.shape[1:]), x.dtype), shapes)


def _where(condition: Bool[Array, "B"], if_true: Tree, if_false: Tree) -> Tree:
    """Takes each row of a tree from one of two trees."""
    return jax.tree.map(functools.partial(jax.vmap(jnp.where), condition), if_true, if_false)
