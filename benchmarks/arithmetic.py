"""The floating-point operations that generating an example cannot do without."""

from benchmarks.workload import Pair
from bison_jax.models.layers import TransformerConfig


def full_layout(encoder: TransformerConfig, pair: Pair, slot_count: int) -> int:
    """A whole pass for each step, with no padding."""
    length = len(pair.source) + slot_count
    return len(pair.target) * _pass(encoder, length, keys=length, read=1)


def block_layout(encoder: TransformerConfig, pair: Pair, block_size: int) -> int:
    """The source once, a block for each step, and each finished block once more."""
    total = _pass(encoder, len(pair.source), keys=len(pair.source), read=0)
    for slot in range(len(pair.target)):
        keys = len(pair.source) + (slot // block_size + 1) * block_size
        total += _pass(encoder, block_size, keys, read=1)
        if slot and slot % block_size == 0:
            total += _pass(encoder, block_size, keys - block_size, read=0)
    return total


def dense_shapes(encoder: TransformerConfig) -> list[tuple[int, int]]:
    """[out, in] of the layers' weights, in the order of their use."""
    width, wide = encoder.width, encoder.mlp_width
    return encoder.layers * [*4 * [(width, width)], (wide, width), (width, wide)]


def _pass(encoder: TransformerConfig, tokens: int, keys: int, read: int) -> int:
    """In the last layer only keys and values are needed, except at the slots read."""
    width = encoder.width
    key_and_value = 2 * width * width
    rest = 2 * width * (width + encoder.mlp_width + keys)
    head = width * (width + encoder.vocab_size)
    layers = tokens * (encoder.layers * key_and_value + (encoder.layers - 1) * rest)
    return 2 * (layers + read * (rest + head))
