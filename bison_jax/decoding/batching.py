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
from bison_jax.data.batches import TokenIds, pad, padded_width
from bison_jax.decoding.layouts import FullLayout, Layout, Sources
from bison_jax.decoding.loop import Drafts, decode
from bison_jax.decoding.strategies import Strategy
from bison_jax.decoding.tokens import Knobs, Rules
from bison_jax.models.layers import Params

# Rows stand idle while a chunk's last examples finish. Long chunks make that rare.
EXAMPLES_PER_ROW = 32


class Output(NamedTuple):
    token_ids: list[int]
    order: list[int]
    log_probs: list[float]
    steps: int


@dataclass(frozen=True)
class Decoder:
    """All that the compiled program depends on, apart from its shapes."""

    layout: Layout
    rules: Rules
    strategy: Strategy
    source_limit: int

    @property
    def widths(self) -> list[int]:
        layout, limit = self.layout, self.source_limit
        # Where each step is a whole pass, its length is to suit the device.
        is_whole = isinstance(layout, FullLayout)
        step = parallel.length_step(parallel.platform()) if is_whole else 1
        return sorted(
            {
                limit,
                *(
                    padded_width(width, layout.slot_count, step, limit)
                    for width in layout.bucket_widths
                ),
            }
        )

    @property
    def plain_knobs(self) -> Knobs:
        slot_count = self.layout.slot_count
        return Knobs(np.full(slot_count, self.rules.special.mask, np.int32), slot_count, 0)


def decode_sources(
    decoder: Decoder,
    params: Params,  # replicated
    sources: Sequence[TokenIds],
    batch_size: int | None,
    knobs: Knobs | None = None,
    seeds: Sequence[TokenIds] | None = None,  # two words for each source, to sample with
) -> Iterator[dict[int, Output]]:
    """Yields the outputs a chunk at a time, by the index of their source."""
    devices = parallel.device_count()
    for width, members in _buckets(sources, decoder.widths).items():
        rows = _rows_per_device(decoder.layout, len(members), batch_size)
        chunk_size = devices * rows * EXAMPLES_PER_ROW
        for start in range(0, len(members), chunk_size):
            chunk = members[start : start + chunk_size]
            shares = [chunk[device::devices] for device in range(devices)]
            examples = [[(sources[i], seeds[i] if seeds else ()) for i in s] for s in shares]
            drafts = _run(decoder, params, knobs or decoder.plain_knobs, examples, rows, width)
            yield {
                index: _output(drafts, device, place)
                for device, share in enumerate(shares)
                for place, index in enumerate(share)
            }


def warm_up(
    decoder: Decoder, params: Params, knobs: Knobs, most_sources: int, batch_size: int | None
) -> None:
    """Compiles every program that a call with up to `most_sources` could need."""
    counts = range(1, most_sources + 1)
    for rows in {_rows_per_device(decoder.layout, count, batch_size) for count in counts}:
        for width in decoder.widths:
            _run(decoder, params, knobs, [[]] * parallel.device_count(), rows, width)


def _run(
    decoder: Decoder,
    params: Params,
    knobs: Knobs,
    shares: list[list[tuple[TokenIds, TokenIds]]],  # each device's sources, with their seeds
    rows: int,
    width: int,
) -> Drafts:
    def inputs(share: list[tuple[TokenIds, TokenIds]]) -> Any:
        size = rows * EXAMPLES_PER_ROW
        sources = Sources(*pad([source for source, _ in share], size, width))
        seeds, _ = pad([seed for _, seed in share], size, 2)
        return sources, np.int32(len(share)), seeds.view(np.uint32), knobs

    stacked = jax.tree.map(lambda *parts: np.stack(parts), *map(inputs, shares))
    return jax.device_get(_compiled(decoder, rows)(params, *stacked))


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
    per_token = (x[kept].tolist() for x in (drafts.slot_ids, drafts.order, drafts.log_probs))
    token_ids, order, log_probs = per_token
    return Output(token_ids, order, log_probs, int(drafts.steps[device, place]))


def _buckets(sources: Sequence[TokenIds], widths: list[int]) -> dict[int, list[int]]:
    """The indices of the sources, by the width that they are padded to."""
    buckets = collections.defaultdict(list)
    for index, source in enumerate(sources):
        buckets[next(width for width in widths if width >= len(source))].append(index)
    return buckets


@functools.lru_cache(maxsize=64)
def _compiled(decoder: Decoder, rows: int) -> Callable[..., Any]:
    return parallel.map_devices(functools.partial(decode_chunk, decoder, rows))


def decode_chunk(
    decoder: Decoder,
    rows: int,
    params: Params,
    sources: Sources,
    count: jax.Array,
    seeds: jax.Array,
    knobs: Knobs,
) -> Drafts:
    """One device's program."""
    layout = decoder.layout
    return decode(
        functools.partial(layout.logits, params, sources),
        layout.empty_cache(rows, sources.ids.shape[1]),
        count,
        seeds,
        knobs,
        strategy=decoder.strategy,
        rules=decoder.rules,
        rows=rows,
        block_size=layout.block_size,
        is_causal=layout.is_causal,
    )
