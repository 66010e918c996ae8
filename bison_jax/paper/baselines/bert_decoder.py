"""The paper's E&D+B is the Transformer's decoder after a frozen BERT."""

from etils import epath
from jax import Array

from bison_jax.models import backbone, masked_lm
from bison_jax.models.layers import Params, Tokens
from bison_jax.paper.baselines.encoder_decoder import EncoderDecoder


class BertDecoder(EncoderDecoder):
    """Takes the backbone as its encoder, whose parameters stand under "frozen" and never train."""

    is_pretrained = True
    frozen = ("frozen",)

    def pretrained_params(self, folder: epath.Path) -> Params:
        bert_params = backbone.load_params(self.config, folder)
        return {"frozen": _without_head(bert_params)}

    def _init_encoder_params(self, key: Array) -> Params:
        bert_params = masked_lm.init_params(self.config, key)
        return {"frozen": _without_head(bert_params)}

    def _encode(self, params: Params, tokens: Tokens, dropout_key: Array | None) -> Array:
        # The frozen encoder runs without dropout.
        states, _ = masked_lm.encode(self.config, params["frozen"], tokens)
        return states


def _without_head(bert_params: Params) -> Params:
    return {name: part for name, part in bert_params.items() if name != "head"}
