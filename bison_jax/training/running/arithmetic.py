"""Estimates how much work training is. Attention's own products are left out."""

import functools
from typing import NamedTuple

import jax

from bison_jax.data.batches import Batches
from bison_jax.method.network import Network

# For each token, a weight costs a multiplication and an addition in the forward pass. One that
# trains costs twice as many again in the backward pass.
_OPERATIONS_PER_FROZEN_WEIGHT = 2
_OPERATIONS_PER_TRAINED_WEIGHT = 6


class Work(NamedTuple):
    """Counts what some training has processed."""

    examples: float = 0
    tokens: float = 0
    operations: float = 0  # floating-point, forwards and backwards

    def plus(self, other: "Work") -> "Work":
        return Work(
            self.examples + other.examples,
            self.tokens + other.tokens,
            self.operations + other.operations,
        )

    def per_second(self, seconds: float) -> "Work":
        return Work(self.examples / seconds, self.tokens / seconds, self.operations / seconds)


def work(network: Network, *, examples: int, sources: float, targets: float, slots: float) -> Work:
    """Returns the work of training on this many examples.

    `sources` and `targets` count the tokens of all examples, and `slots` the slots of one.
    """
    slot_tokens = examples * network.tokens_after_source(slots, targets / examples)
    per_source_token, per_slot_token = _operations_per_token(network)
    per_target_token = _OPERATIONS_PER_TRAINED_WEIGHT * network.config.width * network.head_size
    layer_operations = per_source_token * sources + per_slot_token * slot_tokens
    head_operations = per_target_token * targets
    return Work(examples, sources + slot_tokens, layer_operations + head_operations)


def work_at(network: Network, batches: Batches, step: int) -> Work:
    """Returns the work of that step on all hosts, without padding."""
    examples, sources, targets = batches.sizes_at(step)
    slots = batches.slots_at(step)
    return work(network, examples=examples, sources=sources, targets=targets, slots=slots)


def weight_count(network: Network) -> int:
    return sum(shape.size for shape in jax.tree.leaves(network.shapes))


@functools.cache
def _operations_per_token(network: Network) -> tuple[int, int]:
    """Returns what the layers cost for a token of the source, and for a slot."""
    source_parts, slot_parts = network.source_and_slot_parts()
    return _layer_operations(network, source_parts), _layer_operations(network, slot_parts)


def _layer_operations(network: Network, parts: list[str]) -> int:
    """Returns what one token costs in the layers among these parts of the parameters."""
    operations = 0
    for path, shape in jax.tree.leaves_with_path(network.shapes):
        part = path[0].key
        if part not in parts or "layer_" not in jax.tree_util.keystr(path):
            continue
        if part in network.frozen:
            operations += shape.size * _OPERATIONS_PER_FROZEN_WEIGHT
        else:
            operations += shape.size * _OPERATIONS_PER_TRAINED_WEIGHT
    return operations
