"""One device's program: the scheduler's loop around a network and its cache."""

import functools
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bison_jax.data.batches import A, Padded
from bison_jax.decoding import scheduler
from bison_jax.decoding.draft import Draft
from bison_jax.decoding.options import Options
from bison_jax.decoding.rules import BANNED_LOGIT
from bison_jax.decoding.searches import SEARCHES
from bison_jax.kinds.base import Network
from bison_jax.method.layouts.cached import Memory, RowCache
from bison_jax.method.sequence import Query
from bison_jax.models.layers import Params, empty_cache
from bison_jax.runtime.shapes import Int, Tree

# What sources are padded to. Each bucket is one compiled program.
BUCKETS = (
    *range(16, 128, 16),
    *range(128, 256, 32),
    *(256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144),
)
# A step from a cache is cheap only beside many others, so its buckets are few and well filled.
CACHED_BUCKETS = (64, 128, 256, 512, 1024, 2048, 4096)
_ROWS_PER_NEW_SOURCE = 16  # About one row in so many finishes in a step.


def wide_buckets(limit: int) -> list[int]:
    return [*(width for width in CACHED_BUCKETS if width < limit), limit]


class Chunk(NamedTuple, Generic[A]):
    """The N examples that one run of the program works through."""

    sources: Padded[A]
    seeds: Int[A, "N 2"]  # the words of each example's random key
    real_count: A  # The others only fill it up.
    templates: Padded[A] | None = None  # of T slots each


def decode_chunk(
    params: Params,
    chunk: Chunk[Array],
    options: Options,
    *,
    network: Network,
    row_count: int,
    narrower: tuple[int, ...] = (),  # widths for the steps whose sources all fit, ascending
) -> Draft:
    slot_count, width = len(options.slot_ids), chunk.sources.ids.shape[1]

    def model(rows: scheduler.Rows, query: Query, cache: Memory) -> scheduler.Answer:
        sources = jax.tree.map(lambda x: x[rows.examples], chunk.sources)
        if cache:
            cache = with_new_sources(network, params, sources, rows.is_new, cache)
        answer = at_narrowest(
            lambda cut: network.answer(params, cut, query, cache),
            sources,
            narrower,
            _with_more_tokens,
        )
        if options.strategy.needs_all_tokens:
            return answer.for_all_tokens(network.config.vocab_size)
        return answer

    search = next(search for search in SEARCHES if search.suits(options))
    return scheduler.decode(
        search(options, network.slots_per_block(slot_count)),
        model=model,
        empty_memory=lambda rows: empty_memory(network, params, rows, width, options),
        sources=chunk.sources,
        keys=jax.random.wrap_key_data(chunk.seeds, impl="threefry2x32"),
        count=chunk.real_count,
        row_count=row_count,
        templates=chunk.templates,
    )


def empty_memory(
    network: Network, params: Params, rows: int, width: int, options: Options
) -> Memory:
    if (config := network.cache_config) is None:
        return None
    sources = Padded(jnp.zeros((rows, width), jnp.int32), jnp.zeros(rows, jnp.int32))
    shapes = jax.eval_shape(network.first_cache, params, sources)
    entries = network.slot_entries(len(options.slot_ids), options.drafts)
    return jax.tree.map(jnp.zeros_like, shapes)._replace(
        layers=empty_cache(config, rows, width + entries),
        cursors=jax.tree.map(
            lambda x: jnp.zeros((rows, entries + 1, *x.shape[2:]), x.dtype), shapes.cursors
        ),
    )


def with_new_sources(
    network: Network, params: Params, sources: Padded[Array], is_new: Array, cache: RowCache
) -> RowCache:
    """Encodes the sources of the rows that have just taken an example, a few at a time.

    Done here and not before the loop, the cache needs room for the rows, not the chunk.
    """
    row_count, bucket = sources.ids.shape
    at_once = max(1, row_count // _ROWS_PER_NEW_SOURCE)
    (new_rows,) = jnp.nonzero(is_new, size=row_count + at_once, fill_value=row_count)
    # The bucket is wide, so a source is encoded at a width of its own.
    floor = max((width for width in CACHED_BUCKETS if width < bucket), default=0)
    narrower = [width for width in BUCKETS if floor < width < bucket]

    def as_wide_as(wide: Array, new: Array) -> Array:
        return jnp.pad(new, [(0, a - b) for a, b in zip(wide.shape, new.shape, strict=True)])

    def put(rows: Array, old: Array, new: Array) -> Array:
        """The entries of the last example's slots stay, since none is read before it is written."""
        return old.at[rows, *map(slice, new.shape[1:])].set(new, mode="drop")

    def encode_some(turn: Array, cache: RowCache) -> RowCache:
        rows = jax.lax.dynamic_slice_in_dim(new_rows, turn * at_once, at_once)
        ids, lengths = (x.at[rows].get(mode="clip") for x in sources)
        # This `where` also ties a lone row to the turn. Else XLA would lift the encoder out of
        # this loop, and run it in every step.
        is_real = rows < row_count
        some = Padded(jnp.where(is_real[:, None], ids, 0), jnp.where(is_real, lengths, 1))
        encode = functools.partial(network.first_cache, params)
        encoded = at_narrowest(encode, some, narrower, functools.partial(jax.tree.map, as_wide_as))
        return jax.tree.map(functools.partial(put, rows), cache, encoded)

    return jax.lax.fori_loop(0, (is_new.sum() + at_once - 1) // at_once, encode_some, cache)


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


def _with_more_tokens(wide: scheduler.Answer, answer: scheduler.Answer) -> scheduler.Answer:
    """A pointer has a logit for each place of the source, and so for its padding too."""
    if answer.tokens is None:
        return answer
    more = (0, wide.logits.shape[2] - answer.logits.shape[2])
    logits = jnp.pad(answer.logits, ((0, 0), (0, 0), more), constant_values=BANNED_LOGIT)
    return answer._replace(logits=logits, tokens=jnp.pad(answer.tokens, ((0, 0), more)))
