"""The Transformer's decoder after a frozen BERT (the paper's E&D+B)."""

from etils import epath
from jax import Array

from bison_jax.models import backbone, masked_lm
from bison_jax.models.layers import Params, Tokens
from bison_jax.paper.baselines.encoder_decoder import EncoderDecoder


class BertDecoder(EncoderDecoder):
    is_pretrained = True
    frozen = ("frozen",)

    def pretrained_params(self, folder: epath.Path) -> Params:
        return _without_head(backbone.load_params(self.config, folder))

    def _encoder_params(self, key: Array) -> Params:
        return _without_head(masked_lm.init_params(self.config, key))

    def _encode(self, params: Params, tokens: Tokens, key: Array | None) -> Array:
        return masked_lm.encode(self.config, params["frozen"], tokens)[0]


def _without_head(bert: Params) -> Params:
    return {"frozen": {name: value for name, value in bert.items() if name != "head"}}
