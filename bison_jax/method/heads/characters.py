"""The character pointer looks inside the token that the pointer is at. It is not in the paper.

To an encoder, 1986 and 1984 are nearly the same token, and nothing in "pdf" shows its letters. So
a slot also points at one of the first or last characters of that token. The character's own
embedding then favours the tokens that resemble it, as 6 does "six", "sixth" and "sixty".
"""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Float

from bison_jax.codec import Codec
from bison_jax.codec.characters import NO_CHARACTER, PLACES
from bison_jax.data.batches import Padded
from bison_jax.method.cursor import MAX_IDLE
from bison_jax.method.heads.base import Head, HeadInput, Wrapper
from bison_jax.method.hints.base import embedding_width
from bison_jax.method.hints.cursor_word import CursorWord
from bison_jax.method.passes import Loss, Prediction
from bison_jax.models import masked_lm
from bison_jax.models.layers import Params, TransformerConfig, linear, product, row_softmax

_NAME = "characters"
_CHOICES = PLACES + 1  # The last one is to point at no character.
_INITIAL_GAIN = 8.0  # of a character's embedding
# Adam moves all weights alike, and those for the cursor's wait have further to go.
_GAIN_OF_THE_WAIT = 10.0


@dataclass(frozen=True)
class CharacterPointer(Wrapper):
    identity: int  # Compiled programs are looked up by this, in place of the table.
    characters: np.ndarray = field(compare=False)  # [V, places], as the codec gives them

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        if not codec.has_character_pointer:
            return inner
        characters = codec.character_tokens
        return cls(inner, hash(characters.tobytes()), characters)

    def init(self, config: TransformerConfig, key: Array) -> Params:
        width = embedding_width(config)
        weights = {
            "place": {"weight": jnp.zeros((_CHOICES, config.width)), "bias": jnp.zeros(_CHOICES)},
            "wait": jnp.zeros((MAX_IDLE + 1, _CHOICES)),
            "projection": _INITIAL_GAIN * jnp.eye(width),
        }
        return self.inner.init(config, key) | {_NAME: weights}

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        return self.inner.predict(params, inputs._replace(favoured=self._favoured(params, inputs)))

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        inputs = inputs._replace(favoured=self._favoured(params, inputs))
        return self.inner.loss(params, inputs, targets, carries_loss)

    def _favoured(self, params: Params, inputs: HeadInput) -> Float[Array, "B K W"]:
        config = inputs.config
        weights = params[_NAME]

        # 1. Choose the place. The cursor's wait counts the tokens written for the word in hand.
        wait = inputs.tracks[CursorWord.name].idle
        place_logits = linear(config, inputs.states, weights["place"]["weight"])
        place_logits += weights["place"]["bias"]
        place_logits += _GAIN_OF_THE_WAIT * jnp.take(weights["wait"], wait, axis=0)
        place_shares = row_softmax(place_logits)[..., :PLACES]

        # 2. Embed the source's characters, as [B, S, places, W].
        characters = jnp.asarray(self.characters)[inputs.sources.ids]
        embeddings = masked_lm.embed(config, params, jnp.maximum(characters, 0))
        embeddings = jnp.where(characters[..., None] == NO_CHARACTER, 0, embeddings)
        embeddings = jax.lax.stop_gradient(embeddings)

        # 3. Weigh them by the pointer's shares and by the places'.
        scores = self.inner.copy_scores(params, inputs)
        assert scores is not None
        side_by_side = embeddings.reshape(*characters.shape[:2], -1)  # [B, S, places * W]
        by_place = product(config, "bks,bsw->bkw", row_softmax(scores), side_by_side)
        by_place = by_place.reshape(*place_shares.shape, -1)  # [B, K, places, W]
        pointed_at = (place_shares[..., None] * by_place).sum(axis=2)
        return linear(config, pointed_at, weights["projection"])
