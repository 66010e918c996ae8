"""How a step of the loop gets its logits: from a whole pass, or from one block and a cache."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from bison_jax.decoding.loop import View
from bison_jax.method import blocks
from bison_jax.method.layout import slot_states
from bison_jax.models import masked_lm
from bison_jax.models.layers import Cache, Params, TransformerConfig, empty_cache

_SOURCE_WIDTHS = (
    *range(16, 128, 16),
    *range(128, 256, 32),
    *(256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048, 3072, 4096, 6144),
)
# A step from a cache is cheap only beside many others, so its buckets are few and well filled.
CACHED_BUCKETS = (64, 128, 256, 512, 1024, 2048, 4096)
_ROWS_PER_NEW_SOURCE = 16  # About one row in so many finishes in a step.


class Sources(NamedTuple):
    """A chunk's sources: NumPy arrays on the host, JAX arrays in the loop."""

    ids: Any  # [N, S]
    lengths: Any  # [N]


class Layout(Protocol):
    """Hashable, since the compiled program depends on it."""

    @property
    def slot_count(self) -> int: ...

    @property
    def block_size(self) -> int: ...

    @property
    def is_causal(self) -> bool: ...

    @property
    def bucket_widths(self) -> tuple[int, ...]:
        """What sources are padded to. Each width is one compiled program."""

    def default_rows(self, examples: int, on_cpu: bool) -> int:
        """At most how many rows one device should set to work on so many examples."""

    def empty_cache(self, rows: int, source_width: int) -> Any: ...

    def logits(
        self, params: Params, sources: Sources, view: View, cache: Any
    ) -> tuple[jax.Array, Any]: ...


@dataclass(frozen=True)
class FullLayout:
    """The paper's. The source attends to the slots, so nothing can be cached."""

    encoder: TransformerConfig
    slot_count: int
    bucket_widths: ClassVar = _SOURCE_WIDTHS
    is_causal: ClassVar = False

    @property
    def block_size(self) -> int:
        return self.slot_count

    def default_rows(self, examples: int, on_cpu: bool) -> int:
        # A CPU pays in full for a row that idles.
        return min(4, examples // 16) if on_cpu else 32

    def empty_cache(self, rows: int, source_width: int) -> None:
        return None

    def logits(
        self, params: Params, sources: Sources, view: View, cache: None
    ) -> tuple[jax.Array, None]:
        ids, lengths = sources.ids[view.examples], sources.lengths[view.examples]
        states = slot_states(self.encoder, params, ids, lengths, view.ids, view.visible, view.read)
        return masked_lm.logits(self.encoder, params, states), None


@dataclass(frozen=True)
class BlockLayout:
    """Each row keeps the keys and values of its source and of its finished blocks."""

    encoder: TransformerConfig
    slot_count: int
    block_size: int
    bucket_widths: ClassVar = CACHED_BUCKETS
    is_causal: ClassVar = False

    def default_rows(self, examples: int, on_cpu: bool) -> int:
        return cached_rows(examples, on_cpu)

    def empty_cache(self, rows: int, source_width: int) -> Cache:
        whole_blocks = self.slot_count + -self.slot_count % self.block_size
        return empty_cache(self.encoder, rows, source_width + whole_blocks)

    def logits(
        self, params: Params, sources: Sources, view: View, cache: Cache
    ) -> tuple[jax.Array, Cache]:
        source_cache = functools.partial(blocks.source_cache, self.encoder, params)
        states, cache = blocks.block_states(
            self.encoder,
            params,
            cache=with_new_sources(source_cache, sources, view, cache),
            source_width=sources.ids.shape[1],
            source_lengths=sources.lengths[view.examples],
            start=view.start,
            block_ids=view.ids,
            visible=view.visible,
            read=view.read,
        )
        return masked_lm.logits(self.encoder, params, states), cache


def cached_rows(examples: int, on_cpu: bool) -> int:
    # More rows share each reading of the weights, but idle while the longest output ends.
    return min(8, round(examples**0.5 / 1.5)) if on_cpu else 64


def with_new_sources(
    source_cache: Callable[[jax.Array, jax.Array], Cache],  # of ids [B, S] and lengths [B]
    sources: Sources,
    view: View,
    cache: Cache,
) -> Cache:
    """Encodes the sources of the rows that have just taken an example, a few at a time.

    Done here and not before the loop, the cache needs room for the rows, not the chunk.
    """
    row_count, source_width = len(view.examples), sources.ids.shape[1]
    at_once = max(1, row_count // _ROWS_PER_NEW_SOURCE)
    (new_rows,) = jnp.nonzero(view.is_new, size=row_count + at_once, fill_value=row_count)
    # The bucket is wide, so a source is encoded at a width of its own.
    floor = max((width for width in CACHED_BUCKETS if width < source_width), default=0)
    widths = [*(width for width in _SOURCE_WIDTHS if floor < width < source_width), source_width]

    def encode(width: int, ids: jax.Array, lengths: jax.Array) -> Cache:
        padding = ((0, 0), (0, 0), (0, source_width - width), (0, 0))
        return jax.tree.map(lambda x: jnp.pad(x, padding), source_cache(ids[:, :width], lengths))

    def encode_some(turn: jax.Array, cache: Cache) -> Any:
        rows = jax.lax.dynamic_slice_in_dim(new_rows, turn * at_once, at_once)
        # This `where` also ties a lone row to the turn. Else XLA would lift the encoder out of
        # this loop, and run it in every step.
        examples = jnp.where(rows < row_count, view.examples.at[rows].get(mode="clip"), 0)
        ids, lengths = sources.ids[examples], sources.lengths[examples]
        branches = [functools.partial(encode, width) for width in widths]
        encoded = jax.lax.switch((jnp.array(widths) < lengths.max()).sum(), branches, ids, lengths)
        return jax.tree.map(
            lambda old, new: old.at[rows, :, :source_width].set(new, mode="drop"), cache, encoded
        )

    return jax.lax.fori_loop(0, (view.is_new.sum() + at_once - 1) // at_once, encode_some, cache)
