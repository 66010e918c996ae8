"""About how much work training is. Attention's own products are left out."""

import functools
from typing import NamedTuple

import jax

from bison_jax.data.batches import Batches
from bison_jax.method.network import Network


class Work(NamedTuple):
    examples: float = 0
    tokens: float = 0
    operations: float = 0  # floating-point, forwards and backwards


def work(network: Network, *, examples: int, sources: float, targets: float, slots: float) -> Work:
    """`sources` and `targets` count the tokens of all examples, and `slots` those of one."""
    slot_tokens = examples * network.slot_tokens(slots, targets / examples)
    per_source_token, per_slot_token = _operations_per_token(network)
    head = 6 * network.config.width * network.head_size
    operations = per_source_token * sources + per_slot_token * slot_tokens + head * targets
    return Work(examples, sources + slot_tokens, operations)


def work_at(network: Network, batches: Batches, step: int) -> Work:
    """What that step does on all hosts, without padding."""
    examples, sources, targets = batches.sizes_at(step)
    slots = batches.slots_at(step)
    return work(network, examples=examples, sources=sources, targets=targets, slots=slots)


def weight_count(network: Network) -> int:
    return sum(x.size for x in jax.tree.leaves(network.shapes))


@functools.cache
def _operations_per_token(network: Network) -> list[int]:
    """A layer's weight costs 6 operations for each token that it meets, and 2 if it is frozen."""
    return [
        sum(
            x.size * (2 if path[0].key in network.frozen else 6)
            for path, x in jax.tree.leaves_with_path(network.shapes)
            if path[0].key in parts and "layer_" in jax.tree_util.keystr(path)
        )
        for parts in network.parts_met()
    ]
