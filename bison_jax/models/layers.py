"""What the encoders and the baselines' decoder share. B rows, L tokens, K tokens read, H width."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp

from bison_jax.models import fused
from bison_jax.models.dropout import Dropout

Params = dict[str, Any]
Module = TypeVar("Module", bound=nn.Module)

NORMAL = nn.initializers.normal(0.02)
_FEW_TOKENS = 64
_UNSEEN = -1e30  # finite, so that a filler row with nothing to attend to gives no NaN


@dataclass(frozen=True)
class TransformerConfig:
    vocab_size: int
    width: int
    layers: int
    heads: int
    mlp_width: int
    positions: int
    segments: int
    norm_epsilon: float
    dropout: float
    attention_dropout: float
    dtype: str = "float32"  # of matrix products; parameters, norms and softmax stay float32
    fused_attention: str | None = None  # an implementation to try where nothing is learnt
    rematerialize: bool = False


class LayerCache(NamedTuple):
    keys: jax.Array  # [B, heads, entries, H / heads]
    values: jax.Array


Cache = tuple[LayerCache, ...]


def checkpointed(layer: type[Module], config: TransformerConfig) -> type[Module]:
    return nn.remat(layer) if config.rematerialize else layer


def empty_cache(config: TransformerConfig, rows: int, entries: int) -> Cache:
    zeros = jnp.zeros((rows, config.heads, entries, config.width // config.heads), config.dtype)
    return (LayerCache(zeros, zeros),) * config.layers


class Attention(nn.Module):
    config: TransformerConfig

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (
            Dense(self.config, self.config.width) for _ in range(4)
        )
        self.dropout = Dropout(self.config.attention_dropout)

    def entries(
        self, context: jax.Array, cache: LayerCache | None = None, offsets: jax.Array | None = None
    ) -> LayerCache:
        """The keys and values of `context` [B, L, H]: in the cache at `offsets`, or after it."""
        new = LayerCache(self._per_head(self.key(context)), self._per_head(self.value(context)))
        if cache is None:
            return new
        if offsets is None:
            return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), cache, new)
        write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        return jax.tree.map(lambda old, new: write(old, new, offsets), cache, new)

    def __call__(self, x: jax.Array, entries: LayerCache, mask: jax.Array) -> jax.Array:
        """What the tokens `x` [B, K, H] gather from the entries that `mask` shows them."""
        config = self.config
        query = self._per_head(self.query(x)) / math.sqrt(config.width // config.heads)
        if self._may_fuse(query.shape, entries.keys.shape, mask.shape):
            mixed = fused.attend(config.fused_attention, query, *entries, mask)
            return self.output(mixed.swapaxes(1, 2).reshape(x.shape))
        scores = _product(config, "bhqd,bhkd->bhqk", query, entries.keys)
        weights = jax.nn.softmax(scores + jnp.where(mask[:, None], 0, _UNSEEN))
        self.sow("intermediates", "weights", weights)  # kept only where a caller asks
        mixed = _product(config, "bhqk,bhkd->bhqd", self.dropout(weights), entries.values)
        return self.output(mixed.swapaxes(1, 2).reshape(x.shape))

    def _may_fuse(self, *shapes: tuple[int, ...]) -> bool:
        """The fused kind has no dropout, and does not show its weights."""
        name = self.config.fused_attention
        if name is None or self.has_rng("dropout") or self.is_mutable_collection("intermediates"):
            return False
        return fused.works(name, self.config.dtype, *shapes)

    def _per_head(self, x: jax.Array) -> jax.Array:  # [B, heads, tokens, H / heads]
        return x.reshape(*x.shape[:2], self.config.heads, -1).swapaxes(1, 2)


class Dense(nn.Module):
    """Unlike nn.Dense it keeps its weight as [out, in], as checkpoints do and `linear` needs."""

    config: TransformerConfig
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", NORMAL, (self.width, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return (linear(self.config, x, weight) + bias).astype(self.config.dtype)


class Norm(nn.Module):
    """LayerNorm, in float32."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        x = x.astype(jnp.float32)
        centred = x - x.mean(axis=-1, keepdims=True)
        deviation = jnp.sqrt((centred**2).mean(axis=-1, keepdims=True) + self.config.norm_epsilon)
        # The zero keeps this a division of every element. XLA for CPUs takes a product for free,
        # and then computes the residuals of all earlier layers again wherever they are read.
        return centred / (deviation + 0 * jax.lax.stop_gradient(scale)) * scale + bias


@functools.partial(jax.jit, static_argnums=0)
def linear(config: TransformerConfig, x: jax.Array, weight: jax.Array) -> jax.Array:
    """x [..., in] times weight [out, in]."""

    def weight_on_the_right() -> jax.Array:
        return _product(config, "...i,oi->...o", x, weight)

    def weight_on_the_left() -> jax.Array:
        # The barriers keep XLA from swapping the two back.
        columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
        y = jax.lax.optimization_barrier(_product(config, "oi,it->ot", weight, columns))
        return y.T.reshape(*x.shape[:-1], -1)

    if math.prod(x.shape[:-1]) > _FEW_TOKENS:
        return weight_on_the_right()
    # A CPU repacks the right operand for every product, which few tokens do not repay.
    return jax.lax.platform_dependent(cpu=weight_on_the_left, default=weight_on_the_right)


def _product(config: TransformerConfig, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product in the compute type, with a float32 result."""
    a, b = a.astype(config.dtype), b.astype(config.dtype)
    if config.dtype == "float32":
        # Left alone, TPUs and recent GPUs would round the operands.
        return jnp.einsum(subscripts, a, b, precision=jax.lax.Precision.HIGHEST)
    return _narrow_product(subscripts, a, b)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _narrow_product(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(subscripts, a, b, preferred_element_type=jnp.float32)


def _narrow_gradients(subscripts: str, operands: Any, cotangent: jax.Array) -> Any:
    """By itself, the float32 cotangent would make the backward products float32 too."""
    _, pull_back = jax.vjp(functools.partial(jnp.einsum, subscripts), *operands)
    return pull_back(cotangent.astype(operands[0].dtype))


_narrow_product.defvjp(lambda s, a, b: (_narrow_product(s, a, b), (a, b)), _narrow_gradients)


def gelu(x: jax.Array) -> jax.Array:
    """Exact GELU. `jax.nn.gelu` goes through erfc, which is slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)
