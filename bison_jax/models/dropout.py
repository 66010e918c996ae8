"""This dropout hashes its random bits from the key, which costs next to nothing."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp

# These are the multipliers of MurmurHash3's finaliser.
_FIRST_MULTIPLIER = 0x85EBCA6B
_SECOND_MULTIPLIER = 0xC2B2AE35


class Dropout(nn.Module):
    """Applies dropout if the call has a "dropout" key, and else returns its input."""

    rate: float

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        return apply_dropout(x, self.rate, self.make_rng("dropout"))


def apply_dropout(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    keep = random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)


def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns 32 random bits for each element, as a keyed hash of its index.

    On a CPU, `jax.random` makes several passes over memory per array. These few integer
    operations fuse into the multiplication that uses them, forwards and backwards.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for key_word in jax.random.key_data(key)[:2]:
        bits ^= key_word
        bits ^= bits >> 16
        bits *= jnp.uint32(_FIRST_MULTIPLIER)
        bits ^= bits >> 13
        bits *= jnp.uint32(_SECOND_MULTIPLIER)
    return bits
