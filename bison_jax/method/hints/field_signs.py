"""This hint tells a source token its field, and where else it stands. It is not in the paper.

A field is `label [SEP] text`. An encoder can learn to match words itself, but not from few rows.
"""

from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.hints.base import Hint, embedding_width
from bison_jax.models.layers import Params, TransformerConfig

_MAX_MATCH = 3  # There is a sign for a match of one token, of two in a row, and so on.
_INIT_STD = 0.01
# The weights are multiplied by this. Adam moves all weights alike, and these have further to go
# than pretrained ones.
_GAIN = 8


@dataclass(frozen=True)
class FieldSigns(Hint):
    """A sign is a fact that holds of a token or not. Each sign that holds adds its embedding."""

    labels: tuple[int, ...]  # the token before the [SEP], for each kind of field
    separator: int
    name = "fields"

    @classmethod
    def for_codec(cls, codec: Codec) -> Self | None:
        if not codec.label_tokens:
            return None
        return cls(codec.label_tokens, codec.special.sep)

    def init(self, config: TransformerConfig, key: Array) -> Params:
        sign_count = len(self.labels) * (1 + _MAX_MATCH) + 1
        shape = (sign_count, embedding_width(config))
        return {"embedding": _INIT_STD / _GAIN * jax.random.normal(key, shape)}

    def for_source(
        self, config: TransformerConfig, params: Params, sources: Padded[Array]
    ) -> Float[Array, "B S W"]:
        signs = jax.vmap(self.signs)(sources).astype(jnp.float32)
        return jnp.matmul(signs, _GAIN * params[self.name]["embedding"], precision="highest")

    def signs(self, source: Padded[Array]) -> Bool[Array, "S signs"]:
        """Returns the signs of each token of one source.

        They tell the kind of its field, whether that is the last field, and which kinds of other
        fields repeat the token: by itself, as one of two tokens in a row, and as one of three.
        """
        ids = source.ids
        positions = jnp.arange(len(ids))

        # 1. Find each token's field. A label is a token before any [SEP] but the closing one.
        is_label = (jnp.roll(ids, -1) == self.separator) & (positions < source.lengths - 2)
        field_starts = jax.lax.cummax(jnp.where(is_label, positions, 0))
        in_field = (field_starts > 0) & (positions < source.lengths - 1)
        is_of_kind = (ids[field_starts, None] == jnp.array(self.labels)) & in_field[:, None]
        in_last_field = in_field & (field_starts == field_starts.max())
        signs = [is_of_kind, in_last_field[:, None]]

        # 2. Find the pairs [S, S] of equal tokens in the texts of different fields.
        is_text = in_field & (positions > field_starts + 1)
        in_other_field = field_starts[:, None] != field_starts
        is_match = (ids[:, None] == ids) & in_other_field & is_text[:, None] & is_text

        # 3. Grow the matches a token at a time. Each marks all the tokens that it spans.
        ends_match = is_match
        for length in range(1, _MAX_MATCH + 1):
            ends_match_by_kind = (ends_match[:, :, None] & is_of_kind).any(axis=1)  # [S, kinds]
            spanned = [jnp.roll(ends_match_by_kind, -back, axis=0) for back in range(length)]
            signs.append(jnp.stack(spanned).any(axis=0))
            ends_match = is_match & jnp.roll(ends_match, (1, 1), axis=(0, 1))
        return jnp.hstack(signs)
