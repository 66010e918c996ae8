"""One device's program: the scheduler's loop around a network and its cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bison_jax.data.batches import A, Padded
from bison_jax.decoding import scheduler
from bison_jax.decoding.canvas import Canvas
from bison_jax.decoding.searches import Search
from bison_jax.method.network import Network
from bison_jax.method.passes import IMPOSSIBLE, Memory, Pass, Query
from bison_jax.models.layers import Params, empty_cache
from bison_jax.runtime.arrays import Tree

# What sources are padded to. Each bucket is one compiled program.
BUCKETS = (
    *range(16, 128, 16),
    *range(128, 256, 32),
    *(256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144),
)
# A step from a cache is cheap only beside many others, so its buckets are few and well filled.
CACHED_BUCKETS = (64, 128, 256, 512, 1024, 2048, 4096)


def wide_buckets(limit: int, usual: int = 0) -> list[int]:
    """Sources like those of training share one, unless their lengths vary widely."""
    own = next((width for width in BUCKETS if width >= usual), limit) if usual else limit
    widths = (x for x in CACHED_BUCKETS if not usual or x < own / 2 or x >= 2 * own)
    return sorted({limit, *(width for width in (own, *widths) if width < limit)})


class Shape(NamedTuple):
    """How one device works through a chunk."""

    rows: int
    at_once: int  # rows that take examples together
    narrower: tuple[int, ...]  # widths for a pass over sources that all fit, ascending


class Chunk(NamedTuple, Generic[A]):
    """The N examples that one run of the program works through."""

    sources: Padded[A]
    seeds: Int[A, "N 2"]  # the words of each example's random key
    real_count: Int[A, "1"]  # The others only fill it up.
    templates: Padded[A] | None = None  # of T slots each


def decode_chunk(
    network: Network, shape: Shape, params: Params, search: Search, chunk: Chunk[Array]
) -> Canvas:
    def sources_of(examples: Array) -> Padded[Array]:
        return jax.tree.map(lambda x: x[examples], chunk.sources)

    def model(examples: Array, query: Query, memory: Memory | None) -> Pass:
        run_pass = functools.partial(network.run_pass, params, query=query, memory=memory)
        narrower = () if memory else shape.narrower
        return at_narrowest(run_pass, sources_of(examples), narrower, _with_more_columns)

    def with_sources(memory: Memory, examples: Array, rows: Int[Array, "new hypotheses"]) -> Memory:
        """Done here and not before the loop, the cache needs room for the rows, not the chunk."""
        encode = functools.partial(network.prefill, params)
        encoded = at_narrowest(encode, sources_of(examples), shape.narrower, _as_wide_as)
        return put_into(memory, rows, encoded)

    return scheduler.decode(
        search,
        model=model,
        sources=chunk.sources,
        keys=jax.random.wrap_key_data(chunk.seeds, impl="threefry2x32"),
        count=chunk.real_count[0],
        row_count=shape.rows,
        at_once=shape.at_once,
        empty_memory=functools.partial(empty_memory, network, params, chunk.sources.ids.shape[1]),
        with_sources=with_sources,
        templates=chunk.templates,
    )


def empty_memory(
    network: Network, params: Params, width: int, rows: int, query: Query
) -> Memory | None:
    if (config := network.cache_config) is None:
        return None
    sources = Padded(jnp.zeros((rows, width), jnp.int32), jnp.zeros(rows, jnp.int32))
    shapes = jax.eval_shape(network.prefill, params, sources)
    entries = network.slot_entries(query.slot_ids.shape[-1], query.read.shape[-1])
    return jax.tree.map(jnp.zeros_like, shapes)._replace(
        layers=empty_cache(config, rows, width + entries),
        tracks=jax.tree.map(
            lambda x: jnp.zeros((rows, entries + 1, *x.shape[2:]), x.dtype), shapes.tracks
        ),
    )


def put_into(memory: Memory, rows: Int[Array, "new hypotheses"], encoded: Memory) -> Memory:
    """The entries of the last example's slots stay, since none is read before it is written."""

    def put(old: Array, new: Array) -> Array:
        return old.at[rows, *map(slice, new.shape[1:])].set(new[:, None])

    return jax.tree.map(put, memory, encoded)


def at_narrowest(
    function: Callable[[Padded[Array]], Tree],
    sources: Padded[Array],
    narrower: Sequence[int],
    widen: Callable[[Tree, Tree], Tree],  # gives its second argument the shapes of the first
) -> Tree:
    """`function(sources)`, without the padding past the first of these widths that all fit."""
    if not narrower:
        return function(sources)
    # Jitted, so that finding the shapes and the widest branch share one trace.
    function = jax.jit(function)
    widest = jax.eval_shape(function, sources)

    def at_width(width: int, sources: Padded[Array]) -> Tree:
        return widen(widest, function(Padded(sources.ids[:, :width], sources.lengths)))

    branches = [functools.partial(at_width, x) for x in (*narrower, sources.ids.shape[1])]
    return jax.lax.switch((jnp.array(narrower) < sources.lengths.max()).sum(), branches, sources)


def _as_wide_as(wide: Memory, found: Memory) -> Memory:
    def padded(like: Array, x: Array) -> Array:
        return jnp.pad(x, [(0, a - b) for a, b in zip(like.shape, x.shape, strict=True)])

    return jax.tree.map(padded, wide, found)


def _with_more_columns(wide: Pass, found: Pass) -> Pass:
    """A pointer has a logit for each place of the source, and so for its padding too."""
    narrow = found.prediction
    more = (0, wide.prediction.logits.shape[2] - narrow.logits.shape[2])
    logits = jnp.pad(narrow.logits, ((0, 0), (0, 0), more), constant_values=IMPOSSIBLE)
    tokens = jnp.pad(narrow.tokens, ((0, 0), more))
    return found._replace(prediction=narrow._replace(logits=logits, tokens=tokens))
