"""BiSon: a masked-LM encoder that writes by uncovering placeholders.

Training, generation and analysis all go through `_forward`. The layout says what the encoder is
shown, the hints add to its embeddings, and the head reads its states.
"""

import functools
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from etils import epath
from jax import Array

from bison_jax.codec import Codec
from bison_jax.config import ModelConfig, PlaceholdersConfig
from bison_jax.data.batches import Batch, Padded
from bison_jax.errors import UserError
from bison_jax.method.heads import HEADS
from bison_jax.method.heads.base import SOURCE_STATES, Head, Kept, Reading
from bison_jax.method.heads.vocabulary import Full
from bison_jax.method.hints import HINTS, tracks
from bison_jax.method.hints.base import Hint, Source
from bison_jax.method.hints.form_signs import FormSigns
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.cached import Cached
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.network import Network
from bison_jax.method.passes import Keys, Loss, Memory, Pass, Prediction, Query
from bison_jax.method.placeholders import draw
from bison_jax.method.sequence import View, source_tokens
from bison_jax.models import added_weights, backbone, masked_lm
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, Past, Tokens, TransformerConfig
from bison_jax.models.weights import Naming
from bison_jax.text.codes import form_of, token_of
from bison_jax.text.phrases import Phrase
from bison_jax.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class Bison(Network):
    special: SpecialTokens = SpecialTokens(0, 0, 0, 0)  # until it is built for a codec
    layout: FullLayout = FullLayout()
    hints: tuple[Hint, ...] = ()
    head: Head = Full()
    slot_layers: int | None = None  # the top ones, where the slots skip the others
    phrases: tuple[Phrase, ...] = field(default=(), compare=False)  # to start their embeddings
    has_placeholders = True

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_description(folder)
        if model.layers:
            description = backbone.with_first_layers(description, model.layers)
        return cls(backbone.encoder_config(description), description=description)

    def built_for(self, codec: Codec) -> Self:
        layout = LAYOUTS[codec.settings.layout](codec.settings.block_size)
        hints = tuple(hint for kind in HINTS if (hint := kind.of(codec)))
        head: Head = Full()
        for kind in HEADS:
            head = kind.of(codec, head)
        built = replace(self, special=codec.special, layout=layout, hints=hints, head=head)
        built = replace(built, slot_layers=codec.settings.slot_layers, phrases=codec.phrases)
        return built.with_table_of(codec.size)

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss:
        """Cross-entropy at the target's slots, some of which are hidden."""
        sources, targets = batch.sources, batch.targets
        target_ids = jnp.maximum(targets.ids, 0)  # A reserved token has no embedding.
        slot_count = target_ids.shape[1]
        in_target = jnp.arange(slot_count) < targets.lengths[:, None]
        is_token = in_target & (target_ids != self.special.sep)

        row_keys = jax.vmap(functools.partial(jax.random.fold_in, keys.placeholders))(batch.places)
        draw_rows = jax.vmap(functools.partial(draw, settings=placeholders, layout=self.layout))
        hidden, carries_loss = draw_rows(row_keys, is_token=is_token, length=targets.lengths)
        slot_ids = jnp.where(hidden, self.special.mask, target_ids)

        view = View(self.layout.training_sequence(sources, slot_ids, target_ids), slot_count)
        size = self.slots_per_block(slot_count)
        known = batch.tracks or self._tracks(sources, slot_ids, target_ids, size)
        reading, _ = self._forward(params, sources, view, known, dropout_key=keys.dropout)
        return self.head.loss(params, reading, targets, carries_loss)

    def with_tracks(self, batch: Batch[Array]) -> Batch[Array]:
        target_ids = jnp.maximum(batch.targets.ids, 0)
        return batch._replace(tracks=self._tracks(batch.sources, target_ids, target_ids, 1))

    def prefill(self, params: Params, sources: Padded[Array]) -> Memory:
        reading, layers = self._forward(params, sources, View(source_tokens(sources), 0), {})
        first = jax.vmap(functools.partial(tracks.start, self.hints))(sources)
        first = jax.tree.map(lambda x: x[:, None], first)
        return Memory(layers, jnp.zeros_like(sources.lengths), reading.kept, first)

    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, memory: Memory | None
    ) -> Pass:
        if memory is None:
            reading, _ = self._forward(params, sources, *self._whole(sources, query))
            return Pass(self.head.predict(params, reading), jnp.ones(len(query.read), bool), None)
        step = self._cached.step(sources, query._replace(slot_ids=self._shown(query)), memory)
        # From the first slot whose tracks are known to be right, up to the last open one.
        count = step.view.open_count + self.slots_per_block(query.slot_ids.shape[1]) - 1
        renew = jax.vmap(functools.partial(tracks.renewed, self.hints, count))
        known = renew(memory.tracks, step.first.clip(0), query.slot_ids, sources)
        of_open = tracks.at(known, step.open)
        reading, layers = self._forward(params, sources, step.view, of_open, memory.kept)
        memory = Memory(layers, step.filled, memory.kept, known)
        return Pass(self.head.predict(params, reading), step.is_ready, memory)

    def next_slot(
        self, params: Params, sources: Padded, kept: Kept, layers: Cache, known: Tracks, slot: Array
    ) -> tuple[Prediction, Cache]:
        """In one stream, for one source without padding, whose cache grows by an entry."""
        entries, one = jnp.arange(layers[0].keys.shape[2] + 1)[None], jnp.ones((1, 1), int)
        positions = jnp.where(entries < sources.lengths, entries, entries - sources.lengths + 1)
        tokens = Tokens(one * self.special.mask, one + slot, one, mask=jnp.ones((1, 1, 1), bool))
        view = View(tokens, 1, past=Past(layers, positions=positions))
        reading, layers = self._forward(params, sources, view, known, kept)
        return self.head.predict(params, reading), layers

    def _forward(
        self,
        params: Params,
        sources: Padded[Array],
        view: View,
        known: Tracks,  # of the open slots
        kept: Kept | None = None,  # from an earlier pass, if the source is in the view's past
        dropout_key: Array | None = None,
    ) -> tuple[Reading, Cache]:
        view, kept = self._source_first(params, sources, view, kept, dropout_key)
        needed = self.head.source_states_needed(sources.ids.shape[1]) if view.has_source else 0
        states, layers = masked_lm.encode(
            self.config,
            params,
            self._with_hints(params, sources, view, known, kept),
            read=view.tokens_read(needed),
            past=view.past,
            dropout_key=dropout_key,
        )
        if kept is None:
            kept = self.head.prefill(self.config, params, states[:, :needed])
            layers = layers[-self.slot_depth :]
        of_read = known if view.read is None else tracks.at(known, view.read)
        plain, forms = sources._replace(ids=token_of(sources.ids)), form_of(sources.ids)
        return Reading(self.config, plain, forms, kept, states[:, needed:], of_read), layers

    def _source_first(
        self,
        params: Params,
        sources: Padded[Array],
        view: View,
        kept: Kept | None = None,
        key: Array | None = None,
    ) -> tuple[View, Kept | None]:
        """In one stream the source is encoded first, so that the slots can be told its states."""
        if not (self.layout.is_one_stream and view.has_source and view.open_count):
            return view, kept
        key = key if key is None else jax.random.fold_in(key, 1)
        alone = View(source_tokens(sources), 0)
        reading, layers = self._forward(params, sources, alone, {}, dropout_key=key)
        return view.after_source(layers), reading.kept

    def _with_hints(
        self, params: Params, sources: Padded, view: View, known: Tracks, kept: Kept | None
    ) -> Tokens:
        codes, source = view.tokens.ids, Source(sources, (kept or {}).get(SOURCE_STATES))
        # With as many slots as positions, the last two share one.
        positions = jnp.minimum(view.tokens.positions, self.config.positions - 1)
        tokens = view.tokens._replace(ids=token_of(codes), positions=positions)
        is_covered = codes[:, view.first_open :, None] == self.special.mask
        for hint in self.hints:
            if (added := hint.for_tokens(self.config, params, codes)) is not None:
                tokens = tokens.with_hints(added, start=0)
        for hint in self.hints if view.has_source else ():
            if (added := hint.for_source(self.config, params, sources)) is not None:
                tokens = tokens.with_hints(added, start=0)
        for hint in self.hints if view.open_count else ():
            added = hint.for_placeholders(self.config, params, source, known[hint.name])
            if added is not None:
                tokens = tokens.with_hints(jnp.where(is_covered, added, 0), start=view.first_open)
        return tokens

    def _whole(self, sources: Padded[Array], query: Query) -> tuple[View, Tracks]:
        """What a pass without a memory shows the encoder."""
        slot_ids, slot_count = query.slot_ids, query.slot_ids.shape[1]
        tokens = self.layout.sequence(sources, self._shown(query), query.visible)
        view = View(tokens, slot_count, read=jnp.minimum(query.read, slot_count - 1))
        return view, self._tracks(sources, slot_ids, slot_ids, slot_count)

    def _shown(self, query: Query) -> Array:
        covered = jnp.full_like(query.slot_ids, self.special.mask)
        return covered if self.layout.is_one_stream else query.slot_ids

    def _tracks(self, sources: Padded, slot_ids: Array, finished_ids: Array, size: int) -> Tracks:
        in_blocks = functools.partial(tracks.in_blocks, self.hints, size)
        return jax.vmap(in_blocks)(slot_ids, finished_ids, sources)

    def attention(self, params: Params, sources: Padded[Array], query: Query, layer: int) -> Array:
        if layer < (first := self.config.layers - self.slot_depth):
            raise UserError(
                f"This model's slots skip the layers below {first + 1}. Choose a later one."
            )
        view, known = self._whole(sources, query)
        view, kept = self._source_first(params, sources, view)
        tokens = self._with_hints(params, sources, view, known, kept)
        weights = masked_lm.attention_weights(
            self.config,
            params,
            tokens,
            read=view.first_open + query.read,
            layer=layer,
            past=view.past,
        )
        return weights[:, :, 0]

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Array
    ) -> Array:
        """Each position's share in the token's probability."""
        reading, _ = self._forward(params, sources, *self._whole(sources, query))
        scores, found = self.head.copy_scores(params, reading), self.head.predict(params, reading)
        if scores is None:
            return jnp.zeros(sources.ids.shape)
        own = jnp.where(found.tokens == tokens[:, None], found.logits[:, 0], -jnp.inf)
        shares = jnp.exp(scores[:, 0] - own.max(axis=1, keepdims=True))
        return jnp.where(token_of(sources.ids) == tokens[:, None], shares, 0)

    def slot_tokens(self, slot_count: float, target_length: float) -> float:
        return self.layout.slot_copies * slot_count

    @property
    def slot_depth(self) -> int:
        return min(self.slot_layers or self.config.layers, self.config.layers)

    def parts_met(self) -> tuple[list[str], list[str]]:
        skipped = [f"layer_{number}" for number in range(self.config.layers - self.slot_depth)]
        return list(self.shapes), [part for part in self.shapes if part not in skipped]

    @property
    def head_size(self) -> int:
        return self.head.size(self.config)

    def slots_per_block(self, slot_count: int) -> int:
        return self.layout.slots_per_block(slot_count)

    @property
    def has_forms(self) -> bool:
        return FormSigns() in self.hints

    @property
    def verifies_drafts(self) -> bool:
        return isinstance(self.layout, Cached) and self.layout.block_size == 1

    @functools.cached_property
    def cache_config(self) -> TransformerConfig | None:
        return (
            replace(self.config, layers=self.slot_depth)
            if isinstance(self.layout, Cached)
            else None
        )

    def slot_entries(self, slot_count: int, read_count: int) -> int:
        return self._cached.slot_entries(slot_count, read_count)

    @property
    def _cached(self) -> Cached:
        assert isinstance(self.layout, Cached)
        return self.layout

    def init_params(self, key: Array) -> Params:
        return masked_lm.init_params(self.config, key) | self._added_params(key)

    def _added_params(self, key: Array) -> Params:
        """The heads' and the hints', which transformers does not know."""
        params = self.head.init(self.config, jax.random.fold_in(key, 1))
        for number, hint in enumerate(self.hints, 2):
            params |= {hint.name: hint.init(self.config, jax.random.fold_in(key, number))}
        return params

    def pretrained_params(self, folder: epath.Path) -> Params:
        """With all of the backbone's layers, even those past model.layers."""
        whole = backbone.encoder_config(backbone.read_description(folder))
        return backbone.load_params(whole, folder)

    def completed(self, params: Params, seed: int) -> Params:
        parts = [list(map(token_of, phrase)) for phrase in self.phrases]
        return masked_lm.grown(super().completed(params, seed), self.config.vocab_size, seed, parts)

    def load_params(self, folder: epath.Path) -> Params:
        if not (added := jax.eval_shape(self._added_params, jax.random.key(0))):
            return super().load_params(folder)
        return added_weights.load(folder, added, Bison(self.config).load_params)

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        names = jax.eval_shape(self._added_params, jax.random.key(0))
        with added_weights.saving(folder, {part: params[part] for part in names}, step):
            super().save_params({k: x for k, x in params.items() if k not in names}, folder, step)

    @property
    def naming(self) -> Naming:
        return FAMILIES[self.config.family].naming

    def saved_description(self) -> Description:
        family = self.config.family
        named = {"model_type": family, "architectures": [FAMILIES[family].model_class]}
        return self.description | named
