"""Once a token is chosen, a small network gives its form. It is not in the paper.

A form is one of three cases, with or without a space before it. For the case and for the space, a
gate mixes the network's own choice with the form that the token has where the pointer finds it.
The gates start out inclined to keep the source's form.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Bool, Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.heads.base import Head, HeadInput, Wrapper
from bison_jax.method.hints.base import embedding_width
from bison_jax.method.passes import IMPOSSIBLE, Loss, Prediction
from bison_jax.models import masked_lm
from bison_jax.models.layers import (
    Params,
    TransformerConfig,
    gelu,
    linear,
    normalised,
    product,
    row_softmax,
)
from bison_jax.text.codes import FORMS, GLUED, code_of, form_of, token_of

_NAME = "forms"
_HIDDEN_WIDTH = 64
# The network's outputs are the logits of the cases, those of the spacings, and a gate for each.
_CASE_COUNT = GLUED  # The forms from GLUED on repeat the cases without a space.
_SPACING_COUNT = 2
_GATE_COUNT = 2
_INITIAL_GATE = 5.0  # the log-odds of keeping the source's form
_OUTPUT_INIT_STD = 0.05
_NORM_EPSILON = 1e-5
_LOG_EPSILON = 1e-12


class _FormCues(NamedTuple):
    """This much is known of a slot's form before its token is."""

    projected_state: Float[Array, "*slots hidden"]
    copy_scores: Float[Array, "*slots S"]  # the pointer's
    source_codes: Int[Array, "*slots S"]


@dataclass(frozen=True)
class FormHead(Wrapper):
    separator: int  # This token has only the first form.

    @classmethod
    def for_codec(cls, codec: Codec, inner: Head) -> Head:
        return cls(inner, codec.special.sep) if codec.has_forms else inner

    def init(self, config: TransformerConfig, key: Array) -> Params:
        forms_key = jax.random.fold_in(key, 3)  # The heads inside this one use the key too.
        state_key, token_key, copied_key, output_key = jax.random.split(forms_key, 4)
        logit_biases = [0.0] * (_CASE_COUNT + _SPACING_COUNT)
        gate_biases = [_INITIAL_GATE] * _GATE_COUNT
        bias = jnp.array(logit_biases + gate_biases)
        weights = {
            "state": _init_hidden_weight(state_key, config.width),
            "token": _init_hidden_weight(token_key, embedding_width(config)),
            "copied": _init_hidden_weight(copied_key, FORMS),
            "output": _OUTPUT_INIT_STD * jax.random.normal(output_key, (len(bias), _HIDDEN_WIDTH)),
            "bias": bias,
        }
        return self.inner.init(config, key) | {_NAME: weights}

    def predict(self, params: Params, inputs: HeadInput) -> Prediction:
        """The search has not chosen the tokens yet, so the forms are a function of them."""
        prediction = self.inner.predict(params, inputs)
        log_probs = functools.partial(self._log_probs, inputs.config, params)
        forms = jax.tree_util.Partial(log_probs, self._cues(params, inputs))
        return prediction._replace(forms=forms)

    def loss(
        self, params: Params, inputs: HeadInput, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        tokens = token_of(targets.ids)
        token_loss = self.inner.loss(params, inputs, targets._replace(ids=tokens), carries_loss)
        log_probs = self._log_probs(inputs.config, params, self._cues(params, inputs), tokens)
        is_target_form = form_of(targets.ids)[..., None] == jnp.arange(FORMS)
        target_log_probs = jnp.where(carries_loss[..., None] & is_target_form, log_probs, 0)
        return token_loss._replace(total=token_loss.total - target_log_probs.sum())

    def _cues(self, params: Params, inputs: HeadInput) -> _FormCues:
        read_count = inputs.states.shape[1]
        codes = code_of(inputs.sources.ids, inputs.source_forms)
        codes = codes[:, None].repeat(read_count, axis=1)  # [B, K, S]
        copy_scores = self.inner.copy_scores(params, inputs)
        if copy_scores is None:
            copy_scores = jnp.zeros(codes.shape)
        is_real = jnp.arange(codes.shape[2]) < inputs.sources.lengths[:, None, None]
        return _FormCues(
            projected_state=linear(inputs.config, inputs.states, params[_NAME]["state"]),
            copy_scores=copy_scores,
            source_codes=jnp.where(is_real, codes, self.separator),
        )

    def _log_probs(
        self,
        config: TransformerConfig,
        params: Params,
        cues: _FormCues,
        tokens: Int[Array, "*slots"],
    ) -> Float[Array, "*slots forms"]:
        """Returns the log-probability of each form, given each slot's token."""
        # 1. Find the forms that the token has in the source.
        holds_token = token_of(cues.source_codes) == tokens[..., None]
        copied = _copied_forms(cues, holds_token)

        # 2. Run the network. A token that the source lacks has no form to keep.
        outputs = _network_outputs(config, params, cues.projected_state, tokens, copied)
        case_logits, spacing_logits, gates = jnp.split(
            outputs, [_CASE_COUNT, _CASE_COUNT + _SPACING_COUNT], axis=-1
        )
        gates = jnp.where(holds_token.any(axis=-1, keepdims=True), gates, IMPOSSIBLE)

        # 3. Mix the two. Case and spacing are mixed apart, since a word that is copied into
        # quotes keeps its case and loses its space.
        copied = copied.reshape(*tokens.shape, _SPACING_COUNT, _CASE_COUNT)
        cases = _log_mixture(case_logits, copied.sum(axis=-2), gates[..., :1])
        spacings = _log_mixture(spacing_logits, copied.sum(axis=-1), gates[..., 1:])
        log_probs = (spacings[..., None] + cases[..., None, :]).reshape(*tokens.shape, FORMS)

        only_first_form = jnp.where(jnp.arange(FORMS) == 0, 0, IMPOSSIBLE)
        return jnp.where((tokens == self.separator)[..., None], only_first_form, log_probs)


def _init_hidden_weight(key: Array, input_width: int) -> Array:
    return jax.random.normal(key, (_HIDDEN_WIDTH, input_width)) / (2 * input_width) ** 0.5


def _copied_forms(
    cues: _FormCues, holds_token: Bool[Array, "*slots S"]
) -> Float[Array, "*slots forms"]:
    """Returns each form's share among the positions that hold the token, by their copy scores."""
    shares = row_softmax(jnp.where(holds_token, cues.copy_scores, IMPOSSIBLE))
    shares = jnp.where(holds_token, shares, 0)
    has_form = form_of(cues.source_codes)[..., None, :] == jnp.arange(FORMS)[:, None]
    return jnp.where(has_form, shares[..., None, :], 0).sum(axis=-1)


def _network_outputs(
    config: TransformerConfig, params: Params, projected_state: Array, tokens: Array, copied: Array
) -> Array:
    """Runs one hidden layer over the slot's state, its token, and the token's copied forms."""
    weights = params[_NAME]
    dense = functools.partial(product, config, "...i,oi->...o")
    embeddings = masked_lm.embed(config, params, tokens)
    width = embeddings.shape[-1]
    embeddings = normalised(embeddings, jnp.ones(width), jnp.zeros(width), _NORM_EPSILON)
    hidden = gelu(
        projected_state + dense(embeddings, weights["token"]) + dense(copied, weights["copied"])
    )
    return dense(hidden, weights["output"]) + weights["bias"]


def _log_mixture(logits: Array, copied: Array, gate: Array) -> Array:
    """Mixes probabilities rather than logits, so that what training never showed is copied too."""
    mixture = jax.nn.sigmoid(gate) * copied + jax.nn.sigmoid(-gate) * row_softmax(logits)
    return jnp.log(mixture + _LOG_EPSILON)
