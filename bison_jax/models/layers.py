"""What the encoders and the baselines' decoder share."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.models import fused, products
from bison_jax.models.dropout import Dropout

Params = dict[str, Any]
Module = TypeVar("Module", bound=nn.Module)

_NORMAL = nn.initializers.normal(0.02)
_UNSEEN = -1e30  # finite, so that a filler row with nothing to attend to gives no NaN


class RotaryLayer(NamedTuple):
    base: float  # of the wavelengths
    reach: int | None  # how many positions to either side a token sees; None is all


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
    family: str = "bert"  # the checkpoint's model_type
    first_position: int = 0  # in the table, which has so many rows more than `positions`
    embedding_width: int | None = None  # where it is not `width`
    has_biases: bool = True
    rotary_layers: tuple[RotaryLayer, ...] = ()
    dtype: str = "float32"  # of matrix products; parameters, norms and softmax stay float32
    fused_attention: str | None = None  # an implementation to try
    rematerialize: bool = False

    def __post_init__(self) -> None:
        """The values come from a config.json, which may hold anything."""
        width = self.width if self.embedding_width is None else self.embedding_width
        sizes = (self.vocab_size, self.width, self.heads, self.mlp_width, self.positions, width)
        counts = (self.layers, self.segments, self.first_position)
        for value, low, high in [*((x, 1, 2**24) for x in sizes), *((x, 0, 999) for x in counts)]:
            if type(value) is not int or not low <= value <= high:
                raise ValueError(f"{value!r:.40} is no whole number from {low} to {high:,}")
        for share in (self.norm_epsilon, self.dropout, self.attention_dropout):
            if not (isinstance(share, (int, float)) and 0 <= share <= 1):
                raise ValueError(f"{share!r:.40} is no number from 0 to 1")
        if self.width % self.heads:
            raise ValueError(f"{self.heads} heads do not divide a width of {self.width}")


class Tokens(NamedTuple):
    """What a Transformer reads."""

    ids: Int[Array, "B L"]
    positions: Int[Array, "B L"]  # from 0
    segments: Int[Array, "B L"]
    mask: Bool[Array, "B #L E"]  # true where a token may attend to an entry
    hints: Float[Array, "B L embedding_width"] | None = None  # added to the words' embeddings

    def with_hints(self, hints: Array, start: int) -> "Tokens":
        """With these added for the tokens from `start` on."""
        after = self.ids.shape[1] - start - hints.shape[1]
        hints = jnp.pad(hints, ((0, 0), (start, after), (0, 0)))
        return self._replace(hints=hints if self.hints is None else self.hints + hints)


class LayerCache(NamedTuple):
    keys: Float[Array, "B heads E H/heads"]
    values: Float[Array, "B heads E H/heads"]


Cache = tuple[LayerCache, ...]


class Past(NamedTuple):
    """A cache that new tokens are written into, and attend to.

    If it has only the top layers, the tokens skip the others.
    """

    cache: Cache | None = None
    offsets: Int[Array, "B"] | None = None  # the entry of each row's first token; None appends
    positions: Int[Array, "B E"] | None = None  # of the entries, for local attention

    def by_layer(self, count: int) -> list[tuple[int, "Past"]]:
        """Of so many layers, the numbers of those to run, each with its own part."""
        if self.cache is None:
            return [(number, Past(None, self.offsets)) for number in range(count)]
        numbered = enumerate(self.cache, count - len(self.cache))
        return [(number, Past((own,), self.offsets)) for number, own in numbered]


NO_PAST = Past()


def checkpointed(layer: type[Module], config: TransformerConfig) -> type[Module]:
    return nn.remat(layer) if config.rematerialize else layer


def through(layer: nn.Module, *inputs: Any) -> Any:
    """`layer(*inputs)`. Layers that differ only in their weights are traced once, not each.

    Not so with dropout, whose draws follow the layer's name, also in runs that are resumed.
    """
    drops = layer.has_rng("dropout") and (layer.config.dropout or layer.config.attention_dropout)
    if drops or layer.is_initializing() or layer.is_mutable_collection("intermediates"):
        return layer(*inputs)
    return _applied(layer.clone(name=None), layer.variables, inputs)


@functools.partial(jax.jit, static_argnums=0)
def _applied(layer: nn.Module, variables: Params, inputs: tuple[Any, ...]) -> Any:
    return layer.apply(variables, *inputs)


def embedding(rows: int, width: int) -> nn.Embed:
    return nn.Embed(rows, width, embedding_init=_NORMAL)


def empty_cache(config: TransformerConfig, rows: int, entries: int) -> Cache:
    zeros = jnp.zeros((rows, config.heads, entries, config.width // config.heads), config.dtype)
    return (LayerCache(zeros, zeros),) * config.layers


def only_read(read: Int[Array, "B K"] | None, *arrays: Array) -> tuple[Array, ...]:
    """Arrays [B, #L, ...] at the tokens `read`.

    Nothing attends to the last layer's output, so only the tokens that are read need one.
    """
    if read is None:
        return arrays
    return tuple(
        jnp.take_along_axis(x, read[..., None], 1) if x.shape[1] > 1 else x for x in arrays
    )


class Attention(nn.Module):
    config: TransformerConfig

    def setup(self) -> None:
        self.query, self.key, self.value, self.output = (
            Dense(self.config, self.config.width) for _ in range(4)
        )
        self.dropout = Dropout(self.config.attention_dropout)

    def entries(
        self, context: Float[Array, "B L H"], past: Past = NO_PAST, angles: Array | None = None
    ) -> LayerCache:
        """The keys and values of `context`, beside those of this layer's past."""
        keys = _rotated(self._per_head(self.key(context)), angles)
        new = LayerCache(keys, self._per_head(self.value(context)))
        if past.cache is None:
            return new
        (cache,), offsets = past.cache, past.offsets
        if offsets is None:
            return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=2), cache, new)
        write = jax.vmap(functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=1))
        return jax.tree.map(lambda old, new: write(old, new, offsets), cache, new)

    def __call__(
        self, x: Array, entries: LayerCache, mask: Array, angles: Array | None = None
    ) -> Float[Array, "B K H"]:
        """What the tokens `x` gather from the entries that `mask` shows them."""
        config = self.config
        query = _rotated(self._per_head(self.query(x)), angles)
        query /= math.sqrt(config.width // config.heads)
        if self._may_fuse(query.shape, entries.keys.shape, mask.shape):
            mixed = fused.attend(config.fused_attention, query, *entries, mask)
            return self.output(mixed.swapaxes(1, 2).reshape(x.shape))
        scores = products.scores(config.dtype, query, entries.keys)
        weights = row_softmax(scores + jnp.where(mask[:, None], 0, _UNSEEN))
        self.sow("intermediates", "weights", weights)  # kept only where a caller asks
        mixed = product(config, "bhqk,bhkd->bhqd", self.dropout(weights), entries.values)
        return self.output(mixed.swapaxes(1, 2).reshape(x.shape))

    def _may_fuse(self, query: tuple[int, ...], *others: tuple[int, ...]) -> bool:
        """With arrays of these shapes. The fused kind has no dropout, and hides its weights."""
        name = self.config.fused_attention
        if name is None or query[2] < fused.FEWEST_QUERIES:
            return False
        drops = self.has_rng("dropout") and self.config.attention_dropout
        if drops or self.is_mutable_collection("intermediates"):
            return False
        return fused.works(name, self.config.dtype, query, *others)

    def _per_head(self, x: Array) -> Array:  # [B, heads, tokens, H / heads]
        return x.reshape(*x.shape[:2], self.config.heads, -1).swapaxes(1, 2)


def _rotated(x: Array, angles: Float[Array, "B L H/heads/2"] | None) -> Array:
    """Turns each pair of a head's i-th number and the i-th of its second half."""
    if angles is None:
        return x
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    first, second = jnp.split(x, 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(turned, axis=-1).astype(x.dtype)


class MaskedLmHead(nn.Module):
    """Tied to the word embeddings."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, states: Array, embedding: Array) -> Array:
        config = self.config
        transform = Dense(config, embedding.shape[1], name="transform")
        x = Norm(config, name="norm")(gelu(transform(states)))
        bias = self.param("bias", nn.initializers.zeros, (config.vocab_size,))
        return linear(config, x, embedding) + bias


class Dense(nn.Module):
    """Unlike nn.Dense it keeps its weight as [out, in], as checkpoints do and `linear` needs."""

    config: TransformerConfig
    width: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        weight = self.param("weight", _NORMAL, (self.width, x.shape[-1]))
        y = linear(self.config, x, weight)
        if self.has_variable("params", "update"):  # LoRA's, only while it trains
            update: Params = self.get_variable("params", "update")
            y += linear(self.config, linear(self.config, x, update["down"]), update["up"])
        if self.config.has_biases:
            y += self.param("bias", nn.initializers.zeros, (self.width,))
        return y.astype(self.config.dtype)


class Norm(nn.Module):
    """LayerNorm, in float32."""

    config: TransformerConfig

    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = jnp.zeros_like(scale)
        if self.config.has_biases:
            bias = self.param("bias", nn.initializers.zeros, scale.shape)
        return normalised(x, scale, bias, self.config.norm_epsilon)


# These are compiled by themselves so that an export finds them by name, and makes each one node.


@jax.jit
def normalised(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    x = x.astype(jnp.float32)
    centred = x - x.mean(axis=-1, keepdims=True)
    deviation = jnp.sqrt((centred**2).mean(axis=-1, keepdims=True) + epsilon)
    # The zero keeps this a division of every element. XLA for CPUs takes a product for free,
    # and then computes the residuals of all earlier layers again wherever they are read.
    return centred / (deviation + 0 * jax.lax.stop_gradient(scale)) * scale + bias


@jax.jit
def gelu(x: Array) -> Array:
    """Exact GELU. `jax.nn.gelu` goes through erfc, which is slower on a CPU."""
    wide = x.astype(jnp.float32)
    return (0.5 * wide * (1 + jax.lax.erf(wide / math.sqrt(2)))).astype(x.dtype)


@jax.jit
def row_softmax(x: Array) -> Array:
    return jax.nn.softmax(x)


@jax.jit
def row_log_softmax(x: Array) -> Array:
    return jax.nn.log_softmax(x)


def linear(config: TransformerConfig, x: Array, weight: Array) -> Array:
    """x [..., in] times weight [out, in], in the compute type and with a float32 result."""
    return products.linear(config.dtype, x, weight)


def product(config: TransformerConfig, subscripts: str, a: Array, b: Array) -> Array:
    """Any product of two arrays, likewise."""
    return products.product(config.dtype, subscripts, a, b)
