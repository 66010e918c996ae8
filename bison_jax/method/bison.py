"""BiSon is a masked-LM encoder that writes by uncovering placeholders.

It is the model of "Attending to Future Tokens for Bidirectional Sequence Generation" (2019).
Every loss and every prediction comes from `_forward`, which puts three kinds of part together:

layout  says what the encoder is shown, and which tokens attend to which
hints   add to the encoder's embeddings. The paper's model has none
head    turns the encoder's states into logits, or into the loss

A slot is one place of the output. The open slots are those of a pass that may hold placeholders.
A track is what a hint knows at a slot from the tokens before it, such as the token just written.
An id may be a code, which is a token with its form: its case, and the space before it.
The legend of the axes is in passes.py.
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
from bison_jax.method.heads import build_head, records
from bison_jax.method.heads.base import SOURCE_STATES, Head, HeadInput, SourceFeatures
from bison_jax.method.heads.vocabulary import FullHead
from bison_jax.method.hints import build_hints, tracks
from bison_jax.method.hints.adding import add_hints
from bison_jax.method.hints.base import Hint, SourceWithStates
from bison_jax.method.hints.form_signs import FormSigns
from bison_jax.method.hints.tracks import Tracks
from bison_jax.method.hints.unwritten import Unwritten
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.cached import CachedLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.layouts.stream import StreamLayout
from bison_jax.method.network import Network
from bison_jax.method.passes import DecodeCache, Keys, Loss, Pass, Prediction, Query
from bison_jax.method.placeholders import draw
from bison_jax.method.sequence import EncoderInput, source_tokens
from bison_jax.models import added_weights, backbone, masked_lm
from bison_jax.models.families import FAMILIES
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, Tokens, TransformerConfig
from bison_jax.models.weights import Naming
from bison_jax.runtime.arrays import masked_mean
from bison_jax.text.codes import form_of, token_of
from bison_jax.text.phrases import Phrase
from bison_jax.text.tokenizer import SpecialTokens


@dataclass(frozen=True)
class Bison(Network):
    """The defaults make the paper's model: the full layout, no hints and the masked-LM head."""

    special: SpecialTokens = SpecialTokens(0, 0, 0, 0)  # until it is built for a codec
    layout: FullLayout = FullLayout()
    hints: tuple[Hint, ...] = ()
    head: Head = FullHead()
    slot_layers: int | None = None  # If it is set, the slots go through only this many top layers.
    # A phrase is an added token for a run of tokens, and its embedding starts from theirs.
    phrases: tuple[Phrase, ...] = field(default=(), compare=False)
    has_placeholders = True

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_description(folder)
        if model.layers:
            description = backbone.with_first_layers(description, model.layers)
        return cls(backbone.encoder_config(description), description=description)

    def built_for(self, codec: Codec) -> Self:
        network = replace(
            self,
            special=codec.special,
            layout=LAYOUTS[codec.settings.layout](codec.settings.block_size),
            hints=build_hints(codec),
            head=build_head(codec),
            slot_layers=codec.settings.slot_layers,
            phrases=codec.phrases,
        )
        return network.with_vocab_size(codec.size)

    # The forward pass.

    def _forward(
        self,
        params: Params,
        sources: Padded[Array],
        inputs: EncoderInput,
        open_tracks: Tracks,  # of the open slots
        features: SourceFeatures | None = None,  # from an earlier pass, if the source is cached
        dropout_key: Array | None = None,
    ) -> tuple[HeadInput, Cache]:
        """Runs the encoder. Returns what the head reads, and the layers' keys and values."""
        # 1. Where the layout asks for it, the source gets a pass of its own.
        if self._needs_source_pass(inputs):
            inputs, features = self._source_pass(params, sources, inputs, dropout_key)

        # 2. Encode. The last layer runs only for the tokens whose states the head needs: the
        # first `source_count` of the source (all for a pointer), and the slots that are read.
        source_count = 0
        if inputs.has_source:
            source_count = self.head.source_states_needed(sources.ids.shape[1])
        states, layers = masked_lm.encode(
            self.config,
            params,
            self._hinted_tokens(params, sources, inputs, open_tracks, features),
            read=inputs.indices_to_read(source_count),
            past=inputs.past,
            dropout_key=dropout_key,
        )

        # 3. If this pass has encoded the source, keep what later passes need of it.
        if features is None:
            features = self.head.prefill(self.config, params, states[:, :source_count])
            layers = layers[-self.slot_depth :]

        # 4. Hand the slots that are read to the head.
        read_tracks = open_tracks if inputs.read is None else tracks.at(open_tracks, inputs.read)
        head_input = HeadInput(
            config=self.config,
            sources=sources._replace(ids=token_of(sources.ids)),
            source_forms=form_of(sources.ids),
            source_features=features,
            states=states[:, source_count:],
            tracks=read_tracks,
        )
        return head_input, layers

    def _needs_source_pass(self, inputs: EncoderInput) -> bool:
        return self.layout.encodes_source_first and inputs.has_source and inputs.open_count > 0

    def _source_pass(
        self, params: Params, sources: Padded[Array], inputs: EncoderInput, key: Array | None = None
    ) -> tuple[EncoderInput, SourceFeatures]:
        """Encodes the source alone. Returns the input that is left, and the source's features."""
        if key is not None:
            key = jax.random.fold_in(key, 1)  # The source's dropout differs from the slots'.
        features, layers = self._encode_source(params, sources, key)
        return inputs.with_cached_source(layers), features

    def _encode_source(
        self, params: Params, sources: Padded[Array], dropout_key: Array | None = None
    ) -> tuple[SourceFeatures, Cache]:
        # This pass has no open slots, so `_forward` does not ask for another.
        inputs = EncoderInput(source_tokens(sources), open_count=0)
        head_input, layers = self._forward(params, sources, inputs, {}, dropout_key=dropout_key)
        return head_input.source_features, layers

    def _hinted_tokens(
        self,
        params: Params,
        sources: Padded[Array],
        inputs: EncoderInput,
        open_tracks: Tracks,
        features: SourceFeatures | None,
    ) -> Tokens:
        source_states = None if features is None else features.get(SOURCE_STATES)
        source = SourceWithStates(sources, source_states)
        tokens = add_hints(
            self.hints, self.config, params, inputs, source, open_tracks, self.special.mask
        )
        # A long source and its slots can overrun the encoder's table of positions by a little.
        # The slots past its end get the last position.
        return tokens._replace(positions=jnp.minimum(tokens.positions, self.config.positions - 1))

    def _all_tracks(
        self, sources: Padded[Array], slot_ids: Array, finished_ids: Array, block_size: int
    ) -> Tracks:
        """Returns the tracks [B, T] of all slots.

        A slot sees `slot_ids` within its block, and `finished_ids` in the blocks before it. In
        training those are the target, with nothing hidden.
        """
        example_tracks = functools.partial(tracks.in_blocks, self.hints, block_size)
        return jax.vmap(example_tracks)(slot_ids, finished_ids, sources)

    # Training.

    def loss(
        self, params: Params, batch: Batch[Array], keys: Keys, placeholders: PlaceholdersConfig
    ) -> Loss:
        """Hides some of the target's tokens, and returns the cross-entropy at its slots."""
        sources = batch.sources
        targets = batch.targets
        slot_count = targets.ids.shape[1]
        in_target = jnp.arange(slot_count) < targets.lengths[:, None]
        if self.layout.hides_the_end_like_tokens:
            targets = targets._replace(ids=jnp.where(in_target, targets.ids, self.special.sep))
        target_ids = jnp.maximum(targets.ids, 0)  # A fixed answer's negative id has no embedding.

        # 1. Draw the placeholders. A row's key follows its place in the global batch, so that
        # the draw does not depend on the devices.
        is_token = in_target & (target_ids != self.special.sep)
        row_keys = jax.vmap(functools.partial(jax.random.fold_in, keys.placeholders))(batch.places)
        draw_rows = jax.vmap(functools.partial(draw, settings=placeholders, layout=self.layout))
        drawn = draw_rows(row_keys, is_token=is_token, length=targets.lengths)
        slot_ids = jnp.where(drawn.hidden, self.special.mask, target_ids)

        # 2. Lay the sequence out, with all slots open.
        if drawn.visible is None:
            tokens = self.layout.training_sequence(sources, slot_ids, target_ids)
        else:
            tokens = self.layout.sequence(sources, slot_ids, drawn.visible)
        inputs = EncoderInput(tokens, open_count=slot_count)
        slot_tracks = batch.tracks
        if not slot_tracks:  # Otherwise `with_tracks` has worked them out before the step.
            block_size = self.slots_per_block(slot_count)
            slot_tracks = self._all_tracks(sources, slot_ids, target_ids, block_size)

        # 3. Encode it, and score the slots.
        head_input, _ = self._forward(
            params, sources, inputs, slot_tracks, dropout_key=keys.dropout
        )
        return self.head.loss(params, head_input, targets, drawn.carries_loss)

    def with_tracks(self, batch: Batch[Array]) -> Batch[Array]:
        target_ids = jnp.maximum(batch.targets.ids, 0)
        slot_tracks = self._all_tracks(batch.sources, target_ids, target_ids, block_size=1)
        return batch._replace(tracks=slot_tracks)

    # Generation.

    def prefill(self, params: Params, sources: Padded[Array]) -> DecodeCache:
        features, layers = self._encode_source(params, sources)
        first_tracks = jax.vmap(functools.partial(tracks.start, self.hints))(sources)
        first_tracks = jax.tree.map(lambda x: x[:, None], first_tracks)  # [B] becomes [B, 1]
        mean = masked_mean(features[SOURCE_STATES], sources.lengths) if self.pools_source else None
        return DecodeCache(layers, jnp.zeros_like(sources.lengths), features, first_tracks, mean)

    def run_pass(
        self, params: Params, sources: Padded[Array], query: Query, cache: DecodeCache | None
    ) -> Pass:
        if cache is not None:
            return self._cached_pass(params, sources, query, cache)
        inputs, slot_tracks = self._uncached_inputs(sources, query)
        head_input, _ = self._forward(params, sources, inputs, slot_tracks)
        prediction = self.head.predict(params, head_input)
        is_ready = jnp.ones(len(query.read), bool)  # No row has a cache to bring up to date.
        return Pass(prediction, is_ready, cache=None)

    def _uncached_inputs(self, sources: Padded[Array], query: Query) -> tuple[EncoderInput, Tracks]:
        """Returns the whole sequence, with all slots open, and the tracks of those."""
        slot_count = query.slot_ids.shape[1]
        shown_ids = self.layout.shown_ids(query.slot_ids, self.special.mask)
        tokens = self.layout.sequence(sources, shown_ids, query.visible)
        inputs = EncoderInput(tokens, slot_count, read=jnp.minimum(query.read, slot_count - 1))
        return inputs, self._all_tracks(sources, query.slot_ids, query.slot_ids, slot_count)

    def _cached_pass(
        self, params: Params, sources: Padded[Array], query: Query, cache: DecodeCache
    ) -> Pass:
        """Runs only the few slots that the layout picks. The rest is in the cache."""
        shown_ids = self.layout.shown_ids(query.slot_ids, self.special.mask)
        step = self._cached_layout.step(sources, query._replace(slot_ids=shown_ids), cache)

        # A track depends on the tokens before its slot, which may have changed since the last
        # pass. So the tracks are worked out again from the first slot that was not yet final.
        # From there to the last open slot it is at most one block and the open slots.
        slot_count = query.slot_ids.shape[1]
        count = step.inputs.open_count + self.slots_per_block(slot_count) - 1
        count = min(count, self.slot_cache_size(slot_count, query.read.shape[1]))
        renew = jax.vmap(functools.partial(tracks.renewed, self.hints, count))
        slot_tracks = renew(cache.tracks, step.final_until.clip(0), query.slot_ids, sources)
        open_tracks = tracks.at(slot_tracks, step.open_slots)

        features = cache.source_features
        head_input, layers = self._forward(params, sources, step.inputs, open_tracks, features)
        cache = cache._replace(layers=layers, filled=step.filled, tracks=slot_tracks)
        return Pass(self.head.predict(params, head_input), step.is_ready, cache)

    def next_slot(
        self,
        params: Params,
        sources: Padded[Array],
        features: SourceFeatures,
        layers: Cache,
        slot_tracks: Tracks,
        slot: Array,
    ) -> tuple[Prediction, Cache]:
        """Predicts one slot of one unpadded source, and appends its entry to the layers."""
        assert isinstance(self.layout, StreamLayout)
        inputs = self.layout.appended_slot(sources, layers, slot, self.special.mask)
        head_input, layers = self._forward(params, sources, inputs, slot_tracks, features)
        return self.head.predict(params, head_input), layers

    def slots_per_block(self, slot_count: int) -> int:
        return self.layout.slots_per_block(slot_count)

    @property
    def has_forms(self) -> bool:
        return FormSigns() in self.hints

    @property
    def pools_source(self) -> bool:
        return Unwritten() in self.hints  # The pointer then keeps the source's states.

    @property
    def uncovers_token_by_token(self) -> bool:
        return isinstance(self.layout, CachedLayout) and self.slots_per_block(2) == 1

    @functools.cached_property
    def cache_config(self) -> TransformerConfig | None:
        if not isinstance(self.layout, CachedLayout):
            return None
        return replace(self.config, layers=self.slot_depth)

    def slot_cache_size(self, slot_count: int, read_count: int) -> int:
        return self._cached_layout.slot_cache_size(slot_count, read_count)

    @property
    def _cached_layout(self) -> CachedLayout:
        assert isinstance(self.layout, CachedLayout)
        return self.layout

    # Analysis.

    def attention(self, params: Params, sources: Padded[Array], query: Query, layer: int) -> Array:
        first_slot_layer = self.config.layers - self.slot_depth
        if layer < first_slot_layer:
            raise UserError(
                f"This model's slots skip the layers below {first_slot_layer + 1}. "
                "Choose a later one."
            )
        inputs, slot_tracks = self._uncached_inputs(sources, query)
        # `_forward` keeps no attention weights, so the same input is encoded here.
        features = None
        if self._needs_source_pass(inputs):
            inputs, features = self._source_pass(params, sources, inputs)
        weights = masked_lm.attention_weights(
            self.config,
            params,
            self._hinted_tokens(params, sources, inputs, slot_tracks, features),
            read=inputs.first_open + query.read,
            layer=layer,
            past=inputs.past,
        )
        return weights[:, :, 0]  # of the one slot that is read

    def source_weights(
        self, params: Params, sources: Padded[Array], query: Query, tokens: Array
    ) -> Array:
        """Returns the share of the token's probability that is copied from each position."""
        inputs, slot_tracks = self._uncached_inputs(sources, query)
        head_input, _ = self._forward(params, sources, inputs, slot_tracks)
        scores = self.head.copy_scores(params, head_input)
        if scores is None:
            return jnp.zeros(sources.ids.shape)
        prediction = self.head.predict(params, head_input)
        is_its_column = prediction.tokens == tokens[:, None]  # [B, C]
        token_logits = jnp.where(is_its_column, prediction.logits[:, 0], -jnp.inf)
        shares = jnp.exp(scores[:, 0] - token_logits.max(axis=1, keepdims=True))  # [B, S]
        return jnp.where(token_of(sources.ids) == tokens[:, None], shares, 0)

    # What the work costs.

    def tokens_after_source(self, slot_count: float, target_length: float) -> float:
        return self.layout.tokens_per_slot * slot_count

    @property
    def head_size(self) -> int:
        return self.head.size(self.config)

    @property
    def slot_depth(self) -> int:
        return min(self.slot_layers or self.config.layers, self.config.layers)

    def source_and_slot_parts(self) -> tuple[list[str], list[str]]:
        skipped = [f"layer_{number}" for number in range(self.config.layers - self.slot_depth)]
        slot_parts = [part for part in self.shapes if part not in skipped]
        return list(self.shapes), slot_parts

    # The weights.

    def init_params(self, key: Array) -> Params:
        return masked_lm.init_params(self.config, key) | self._init_added_params(key)

    def _init_added_params(self, key: Array) -> Params:
        """Returns the weights of the heads and the hints, which transformers does not know."""
        params = dict(self.head.init(self.config, jax.random.fold_in(key, 1)))
        for number, hint in enumerate(self.hints, start=2):
            params[hint.name] = hint.init(self.config, jax.random.fold_in(key, number))
        return params

    def pretrained_params(self, folder: epath.Path) -> Params:
        """Returns all of the backbone's layers, even those past model.layers."""
        whole_config = backbone.encoder_config(backbone.read_description(folder))
        return backbone.load_params(whole_config, folder)

    def complete_params(self, params: Params, seed: int) -> Params:
        params = super().complete_params(params, seed)
        if records.NAME in params:
            params = records.with_rows_for_new_fields(params, field_count=len(self.phrases))
        phrase_tokens = [list(map(token_of, phrase)) for phrase in self.phrases]
        return masked_lm.grow_vocabulary(params, self.config.vocab_size, seed, phrase_tokens)

    def load_params(self, folder: epath.Path) -> Params:
        added_shapes = jax.eval_shape(self._init_added_params, jax.random.key(0))
        if not added_shapes:
            return super().load_params(folder)
        encoder_alone = Bison(self.config)  # The defaults add no weights to the encoder's.
        return added_weights.load(folder, added_shapes, encoder_alone.load_params)

    def save_params(self, params: Params, folder: epath.Path, step: int) -> None:
        added_shapes = jax.eval_shape(self._init_added_params, jax.random.key(0))
        added_params = {part: params[part] for part in added_shapes}
        encoder_params = {part: params[part] for part in params if part not in added_shapes}
        with added_weights.saving(folder, added_params, step):
            super().save_params(encoder_params, folder, step)

    @property
    def naming(self) -> Naming:
        return FAMILIES[self.config.family].naming

    def saved_description(self) -> Description:
        family = self.config.family
        names = {"model_type": family, "architectures": [FAMILIES[family].model_class]}
        return self.description | names
