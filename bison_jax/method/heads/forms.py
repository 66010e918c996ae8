"""Once a token is chosen, a small network gives its form. Not in the paper.

It starts out inclined to keep the form that the token has where the pointer finds it.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from bison_jax.codec import Codec
from bison_jax.data.batches import Padded
from bison_jax.method.heads.base import Head, Reading, Wrapper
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
_WIDTH = 64
_FIRST_GATE = 5.0  # the log-odds of keeping the source's form
_TINY = 1e-12


class _Cues(NamedTuple):
    """What is known of a slot's form before its token is."""

    of_state: Float[Array, "*slots width"]
    scores: Float[Array, "*slots S"]  # the pointer's
    source: Int[Array, "*slots S"]  # its codes


@dataclass(frozen=True)
class Forms(Wrapper):
    separator: int  # It has only the first form.

    @classmethod
    def of(cls, codec: Codec, inner: Head) -> Head:
        return cls(inner, codec.special.sep) if codec.has_forms else inner

    def init(self, config: TransformerConfig, key: Array) -> Params:
        keys = jax.random.split(jax.random.fold_in(key, 3), 4)
        widths = {"state": config.width, "token": config.embedding_width or config.width}
        own = {
            name: jax.random.normal(key, (_WIDTH, width)) / (2 * width) ** 0.5
            for key, (name, width) in zip(keys, (widths | {"copied": FORMS}).items(), strict=False)
        }
        bias = jnp.array([0.0] * (GLUED + 2) + [_FIRST_GATE] * 2)  # the cases, the gaps, two gates
        output = 0.05 * jax.random.normal(keys[3], (len(bias), _WIDTH))
        return self.inner.init(config, key) | {_NAME: own | {"output": output, "bias": bias}}

    def predict(self, params: Params, reading: Reading) -> Prediction:
        forms = functools.partial(self._log_probs, reading.config, params)
        found = self.inner.predict(params, reading)
        return found._replace(forms=jax.tree_util.Partial(forms, self._cues(params, reading)))

    def loss(
        self, params: Params, reading: Reading, targets: Padded[Array], carries_loss: Array
    ) -> Loss:
        tokens = targets._replace(ids=token_of(targets.ids))
        loss = self.inner.loss(params, reading, tokens, carries_loss)
        log_probs = self._log_probs(reading.config, params, self._cues(params, reading), tokens.ids)
        is_taught = carries_loss[..., None] & (form_of(targets.ids)[..., None] == jnp.arange(FORMS))
        return loss._replace(total=loss.total - jnp.where(is_taught, log_probs, 0).sum())

    def _cues(self, params: Params, reading: Reading) -> _Cues:
        codes = code_of(reading.sources.ids, reading.source_forms)
        source = codes[:, None].repeat(reading.states.shape[1], axis=1)
        if (scores := self.inner.copy_scores(params, reading)) is None:
            scores = jnp.zeros(source.shape)
        is_real = jnp.arange(source.shape[2]) < reading.sources.lengths[:, None, None]
        of_state = linear(reading.config, reading.states, params[_NAME]["state"])
        return _Cues(of_state, scores, jnp.where(is_real, source, self.separator))

    def _log_probs(
        self, config: TransformerConfig, params: Params, cues: _Cues, tokens: Int[Array, "*slots"]
    ) -> Float[Array, "*slots forms"]:
        own, holds_it = params[_NAME], token_of(cues.source) == tokens[..., None]
        shares = jnp.where(holds_it, row_softmax(jnp.where(holds_it, cues.scores, IMPOSSIBLE)), 0)
        is_of_form = form_of(cues.source)[..., None, :] == jnp.arange(FORMS)[:, None]
        copied = jnp.where(is_of_form, shares[..., None, :], 0).sum(axis=-1)
        token = masked_lm.embedded(config, params, tokens)
        token = normalised(token, jnp.ones(token.shape[-1]), jnp.zeros(token.shape[-1]), 1e-5)
        dense = functools.partial(product, config, "...i,oi->...o")
        hidden = gelu(cues.of_state + dense(token, own["token"]) + dense(copied, own["copied"]))
        outputs = dense(hidden, own["output"]) + own["bias"]
        cases, gaps, gates = jnp.split(outputs, [GLUED, GLUED + 2], axis=-1)
        gates = jnp.where(holds_it.any(axis=-1, keepdims=True), gates, IMPOSSIBLE)
        # Apart, since a word that is copied into quotes keeps its case and loses its space.
        copied = copied.reshape(*tokens.shape, 2, GLUED)
        cases = _mixed(cases, copied.sum(axis=-2), gates[..., :1])
        gaps = _mixed(gaps, copied.sum(axis=-1), gates[..., 1:])
        log_probs = (gaps[..., None] + cases[..., None, :]).reshape(*tokens.shape, FORMS)
        only_first = jnp.where(jnp.arange(FORMS) == 0, 0, IMPOSSIBLE)
        return jnp.where((tokens == self.separator)[..., None], only_first, log_probs)


def _mixed(logits: Array, copied: Array, gate: Array) -> Array:
    """A mixture, so that what training never showed is still copied."""
    mixture = jax.nn.sigmoid(gate) * copied + jax.nn.sigmoid(-gate) * row_softmax(logits)
    return jnp.log(mixture + _TINY)
