"""Dropout whose random bits cost next to nothing."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp


class Dropout(nn.Module):
    """Active when the call has a "dropout" key, and else the identity."""

    rate: float

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.rate == 0 or not self.has_rng("dropout"):
            return x
        return dropped(x, self.rate, self.make_rng("dropout"))


def dropped(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    keep = random_bits(key, x.shape) >= jnp.uint32(rate * 2**32)
    return jnp.where(keep, x / (1 - rate), 0)


def random_bits(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A keyed hash of each element's index.

    On a CPU, `jax.random` makes several passes over memory per array. These few integer
    operations fuse into the multiplication that uses them, forwards and backwards.
    """
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape)
    for word in jax.random.key_data(key)[:2]:
        bits ^= word
        # The constants are those of MurmurHash3's finaliser.
        bits = (bits ^ bits >> 16) * jnp.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * jnp.uint32(0xC2B2AE35)
    return bits
