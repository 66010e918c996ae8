"""`decode_chunk` is the program of one device: the scheduler's loop around a network."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Int

from bison_jax.data.batches import ArrayT, Padded
from bison_jax.decoding import scheduler
from bison_jax.decoding.searches import Search
from bison_jax.method.network import Network
from bison_jax.method.passes import IMPOSSIBLE, DecodeCache, Pass, Query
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


def wide_buckets(limit: int, usual_length: int = 0) -> list[int]:
    """Returns a few widths. Sources like those of training share one, unless they vary widely."""
    widths = list(CACHED_BUCKETS)
    if usual_length:
        usual_width = next((width for width in BUCKETS if width >= usual_length), limit)
        widths = [width for width in widths if not usual_width / 2 <= width < 2 * usual_width]
        widths.append(usual_width)
    return [*sorted(width for width in widths if width < limit), limit]


class Shape(NamedTuple):
    """A shape says how one device works through a chunk."""

    rows: int
    rows_per_turn: int  # This many rows take new examples together.
    narrower: tuple[int, ...]  # widths for a pass over sources that all fit, ascending


class Chunk(NamedTuple, Generic[ArrayT]):
    """A chunk holds the N examples that one run of the program works through."""

    sources: Padded[ArrayT]
    seeds: Int[ArrayT, "N 2"]  # the words of each example's random key
    real_count: Int[ArrayT, "1"]  # The others only fill it up.
    writes: Bool[ArrayT, "1"]  # Otherwise the sources are only encoded.
    templates: Padded[ArrayT] | None = None  # of T slots each


def decode_chunk(
    network: Network, shape: Shape, params: Params, search: Search, chunk: Chunk[Array]
) -> scheduler.Decoded:
    """Returns the output for each example of the chunk."""

    def sources_of(examples: Array) -> Padded[Array]:
        return jax.tree.map(lambda x: x[examples], chunk.sources)

    def model(examples: Array, query: Query, cache: DecodeCache | None) -> Pass:
        run_pass = functools.partial(network.run_pass, params, query=query, cache=cache)
        narrower = () if cache else shape.narrower
        return at_narrowest(run_pass, sources_of(examples), narrower, _with_more_columns)

    def with_sources(
        cache: DecodeCache, examples: Array, rows: Int[Array, "new hypotheses"]
    ) -> DecodeCache:
        """Encodes new sources within the loop, so the cache needs room only for the rows."""
        encode = functools.partial(network.prefill, params)
        encoded = at_narrowest(encode, sources_of(examples), shape.narrower, _as_wide_as)
        return put_into(cache, rows, encoded)

    return scheduler.decode(
        search,
        model=model,
        sources=chunk.sources,
        keys=jax.random.wrap_key_data(chunk.seeds, impl="threefry2x32"),
        count=chunk.real_count[0],
        row_count=shape.rows,
        at_once=shape.rows_per_turn,
        allocate_cache=functools.partial(empty_memory, network, params, chunk.sources.ids.shape[1]),
        with_sources=with_sources,
        templates=chunk.templates,
        writes=chunk.writes[0],
    )


def empty_memory(
    network: Network, params: Params, width: int, rows: int, query: Query
) -> DecodeCache | None:
    """Returns a cache of zeros with room for a source and its slots, if the network has one."""
    config = network.cache_config
    if config is None:
        return None
    sources = Padded(jnp.zeros((rows, width), jnp.int32), jnp.zeros(rows, jnp.int32))
    shapes = jax.eval_shape(network.prefill, params, sources)
    entries = network.slot_cache_size(query.slot_ids.shape[-1], query.read.shape[-1])

    def empty_track(first_slot: Array) -> Array:
        return jnp.zeros((rows, entries + 1, *first_slot.shape[2:]), first_slot.dtype)

    return jax.tree.map(jnp.zeros_like, shapes)._replace(
        layers=empty_cache(config, rows, width + entries),
        tracks=jax.tree.map(empty_track, shapes.tracks),
    )


def put_into(
    cache: DecodeCache, rows: Int[Array, "new hypotheses"], encoded: DecodeCache
) -> DecodeCache:
    """Writes new sources into these rows, once for each hypothesis.

    The entries of the last example's slots stay, since none is read before it is written.
    """

    def put(old: Array, new: Array) -> Array:
        corner = [slice(size) for size in new.shape[1:]]
        return old.at[rows, *corner].set(new[:, None])

    return jax.tree.map(put, cache, encoded)


def at_narrowest(
    function: Callable[[Padded[Array]], Tree],
    sources: Padded[Array],
    narrower: Sequence[int],
    widen: Callable[[Tree, Tree], Tree],  # gives its second argument the shapes of the first
) -> Tree:
    """Calls `function(sources)` without the padding past the first of these widths that all fit."""
    if not narrower:
        return function(sources)
    # Jitted, so that finding the shapes and the widest branch share one trace.
    function = jax.jit(function)
    widest = jax.eval_shape(function, sources)

    def at_width(width: int, sources: Padded[Array]) -> Tree:
        return widen(widest, function(Padded(sources.ids[:, :width], sources.lengths)))

    widths = (*narrower, sources.ids.shape[1])
    branches = [functools.partial(at_width, width) for width in widths]
    first_that_fits = (jnp.array(narrower) < sources.lengths.max()).sum()
    return jax.lax.switch(first_that_fits, branches, sources)


def _as_wide_as(wide: DecodeCache, narrow: DecodeCache) -> DecodeCache:
    def padded(like: Array, array: Array) -> Array:
        sizes = zip(like.shape, array.shape, strict=True)
        return jnp.pad(array, [(0, wanted - size) for wanted, size in sizes])

    return jax.tree.map(padded, wide, narrow)


def _with_more_columns(wide: Pass, narrow: Pass) -> Pass:
    """Pads the logits, since a pointer has one for each place of the source and its padding."""
    prediction = narrow.prediction
    padding = (0, wide.prediction.logits.shape[2] - prediction.logits.shape[2])
    logits = jnp.pad(prediction.logits, ((0, 0), (0, 0), padding), constant_values=IMPOSSIBLE)
    tokens = jnp.pad(prediction.tokens, ((0, 0), padding))
    return narrow._replace(prediction=prediction._replace(logits=logits, tokens=tokens))
