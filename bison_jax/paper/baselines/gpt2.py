"""GPT-2, fine-tuned on `<|endoftext|> source <|endoftext|> target <|endoftext|>`."""

import re
from typing import Self

import jax.numpy as jnp
from etils import epath
from jax import Array

from bison_jax.config import ModelConfig
from bison_jax.data.batches import Padded
from bison_jax.method.sequence import source_tokens
from bison_jax.models import backbone, weights
from bison_jax.models.families.base import Description
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.models.weights import PROJECTIONS, Naming, Tensors
from bison_jax.paper.baselines.causal import CausalTransformer
from bison_jax.paper.baselines.transformer import Stack
from bison_jax.text.tokenizer import Tokenizer

# What `Stack` computes. A config that leaves one of these out means the value given here.
_REQUIRED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def _read_config(description: Description) -> TransformerConfig:
    get = description.get
    return TransformerConfig(
        vocab_size=get("vocab_size", 50257),
        width=get("n_embd", 768),
        layers=get("n_layer", 12),
        heads=get("n_head", 12),
        mlp_width=get("n_inner") or 4 * get("n_embd", 768),
        positions=get("n_positions", 1024),
        segments=0,
        norm_epsilon=get("layer_norm_epsilon", 1e-5),
        dropout=get("resid_pdrop", 0.1),
        attention_dropout=get("attn_pdrop", 0.1),
        family="gpt2",
    )


def _transposed(tensors: Tensors) -> Tensors:
    """GPT-2's dense layers are [in, out]."""
    return {name: x.T if re.search(r"\.c_\w+\.", name) else x for name, x in tensors.items()}


def _unpack(tensors: Tensors) -> Tensors:
    tensors = _transposed({name.removeprefix("transformer."): x for name, x in tensors.items()})
    return weights.split_projections("c_attn", tensors)


def _pack(tensors: Tensors) -> Tensors:
    tensors = weights.join_projections("c_attn", tensors)
    return {f"transformer.{name}": x for name, x in _transposed(tensors).items()}


class Gpt2(CausalTransformer):
    usual_backbone = "openai-community/gpt2"
    has_own_layers = False
    naming = Naming(
        modules={
            "decoder.words": "wte",
            "decoder.positions": "wpe",
            "decoder.layer_{}.attention_norm": "h.{}.ln_1",
            **{f"decoder.layer_{{}}.attention.{p}": f"h.{{}}.attn.{p}" for p in PROJECTIONS},
            "decoder.layer_{}.attention.output": "h.{}.attn.c_proj",
            "decoder.layer_{}.mlp_norm": "h.{}.ln_2",
            "decoder.layer_{}.expand": "h.{}.mlp.c_fc",
            "decoder.layer_{}.contract": "h.{}.mlp.c_proj",
            "decoder.norm": "ln_f",
        },
        tied={"lm_head.weight": "wte.weight"},
        unused=r"h\.\d+\.attn\.(masked_)?bias",  # the causal mask
        unpack=_unpack,
        pack=_pack,
    )

    @classmethod
    def read(cls, folder: epath.Path, model: ModelConfig) -> Self:
        description = backbone.read_config(folder)
        backbone.require(folder, description, _REQUIRED, f"Use a model like {cls.usual_backbone}.")
        return cls(_read_config(description), description=description)

    def tokenizer(self, folder: epath.Path) -> Tokenizer:
        return Tokenizer(folder, "GPT2Tokenizer", has_only_eos=True)

    @property
    def decoder(self) -> Stack:
        return Stack(self.config, is_gpt2=True)

    def init_params(self, key: Array) -> Params:
        return {"decoder": self.decoder.random_params(key)}

    def saved_description(self) -> Description:
        return self.description | {"architectures": ["GPT2LMHeadModel"]}

    def source_cache(self, params: Params, sources: Padded, key: Array | None = None) -> Cache:
        is_earlier = jnp.tri(sources.ids.shape[1], dtype=bool)[None]  # which also hides the padding
        tokens = source_tokens(sources)._replace(mask=is_earlier)
        return self.decoder.run(params["decoder"], tokens, key=key)[1]
