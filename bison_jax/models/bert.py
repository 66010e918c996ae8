"""BERT with its masked-LM head. Shapes: B rows, L tokens, K tokens read, H width, V vocabulary."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from bison_jax.models.dropout import Dropout

Params = dict[str, Any]

_NORMAL = nn.initializers.normal(0.02)
_FEW_TOKENS = 64
_UNSEEN = -1e30  # finite, so that a filler row with nothing to attend to gives no NaN


@dataclass(frozen=True)
class BertConfig:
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

    @property
    def precision(self) -> jax.lax.Precision | None:
        # Left alone, TPUs and recent GPUs would round float32 operands.
        return jax.lax.Precision.HIGHEST if self.dtype == "float32" else None


class LayerCache(NamedTuple):
    keys: jax.Array  # [B, heads, entries, H / heads]
    values: jax.Array


Cache = tuple[LayerCache, ...]


class Bert(nn.Module):
    """Use through `encode` and `logits` below, which are functions of the parameters."""

    config: BertConfig

    def setup(self) -> None:
        config = self.config
        self.words = nn.Embed(config.vocab_size, config.width, embedding_init=_NORMAL)
        self.positions = nn.Embed(config.positions, config.width, embedding_init=_NORMAL)
        self.segments = nn.Embed(config.segments, config.width, embedding_init=_NORMAL)
        self.norm = _Norm(config)
        self.dropout = Dropout(config.dropout)
        self.layer = [_Layer(config) for _ in range(config.layers)]
        self.head = _Head(config)

    def __call__(
        self,
        token_ids: jax.Array,
        positions: jax.Array,
        segments: jax.Array,
        mask: jax.Array,
        read: jax.Array | None = None,
        cache: Cache | None = None,
        offsets: jax.Array | None = None,
    ) -> tuple[jax.Array, Cache]:
        x = self.words(token_ids) + self.positions(positions) + self.segments(segments)
        x = self.dropout(self.norm(x))
        attended = []
        for number, layer in enumerate(self.layer):
            context = x
            # Nothing attends to the last layer's output, so only the tokens read need one.
            if layer is self.layer[-1] and read is not None:
                x = jnp.take_along_axis(x, read[:, :, None], axis=1)
                if mask.shape[1] > 1:
                    mask = jnp.take_along_axis(mask, read[:, :, None], axis=1)
            x, entries = layer(x, context, mask, cache[number] if cache else None, offsets)
            attended.append(entries)
        return x, tuple(attended)

    def project(self, states: jax.Array) -> jax.Array:
        return self.head(states, self.words.embedding)


def encode(
    config: BertConfig,
    params: Params,
    token_ids: jax.Array,  # [B, L]
    positions: jax.Array,  # [B, L]
    segments: jax.Array,  # [B, L]
    mask: jax.Array,  # [B, L or 1, L], true where a query may attend to a key
    read: jax.Array | None = None,  # [B, K] indices of the tokens wanted; None wants all
    dropout_key: jax.Array | None = None,
) -> jax.Array:
    """The last layer's states, [B, K, H]. Dropout is on when it has a key."""
    rngs = {} if dropout_key is None else {"dropout": dropout_key}
    inputs = (token_ids, positions, segments, mask, read)
    states, _ = Bert(config).apply({"params": params}, *inputs, rngs=rngs)
    return states


def encode_cached(
    config: BertConfig,
    params: Params,
    token_ids: jax.Array,
    positions: jax.Array,
    segments: jax.Array,
    mask: jax.Array,  # [B, L or 1, entries]
    read: jax.Array | None = None,
    cache: Cache | None = None,
    offsets: jax.Array | None = None,  # [B], the entry of each row's first token
) -> tuple[jax.Array, Cache]:
    """As `encode`, but the tokens are written into `cache` and attend to its entries.

    Without a cache they make a new one, of L entries.
    """
    inputs = (token_ids, positions, segments, mask, read, cache, offsets)
    result: Any = Bert(config).apply({"params": params}, *inputs)
    return result


def empty_cache(config: BertConfig, rows: int, entries: int) -> Cache:
    zeros = jnp.zeros((rows, config.heads, entries, config.width // config.heads), config.dtype)
    return (LayerCache(zeros, zeros),) * config.layers


def logits(config: BertConfig, params: Params, states: jax.Array) -> jax.Array:
    """States [..., H] to float32 logits [..., V]. Needs only `head_params(params)`."""
    return jnp.asarray(Bert(config).apply({"params": params}, states, method=Bert.project))


def head_params(params: Params) -> Params:
    return {"head": params["head"], "words": params["words"]}


def init_params(config: BertConfig, key: jax.Array) -> Params:
    """Random weights: N(0, 0.02²), with zero biases and unit LayerNorm scales."""
    ids = jnp.zeros((1, 1), jnp.int32)

    def run(bert: Bert) -> jax.Array:
        return bert.project(bert(ids, ids, ids, jnp.ones((1, 1, 1), bool))[0])

    return dict(Bert(config).init(key, method=run)["params"])


class _Layer(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        context: jax.Array,
        mask: jax.Array,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        """Updates the tokens `x` [B, K, H], which attend to `context` [B, L, H] and the cache."""
        config = self.config
        dropout = Dropout(config.dropout)
        attended, cache = _Attention(config, name="attention")(x, context, mask, cache, offsets)
        x = _Norm(config, name="attention_norm")(x + dropout(attended))
        expanded = _gelu(_Dense(config, config.mlp_width, name="expand")(x))
        contracted = _Dense(config, config.width, name="contract")(expanded)
        return _Norm(config, name="mlp_norm")(x + dropout(contracted)), cache


class _Attention(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(
        self,
        x: jax.Array,
        context: jax.Array,
        mask: jax.Array,
        cache: LayerCache | None,
        offsets: jax.Array | None,
    ) -> tuple[jax.Array, LayerCache]:
        config = self.config

        def per_head(name: str, tokens: jax.Array) -> jax.Array:  # [B, heads, tokens, H / heads]
            projected = _Dense(config, config.width, name=name)(tokens)
            return projected.reshape(*tokens.shape[:2], config.heads, -1).swapaxes(1, 2)

        query = per_head("query", x) / math.sqrt(config.width // config.heads)
        entries = LayerCache(per_head("key", context), per_head("value", context))
        if cache is not None and offsets is not None:
            write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
            entries = jax.tree.map(lambda old, new: write(old, new, offsets), cache, entries)
        scores = _product(config, "bhqd,bhkd->bhqk", query, entries.keys)
        weights = jax.nn.softmax(scores + jnp.where(mask[:, None], 0, _UNSEEN))
        weights = Dropout(config.attention_dropout)(weights)
        mixed = _product(config, "bhqk,bhkd->bhqd", weights, entries.values).swapaxes(1, 2)
        return _Dense(config, config.width, name="output")(mixed.reshape(x.shape)), entries


class _Head(nn.Module):
    config: BertConfig

    @nn.compact
    def __call__(self, states: jax.Array, embedding: jax.Array) -> jax.Array:
        config = self.config
        x = _Norm(config, name="norm")(
            _gelu(_Dense(config, config.width, name="transform")(states))
        )
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return _linear(config, x, embedding) + bias


class _Dense(nn.Module):
    """Unlike nn.Dense it keeps its weight as [out, in], as checkpoints do and `_linear` needs."""

    config: BertConfig
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        weight = self.param("weight", _NORMAL, (self.width, x.shape[-1]))
        bias = self.param("bias", nn.initializers.zeros, (self.width,))
        return (_linear(self.config, x, weight) + bias).astype(self.config.dtype)


class _Norm(nn.Module):
    """LayerNorm, in float32."""

    config: BertConfig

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
def _linear(config: BertConfig, x: jax.Array, weight: jax.Array) -> jax.Array:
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


def _product(config: BertConfig, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """A matrix product in the compute type, with a float32 result."""
    a, b = a.astype(config.dtype), b.astype(config.dtype)
    return jnp.einsum(
        subscripts, a, b, precision=config.precision, preferred_element_type=jnp.float32
    )


def _gelu(x: jax.Array) -> jax.Array:
    """Exact GELU. `jax.nn.gelu` goes through erfc, which is slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)
