"""Counts the floating-point operations that generating an example cannot do without."""

from benchmarks.workload import Pair
from bison_jax.models.layers import TransformerConfig


def full_layout(encoder: TransformerConfig, pair: Pair, slot_count: int) -> int:
    """Counts a whole pass for each step, with no padding."""
    length = len(pair.source) + slot_count
    steps = len(pair.target)
    return steps * _pass_operations(encoder, tokens=length, keys=length, read_slots=1)


def block_layout(encoder: TransformerConfig, pair: Pair, block_size: int) -> int:
    """Counts the source once, a block for each step, and each finished block once more."""
    source_length = len(pair.source)
    total = _pass_operations(encoder, tokens=source_length, keys=source_length, read_slots=0)
    for slot in range(len(pair.target)):
        finished_blocks, offset = divmod(slot, block_size)
        prefix_length = source_length + finished_blocks * block_size
        keys = prefix_length + block_size
        total += _pass_operations(encoder, tokens=block_size, keys=keys, read_slots=1)
        if finished_blocks > 0 and offset == 0:  # The block before has just been finished.
            total += _pass_operations(encoder, tokens=block_size, keys=prefix_length, read_slots=0)
    return total


def dense_shapes(encoder: TransformerConfig) -> list[tuple[int, int]]:
    """Returns the [out, in] shapes of the layers' weights, in the order of their use."""
    attention = 4 * [(encoder.width, encoder.width)]  # query, key, value and output
    mlp = [(encoder.mlp_width, encoder.width), (encoder.width, encoder.mlp_width)]
    return encoder.layers * (attention + mlp)


def _pass_operations(encoder: TransformerConfig, tokens: int, keys: int, read_slots: int) -> int:
    """Counts one pass in which so many tokens attend to so many keys.

    In the last layer only keys and values are needed, except at the slots that are read.
    """
    # These count the multiplications for one token. Each comes with an addition.
    width = encoder.width
    key_and_value = 2 * width * width
    rest_of_layer = 2 * width * (width + encoder.mlp_width + keys)
    head = width * (width + encoder.vocab_size)

    per_token = encoder.layers * key_and_value + (encoder.layers - 1) * rest_of_layer
    per_read_slot = rest_of_layer + head
    return 2 * (tokens * per_token + read_slots * per_read_slot)
