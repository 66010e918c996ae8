"""The baselines share these base classes, since each predicts a token from those before it.

Training and generation run the same function on a cache of the source, so they cannot drift apart.
"""

import abc
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from bison_jax.config import PlaceholdersConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.method.cross_entropy import cross_entropy
from bison_jax.method.network import Network
from bison_jax.method.passes import DecodeCache, Keys, Loss, Pass, Prediction, Query
from bison_jax.models.layers import Cache, Params, Past, Tokens, TransformerConfig, linear
from bison_jax.paper.baselines.transformer import Stack
from bison_jax.settings import Settings

# A baseline that transformers cannot open is saved with this model_type. Under the backbone's own,
# transformers would open it as a BERT with random weights.
BASELINE_MODEL_TYPE = "bison_jax_baseline"


@dataclass(frozen=True)
class Causal(Network):
    """Writes from left to right, without placeholders. Its decoder's parameters are "decoder"."""

    @classmethod
    def effective_settings(cls, settings: Settings) -> Settings:
        return replace(
            settings,
            layout="full",
            exact_text=False,
            pointer=False,
            vocabulary="all",
            decisions=None,
        )

    @abc.abstractmethod
    def source_cache(
        self, params: Params, sources: Padded, dropout_key: Array | None = None
    ) -> Cache:
        """Reads the sources, and returns what the decoder needs of them."""

    @abc.abstractmethod
    def states(
        self,
        params: Params,
        sources: Padded[Array],
        slot_ids: Int[Array, "B T"],
        *,
        cache: Cache,
        slot: Int[Array, "B"] | None = None,  # the one to predict; None is all of them
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache]:
        """Returns the decoder's states at the slots to predict, and the updated cache.

        Each slot's input is the token before it, as `previous_tokens` gives it.
        """

    def logits(self, decoder_params: Params, states: Array) -> Array:
        """Returns the logits of an output layer that is tied to the decoder's word embeddings."""
        return linear(self.config, states, decoder_params["words"]["embedding"])

    def tokens_after_source(self, slot_count: float, target_length: float) -> float:
        return target_length

    def source_and_slot_parts(self) -> tuple[list[str], list[str]]:
        source_parts = [part for part in self.shapes if part != "decoder"]
        if not source_parts:  # Without an encoder, the decoder reads the source too.
            source_parts = ["decoder"]
        return source_parts, ["decoder"]

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss:
        sources = batch.sources
        targets = batch.targets
        source_key = None
        target_key = None
        if keys.dropout is not None:
            source_key, target_key = jax.random.split(keys.dropout)

        cache = self.source_cache(params, sources, source_key)
        states, _ = self.states(params, sources, targets.ids, cache=cache, dropout_key=target_key)

        in_target = jnp.arange(targets.ids.shape[1]) < targets.lengths[:, None]
        head_params = {"words": params["decoder"]["words"]}
        total = cross_entropy(self.logits, head_params, states, targets.ids, in_target)
        return Loss(total, in_target.sum())

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        return slot_count

    def prefill(self, params: Params, sources: Padded[Array]) -> DecodeCache:
        return DecodeCache(self.source_cache(params, sources), jnp.zeros_like(sources.lengths))

    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, cache: DecodeCache | None
    ) -> Pass:
        """Predicts the first slot that is not in the cache yet.

        A template's tokens go through the cache one by one, each in a pass that is not ready.
        """
        assert cache is not None
        slot = cache.filled
        states, layer_cache = self.states(
            params, sources, query.slot_ids, cache=cache.layers, slot=slot
        )
        prediction = Prediction.of_all_tokens(self.logits(params["decoder"], states))
        is_ready = query.read[:, 0] <= slot
        return Pass(prediction, is_ready, DecodeCache(layer_cache, slot + 1))


def previous_tokens(sources: Padded[Array], slot_ids: Array, slots: Int[Array, "B K"]) -> Array:
    """Returns the token before each of the slots. Before slot 0 stands the source's last token.

    With the source `[CLS] a [SEP]` and the output `x y z`, the slots 0, 1 and 2 get `[SEP] x y`.
    """
    last_source_token = jnp.take_along_axis(sources.ids, sources.lengths[:, None] - 1, axis=1)
    shifted = jnp.hstack([last_source_token, slot_ids])
    return jnp.take_along_axis(shifted, slots, axis=1, mode="clip")


def all_slots(slot_ids: Int[Array, "B T"]) -> Int[Array, "B T"]:
    """Returns the indices from 0 to T - 1 in each row."""
    return jnp.indices(slot_ids.shape)[1]


@dataclass(frozen=True)
class CausalTransformer(Causal):
    """Has a Transformer as its decoder, with or without an encoder before it."""

    @property
    @abc.abstractmethod
    def decoder(self) -> Stack: ...

    @property
    def cache_config(self) -> TransformerConfig:
        return self.decoder.config

    def states(
        self,
        params: Params,
        sources: Padded[Array],
        slot_ids: Int[Array, "B T"],
        *,
        cache: Cache,
        slot: Int[Array, "B"] | None = None,
        dropout_key: Array | None = None,
    ) -> tuple[Array, Cache]:
        source_width = sources.ids.shape[1]
        last_source_index = sources.lengths[:, None] - 1  # [B, 1]
        slots = all_slots(slot_ids) if slot is None else slot[:, None]  # [B, K]

        # The cache has the padded source's entries, and then those of the slots. A slot sees the
        # slots up to itself.
        entries = jnp.arange(source_width + slot_ids.shape[1])
        mask = (entries >= source_width) & (entries <= source_width + slots[:, :, None])
        positions = slots
        if not self.decoder.has_encoder:
            # The source and the slots are one sequence. The source's last token is the input of
            # slot 0, so its entry among the source's stays hidden.
            positions = last_source_index + slots
            mask = mask | (entries < last_source_index[:, None])

        tokens = Tokens(
            ids=previous_tokens(sources, slot_ids, slots),
            # Filler rows and idle rows may be out of range.
            positions=jnp.clip(positions, 0, self.config.positions - 1),
            segments=jnp.zeros_like(slots),
            mask=mask,
        )
        offsets = None if slot is None else source_width + slot
        source_mask = entries <= last_source_index[:, None]
        return self.decoder.run(
            params["decoder"], tokens, Past(cache, offsets), source_mask, dropout_key
        )
