"""This baseline fine-tunes GPT-2 on `<|endoftext|> source <|endoftext|> target <|endoftext|>`."""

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
from bison_jax.models.tensor_files import Tensors
from bison_jax.models.weights import Naming
from bison_jax.paper.baselines.causal import CausalTransformer
from bison_jax.paper.baselines.transformer import Stack
from bison_jax.text.tokenizer import Tokenizer

# `Stack` supports only these values. A config.json that leaves a key out means the value here.
_REQUIRED_VALUES = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def _read_config(description: Description) -> TransformerConfig:
    width = description.get("n_embd", 768)
    return TransformerConfig(
        vocab_size=description.get("vocab_size", 50257),
        width=width,
        layers=description.get("n_layer", 12),
        heads=description.get("n_head", 12),
        mlp_width=description.get("n_inner") or 4 * width,
        positions=description.get("n_positions", 1024),
        segments=0,
        norm_epsilon=description.get("layer_norm_epsilon", 1e-5),
        dropout=description.get("resid_pdrop", 0.1),
        attention_dropout=description.get("attn_pdrop", 0.1),
        family="gpt2",
    )


def _transpose_dense_layers(tensors: Tensors) -> Tensors:
    """Converts between GPT-2's [in, out] and our [out, in]. Its dense layers are named c_*."""
    return {name: x.T if re.search(r"\.c_\w+\.", name) else x for name, x in tensors.items()}


def _unpack(tensors: Tensors) -> Tensors:
    tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
    tensors = _transpose_dense_layers(tensors)
    return weights.split_projections("c_attn", tensors)


def _pack(tensors: Tensors) -> Tensors:
    tensors = weights.join_projections("c_attn", tensors)
    tensors = _transpose_dense_layers(tensors)
    return {f"transformer.{name}": x for name, x in tensors.items()}


class Gpt2(CausalTransformer):
    """Reads the source and writes the target with one decoder. It is saved as a GPT-2."""

    usual_backbone = "openai-community/gpt2"
    has_own_layers = False
    naming = Naming(
        modules={
            "decoder.words": "wte",
            "decoder.positions": "wpe",
            "decoder.layer_{}.attention_norm": "h.{}.ln_1",
            # The checkpoint has these three in one module, c_attn, which `_unpack` splits.
            "decoder.layer_{}.attention.query": "h.{}.attn.query",
            "decoder.layer_{}.attention.key": "h.{}.attn.key",
            "decoder.layer_{}.attention.value": "h.{}.attn.value",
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
        description = backbone.read_config_json(folder)
        advice = f"Use a model like {cls.usual_backbone}."
        backbone.require_values(folder, description, _REQUIRED_VALUES, advice)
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

    def source_cache(
        self, params: Params, sources: Padded, dropout_key: Array | None = None
    ) -> Cache:
        # The padding comes last, so the causal mask hides it too.
        causal_mask = jnp.tri(sources.ids.shape[1], dtype=bool)[None]
        tokens = source_tokens(sources)._replace(mask=causal_mask)
        _, cache = self.decoder.run(params["decoder"], tokens, dropout_key=dropout_key)
        return cache
