"""BiSon: a masked-LM encoder that writes by uncovering placeholders."""

import functools
from dataclasses import dataclass, field, replace
from typing import Self, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.decoding.scheduler import Answer
from bison_jax.kinds.base import Network
from bison_jax.method import cursor, decisions
from bison_jax.method import pointer as pointing
from bison_jax.method.cursor import Cursor
from bison_jax.method.fields import Fields
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.cached import Cached, CachedStep, Memory, RowCache
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.loss import Hiding, Keys, Loss, summed_loss
from bison_jax.method.sequence import Query, source_and_slots, source_tokens
from bison_jax.method.vocabulary import Vocabulary, cut_head, with_copies
from bison_jax.models import added_weights, backbone, masked_lm
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, Tokens, TransformerConfig
from bison_jax.models.weights import Naming

ADDED_PARTS = ("pointer", "fields", "decisions")  # of the parameters, beside the encoder's


@dataclass(frozen=True)
class Bison(Network):
    layout: FullLayout
    pointer: pointing.Pointer | None = field(default=None, kw_only=True)
    vocabulary: Vocabulary = field(default=None, kw_only=True)
    fields: Fields | None = field(default=None, kw_only=True)
    answer_count: int = field(default=0, kw_only=True)  # of the decision head; 0 has none
    has_own_layers = True

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> tuple[Description, Self]:
        description, layout = backbone.read_description(folder), LAYOUTS[model.layout]
        if model.layers:
            description = backbone.with_first_layers(description, model.layers)
        return description, cls(backbone.encoder_config(description), layout(model.block_size))

    def init_params(self, key: Array) -> Params:
        params = masked_lm.init_params(self.config, key)
        if self.pointer:
            params["pointer"] = pointing.init_params(self.config, jax.random.fold_in(key, 1))
        if self.fields:
            params["fields"] = self.fields.init_params(self.config, jax.random.fold_in(key, 2))
        if count := self.answer_count:
            own_key = jax.random.fold_in(key, 3)
            params["decisions"] = decisions.init_params(self.config, count, own_key)
        return params

    def pretrained_params(self, folder: epath.Path) -> Params:
        """With all of the backbone's layers, even those past model.layers."""
        whole = backbone.encoder_config(backbone.read_description(folder))
        return backbone.load_params(whole, folder)

    def completed(self, params: Params, seed: int) -> Params:
        """Tokens that the backbone lacks get rows like those of its own."""
        random, size = np.random.default_rng(seed), self.config.vocab_size

        def grown(rows: np.ndarray) -> np.ndarray:
            if len(rows) == size:
                return rows
            some, shape = rows[:: 1 + len(rows) // 2000], (size - len(rows), *rows.shape[1:])
            added = random.normal(some.mean(axis=0), some.std(axis=0), shape)
            return np.concatenate([rows, added], dtype=rows.dtype)

        return masked_lm.with_token_rows(super().completed(params, seed), grown)

    def load_params(self, folder: epath.Path) -> Params:
        encoder = replace(self, pointer=None, fields=None, answer_count=0)
        if encoder == self:
            return super().load_params(folder)
        added = {part: x for part, x in self.shapes.items() if part in ADDED_PARTS}
        return added_weights.load(folder, added, encoder.load_params)

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        added = {part: x for part, x in params.items() if part in ADDED_PARTS}
        encoder = {part: x for part, x in params.items() if part not in added}
        with added_weights.saving(folder, added, step):
            super().save_params(encoder, folder, step)

    @property
    def naming(self) -> Naming:
        return FAMILIES[self.config.family].naming

    def saved_description(self, description: Description) -> Description:
        family = self.config.family
        return description | {"model_type": family, "architectures": [FAMILIES[family].model_class]}

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, **hiding: Unpack[Hiding]
    ) -> Loss:
        return summed_loss(
            params,
            batch,
            keys,
            encoder=self.config,
            layout=self.layout,
            pointer=self.pointer,
            vocabulary=self.vocabulary,
            fields=self.fields,
            **hiding,
        )

    @property
    def head_size(self) -> int:
        return len(self.vocabulary) if self.vocabulary else self.config.vocab_size

    @property
    def slot_copies(self) -> int:
        return self.layout.slot_copies

    def slots_per_block(self, slot_count: int) -> int:
        return self.layout.slots_per_block(slot_count)

    @property
    def verifies_drafts(self) -> bool:
        return isinstance(self.layout, Cached) and self.layout.block_size == 1

    def slot_entries(self, slot_count: int, drafts: int) -> int:
        assert isinstance(self.layout, Cached)
        return self.layout.slot_entries(slot_count, drafts)

    @property
    def cache_config(self) -> TransformerConfig | None:
        return self.config if isinstance(self.layout, Cached) else None

    def source_cache(self, params: Params, sources: Padded[Array]) -> Cache:
        return self._encode_source(params, sources)[1]

    def decision_log_probs(self, params: Params, sources: Padded[Array]) -> Array:
        """[B, choices]"""
        states, _ = self._encode_source(params, sources, read=jnp.zeros_like(sources.ids[:, :1]))
        return jax.nn.log_softmax(decisions.logits(params, states[:, 0]))

    def _encode_source(
        self, params: Params, sources: Padded[Array], read: Array | None = None
    ) -> tuple[Array, Cache]:
        tokens = self._with_fields(params, sources, source_tokens(sources))
        return masked_lm.encode(self.config, params, tokens, read=read)

    def _with_fields(self, params: Params, sources: Padded[Array], tokens: Tokens) -> Tokens:
        return self.fields.shown(params, sources, tokens) if self.fields else tokens

    def first_cache(self, params: Params, sources: Padded[Array]) -> RowCache:
        if self.pointer is None:
            return super().first_cache(params, sources)
        states, layers = self._encode_source(params, sources)
        keys = pointing.source_keys(self.config, params, states)
        cursors = jax.tree.map(lambda x: x[:, None], jax.vmap(cursor.start)(sources))
        return RowCache(layers, jnp.zeros_like(sources.lengths), keys, cursors)

    def sequence(
        self, params: Params, sources: Padded[Array], slot_ids: Array, visible: Array
    ) -> tuple[Tokens, Cursor | None]:
        """What a step without a cache shows the encoder, and the slots' cursors."""
        tokens = self._with_fields(
            params, sources, self.layout.sequence(sources, slot_ids, visible)
        )
        if self.pointer is None:
            return tokens, None
        cursors = self.pointer.cursors(sources, slot_ids, slot_ids, slot_ids.shape[1])
        return self.pointer.shown(self.config, params, sources, cursors, tokens), cursors

    def answer(self, params: Params, sources: Padded, query: Query, cache: Memory) -> Answer:
        if cache:
            (states, is_ready, cache), points = self._cached_pass(params, sources, query, cache)
        else:
            states, points = self.whole_pass(params, sources, query)
            is_ready = jnp.ones(len(states), bool)
        logits = masked_lm.logits(*cut_head(self.config, params, self.vocabulary), states)
        tokens = jnp.tile(jnp.array(self.vocabulary), (len(states), 1)) if self.vocabulary else None
        if points is not None:
            mix = functools.partial(with_copies, vocabulary=self.vocabulary)
            logits = jax.vmap(mix)(jax.nn.log_softmax(logits), points, sources)
            tokens = None if tokens is None else jnp.hstack([tokens, sources.ids])
        return Answer(logits, is_ready, cache, tokens)

    def whole_pass(
        self, params: Params, sources: Padded[Array], query: Query
    ) -> tuple[Array, Array | None]:
        """The states of the slots that are read, and the pointer's scores."""
        encode = functools.partial(masked_lm.encode, self.config, params)
        tokens, cursors = self.sequence(params, sources, query.slot_ids, query.visible)
        slots = jnp.minimum(query.read, query.slot_ids.shape[1] - 1)
        read = sources.ids.shape[1] + slots
        if cursors is None:
            return encode(tokens, read=read)[0], None
        cursors = cursor.at(cursors, slots)
        source_states, states = source_and_slots(encode, tokens, sources.ids.shape[1], read)
        keys = pointing.source_keys(self.config, params, source_states)
        return states, pointing.scores(
            self.config, params, states, keys=keys, cursors=cursors, sources=sources
        )

    def _cached_pass(
        self, params: Params, sources: Padded[Array], query: Query, cache: RowCache
    ) -> tuple[CachedStep, Array | None]:
        assert isinstance(self.layout, Cached)
        encode = functools.partial(masked_lm.encode, self.config, params)
        if self.pointer is None or cache.cursors is None or cache.pointer_keys is None:
            return self.layout.step(encode, sources, query, cache), None
        window, keys = self.layout.window(query, cache), cache.pointer_keys
        # From the first cursor that is known to be right, up to that of the last open slot.
        count = window.open.shape[1] + self.slots_per_block(query.slot_ids.shape[1]) - 1
        walk = functools.partial(cursor.renewed, count=count, placeholder=self.pointer.placeholder)
        cursors = jax.vmap(walk)(cache.cursors, window.first.clip(0), query.slot_ids, sources)
        of_open, of_read = cursor.at(cursors, window.open), cursor.at(cursors, query.read)
        shown = functools.partial(self.pointer.shown, self.config, params, sources, of_open)
        cache = cache._replace(cursors=cursors)
        step = self.layout.step(lambda x, **rest: encode(shown(x), **rest), sources, query, cache)
        return step, pointing.scores(
            self.config, params, step.states, keys=keys, cursors=of_read, sources=sources
        )
