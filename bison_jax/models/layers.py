"""The encoders and the baselines' decoder share this config, these inputs and these layers.

Attention is in attention.py. The axes are B rows, L tokens of a sequence, K those that are read,
E entries that can be attended to, and H the width. An axis marked # may have the size 1.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.models import products

Params = dict[str, Any]
Module = TypeVar("Module", bound=nn.Module)

_WEIGHT_INITIALIZER = nn.initializers.normal(0.02)
_MAX_CONFIG_SIZE = 2**24  # for a width, or the rows of a table
_MAX_CONFIG_COUNT = 999  # for layers, segments and the first position


class RotaryLayer(NamedTuple):
    """Describes the rotary positions and the attention window of one layer."""

    base: float  # of the wavelengths
    reach: int | None  # how many positions to either side a token sees; None is all


@dataclass(frozen=True)
class TransformerConfig:
    """Holds a Transformer's sizes, and how it is to be computed."""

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
    family: str = "bert"  # the checkpoint's model_type
    first_position: int = 0  # the row of position 0; the table has `positions` rows from there on
    embedding_width: int | None = None  # None means `width`
    has_biases: bool = True
    rotary_layers: tuple[RotaryLayer, ...] = ()
    dtype: str = "float32"  # of matrix products; parameters, norms and softmax stay float32
    dense_dtype: str | None = None  # of the dense layers' products alone; None means `dtype`
    fused_attention: str | None = None  # an implementation to try
    rematerialize: bool = False

    def __post_init__(self) -> None:
        """Checks the values, since they come from a config.json, which may hold anything."""
        sizes = [self.vocab_size, self.width, self.heads, self.mlp_width, self.positions]
        if self.embedding_width is not None:
            sizes.append(self.embedding_width)
        for size in sizes:
            _check_whole_number(size, 1, _MAX_CONFIG_SIZE)
        for count in (self.layers, self.segments, self.first_position):
            _check_whole_number(count, 0, _MAX_CONFIG_COUNT)
        for fraction in (self.norm_epsilon, self.dropout, self.attention_dropout):
            _check_fraction(fraction)
        if self.width % self.heads != 0:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")

    @property
    def head_width(self) -> int:
        return self.width // self.heads


def _check_whole_number(value: object, low: int, high: int) -> None:
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"{value!r:.40} is no whole number from {low} to {high:,}")


def _check_fraction(value: object) -> None:
    if not isinstance(value, (int, float)) or not 0 <= value < 1:
        raise ValueError(f"{value!r:.40} is no number that is at least 0 and below 1")


class Tokens(NamedTuple):
    """Holds the input of a Transformer."""

    ids: Int[Array, "B L"]
    positions: Int[Array, "B L"]  # from 0
    segments: Int[Array, "B L"]
    mask: Bool[Array, "B #L E"]  # true where a token may attend to an entry
    hints: Float[Array, "B L embedding_width"] | None = None  # added to the words' embeddings

    def with_hints(self, hints: Array, start: int) -> "Tokens":
        """Returns a copy with `hints` added to those of the tokens from `start` on."""
        tokens_after = self.ids.shape[1] - start - hints.shape[1]
        hints = jnp.pad(hints, ((0, 0), (start, tokens_after), (0, 0)))
        if self.hints is not None:
            hints = self.hints + hints
        return self._replace(hints=hints)


class LayerCache(NamedTuple):
    """Holds the entries that one layer attends to. An entry is a token's key and value."""

    keys: Float[Array, "B heads E H/heads"]
    values: Float[Array, "B heads E H/heads"]


Cache = tuple[LayerCache, ...]


class Past(NamedTuple):
    """Holds a cache that new tokens are written into, and attend to.

    If the cache has only the top layers, the tokens skip the others.
    """

    cache: Cache | None = None
    offsets: Int[Array, "B"] | None = None  # the entry of each row's first token; None appends
    positions: Int[Array, "B E"] | None = None  # of the entries, for local attention

    def by_layer(self, layer_count: int) -> list[tuple[int, "Past"]]:
        """Returns the index of each layer to run, with a past that has only that layer's cache.

        In a model of 6 layers, a cache of 2 gives the indices 4 and 5.
        """
        if self.cache is None:
            return [(index, Past(None, self.offsets)) for index in range(layer_count)]
        first_index = layer_count - len(self.cache)
        return [
            (index, Past((layer_cache,), self.offsets))
            for index, layer_cache in enumerate(self.cache, first_index)
        ]


NO_PAST = Past()


def empty_cache(config: TransformerConfig, rows: int, entries: int) -> Cache:
    zeros = jnp.zeros((rows, config.heads, entries, config.head_width), config.dtype)
    return (LayerCache(zeros, zeros),) * config.layers


def maybe_rematerialized(layer_class: type[Module], config: TransformerConfig) -> type[Module]:
    """Makes a layer compute its activations again in the backward pass, if the config asks so."""
    if config.rematerialize:
        return nn.remat(layer_class)
    return layer_class


def call_layer(layer: nn.Module, *inputs: Any) -> Any:
    """Returns `layer(*inputs)`, and traces only once the layers that differ only in their weights.

    A layer with dropout is traced by itself. Its random draws depend on its name, and they must
    stay the same in a run that is resumed.
    """
    config = layer.config
    uses_dropout = layer.has_rng("dropout") and (config.dropout > 0 or config.attention_dropout > 0)
    if uses_dropout or layer.is_initializing() or layer.is_mutable_collection("intermediates"):
        return layer(*inputs)
    # Without their names such layers are equal, so `jit` uses the first one's trace for all.
    return _apply_layer(layer.clone(name=None), layer.variables, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _apply_layer(layer: nn.Module, variables: Params, inputs: tuple[Any, ...]) -> Any:
    return layer.apply(variables, *inputs)


def select_tokens(x: Array, read: Int[Array, "B K"] | None) -> Array:
    """Cuts an array [B, #L, ...] down to the tokens in `read`. None keeps them all.

    Nothing attends to the last layer's output, so it is computed only for the tokens that are read.
    """
    if read is None or x.shape[1] <= 1:
        return x
    return jnp.take_along_axis(x, read[..., None], axis=1)


def embedding(rows: int, width: int) -> nn.Embed:
    return nn.Embed(rows, width, embedding_init=_WEIGHT_INITIALIZER)


class MaskedLmHead(nn.Module):
    """Turns states into logits. Its output layer is tied to the word embeddings."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, states: Array, word_embeddings: Array) -> Array:
        config = self.config
        x = Dense(config, word_embeddings.shape[1], name="transform")(states)
        x = Norm(config, name="norm")(gelu(x))
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return linear(config, x, word_embeddings) + bias


class Dense(nn.Module):
    """Unlike nn.Dense, this keeps its weight as [out, in], as checkpoints and `linear` have it."""

    config: TransformerConfig
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        config = self.config
        weight = self.param("weight", _WEIGHT_INITIALIZER, (self.width, x.shape[-1]))
        y = products.linear(config.dense_dtype or config.dtype, x, weight)
        # LoRA's low-rank update is among the parameters only while it trains.
        if self.has_variable("params", "update"):
            update: Params = self.get_variable("params", "update")
            low_rank = linear(config, x, update["down"])
            y += linear(config, low_rank, update["up"])
        if config.has_biases:
            y += self.param("bias", nn.initializers.zeros, (self.width,))
        return y.astype(config.dtype)


class Norm(nn.Module):
    """Applies LayerNorm, in float32."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = jnp.zeros_like(scale)
        if self.config.has_biases:
            bias = self.param("bias", nn.initializers.zeros, scale.shape)
        return normalised(x, scale, bias, self.config.norm_epsilon)


def linear(config: TransformerConfig, x: Array, weight: Array) -> Array:
    """Multiplies x [..., in] by weight [out, in] in `config.dtype`. The result is float32."""
    return products.linear(config.dtype, x, weight)


def product(config: TransformerConfig, subscripts: str, a: Array, b: Array) -> Array:
    """Computes an einsum of two arrays in `config.dtype`. The result is float32."""
    return products.product(config.dtype, subscripts, a, b)


# The functions below are compiled by themselves, so that the export to ONNX finds them by name and
# makes one node of each.


@jax.jit
def normalised(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    """Returns the LayerNorm of `x` over its last axis, in float32."""
    x = x.astype(jnp.float32)
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred**2).mean(axis=-1, keepdims=True)
    deviation = jnp.sqrt(variance + epsilon)
    # Adding zeros as wide as `x` keeps this a division of every element. XLA for CPUs would else
    # make it a multiplication, which it takes to be free, and would then compute the residuals of
    # all earlier layers again wherever they are read.
    deviation += 0 * jax.lax.stop_gradient(scale)
    return centred / deviation * scale + bias


@jax.jit
def gelu(x: Array) -> Array:
    """Returns the exact GELU. `jax.nn.gelu` goes through erfc, which is slower on a CPU."""
    x_float32 = x.astype(jnp.float32)
    y = 0.5 * x_float32 * (1 + jax.lax.erf(x_float32 / math.sqrt(2)))
    return y.astype(x.dtype)


@jax.jit
def row_softmax(x: Array) -> Array:
    return jax.nn.softmax(x)


@jax.jit
def row_log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x)
