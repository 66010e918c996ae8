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
_ROWS_PER_NEW_SOURCE = 16  # About one row in so many finishes in a step.
WIDE = 512  # A narrower encoder runs its padding in less time than a width takes to compile.


def wide_buckets(limit: int, usual: int = 0) -> list[int]:
    """Sources like those of training share one, unless their lengths vary widely."""
    own = next((width for width in BUCKETS if width >= usual), limit) if usual else limit
    widths = (x for x in CACHED_BUCKETS if not usual or x < own / 2 or x >= 2 * own)
    return sorted({limit, *(width for width in (own, *widths) if width < limit)})


class Chunk(NamedTuple, Generic[A]):
    """The N examples that one run of the program works through."""

    sources: Padded[A]
    seeds: Int[A, "N 2"]  # the words of each example's random key
    real_count: Int[A, "1"]  # The others only fill it up.
    templates: Padded[A] | None = None  # of T slots each


def decode_chunk(
    network: Network,
    row_count: int,
    narrower: tuple[int, ...],  # widths for the steps whose sources all fit, ascending
    params: Params,
    search: Search,
    chunk: Chunk[Array],
) -> Canvas:
    def model(rows: scheduler.Rows, query: Query, memory: Memory | None) -> Pass:
        sources = jax.tree.map(lambda x: x[rows.examples], chunk.sources)
        if memory:
            memory = with_new_sources(network, params, sources, rows.is_new, memory)
        run_pass = functools.partial(network.run_pass, params, query=query, memory=memory)
        return at_narrowest(run_pass, sources, narrower, _with_more_columns)

    return scheduler.decode(
        search,
        model=model,
        empty_memory=functools.partial(empty_memory, network, params, chunk.sources.ids.shape[1]),
        sources=chunk.sources,
        keys=jax.random.wrap_key_data(chunk.seeds, impl="threefry2x32"),
        count=chunk.real_count[0],
        row_count=row_count,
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


def with_new_sources(
    network: Network, params: Params, sources: Padded[Array], is_new: Array, memory: Memory
) -> Memory:
    """Encodes the sources of the rows that have just taken an example, a few at a time.

    Done here and not before the loop, the cache needs room for the rows, not the chunk.
    """
    row_count, bucket = sources.ids.shape
    at_once = max(1, row_count // _ROWS_PER_NEW_SOURCE)
    (new_rows,) = jnp.nonzero(is_new, size=row_count + at_once, fill_value=row_count)
    # The bucket is wide, so a source is encoded at a width of its own.
    parts = 4 if network.config.width >= WIDE else 2
    narrower = [bucket * part // parts for part in range(1, parts) if bucket >= 8 * parts]

    def as_wide_as(wide: Array, new: Array) -> Array:
        return jnp.pad(new, [(0, a - b) for a, b in zip(wide.shape, new.shape, strict=True)])

    def put(rows: Array, old: Array, new: Array) -> Array:
        """The entries of the last example's slots stay, since none is read before it is written."""
        return old.at[rows, *map(slice, new.shape[1:])].set(new, mode="drop")

    def encode_some(turn: Array, memory: Memory) -> Memory:
        rows = jax.lax.dynamic_slice_in_dim(new_rows, turn * at_once, at_once)
        ids, lengths = (x.at[rows].get(mode="clip") for x in sources)
        # This `where` also ties a lone row to the turn. Else XLA would lift the encoder out of
        # this loop, and run it in every step.
        is_real = rows < row_count
        some = Padded(jnp.where(is_real[:, None], ids, 0), jnp.where(is_real, lengths, 1))
        encode = functools.partial(network.prefill, params)
        encoded = at_narrowest(encode, some, narrower, functools.partial(jax.tree.map, as_wide_as))
        return jax.tree.map(functools.partial(put, rows), memory, encoded)

    return jax.lax.fori_loop(0, (is_new.sum() + at_once - 1) // at_once, encode_some, memory)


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


def _with_more_columns(wide: Pass, found: Pass) -> Pass:
    """A pointer has a logit for each place of the source, and so for its padding too."""
    narrow = found.prediction
    more = (0, wide.prediction.logits.shape[2] - narrow.logits.shape[2])
    logits = jnp.pad(narrow.logits, ((0, 0), (0, 0), more), constant_values=IMPOSSIBLE)
    tokens = jnp.pad(narrow.tokens, ((0, 0), more))
    return found._replace(prediction=narrow._replace(logits=logits, tokens=tokens))
