"""From any number of sources to a few fixed shapes for the compiled loop, on all devices."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from bison_jax import parallel
from bison_jax.data.batches import TokenIds, pad
from bison_jax.decoding.layouts import Layout, Sources
from bison_jax.decoding.loop import Drafts, decode
from bison_jax.decoding.strategies import Strategy
from bison_jax.models import bert
from bison_jax.text.tokenizer import SpecialTokens

# Rows stand idle while a chunk's last examples finish. Long chunks make that rare.
_EXAMPLES_PER_ROW = 32


class Output(NamedTuple):
    token_ids: list[int]
    order: list[int]
    steps: int


@dataclass(frozen=True)
class Decoder:
    """All that the compiled program depends on, apart from its shapes."""

    layout: Layout
    special: SpecialTokens
    strategy: Strategy
    source_limit: int


def decode_sources(
    decoder: Decoder,
    params: bert.Params,  # replicated
    sources: Sequence[TokenIds],
    batch_size: int | None,
) -> Iterator[dict[int, Output]]:
    """Yields the outputs a chunk at a time, by the index of their source."""
    devices = parallel.device_count()
    for width, members in _buckets(sources, decoder).items():
        rows = _rows_per_device(decoder.layout, len(members), batch_size)
        chunk_size = rows * _EXAMPLES_PER_ROW
        for start in range(0, len(members), devices * chunk_size):
            chunk = members[start : start + devices * chunk_size]
            shares = [chunk[device::devices] for device in range(devices)]
            padded = [pad([sources[i] for i in share], chunk_size, width) for share in shares]
            ids, lengths = map(np.stack, zip(*padded, strict=True))
            counts = np.array([len(share) for share in shares], np.int32)
            drafts = jax.device_get(_compiled(decoder, rows)(params, ids, lengths, counts))
            yield {
                index: _output(drafts, device, place)
                for device, share in enumerate(shares)
                for place, index in enumerate(share)
            }


def _rows_per_device(layout: Layout, source_count: int, batch_size: int | None) -> int:
    """A few sources get fewer rows: a power of two, to keep the number of programs small."""
    examples = math.ceil(source_count / parallel.device_count())
    if batch_size:
        most = math.ceil(batch_size / parallel.device_count())
    else:
        most = 1 << int(math.log2(layout.default_rows(examples, parallel.platform() == "cpu") or 1))
    return min(most, 1 << (examples - 1).bit_length())


def _output(drafts: Drafts, device: int, place: int) -> Output:
    kept = (device, place, slice(drafts.length[device, place]))
    steps = int(drafts.steps[device, place])
    return Output(drafts.slot_ids[kept].tolist(), drafts.order[kept].tolist(), steps)


def _buckets(sources: Sequence[TokenIds], decoder: Decoder) -> dict[int, list[int]]:
    """The indices of the sources, by the width that they are padded to."""
    limit = decoder.source_limit
    widths = [width for width in decoder.layout.bucket_widths if width < limit] + [limit]
    buckets = collections.defaultdict(list)
    for index, source in enumerate(sources):
        buckets[next(width for width in widths if width >= len(source))].append(index)
    return buckets


@functools.lru_cache(maxsize=64)
def _compiled(decoder: Decoder, rows: int) -> Callable[..., Any]:
    return parallel.map_devices(functools.partial(_decode_chunk, decoder, rows))


def _decode_chunk(
    decoder: Decoder,
    rows: int,
    params: bert.Params,
    source_ids: jax.Array,
    source_lengths: jax.Array,
    count: jax.Array,
) -> Drafts:
    layout = decoder.layout
    return decode(
        functools.partial(layout.logits, params, Sources(source_ids, source_lengths)),
        layout.empty_cache(rows, source_ids.shape[1]),
        count,
        strategy=decoder.strategy,
        special=decoder.special,
        chunk_size=len(source_ids),
        rows=rows,
        slot_count=layout.slot_count,
        block_size=layout.block_size,
    )
