"""GPT-2, fine-tuned on `<|endoftext|> source <|endoftext|> target <|endoftext|>`."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from etils import epath

from bison_jax.baselines.causal import Causal, run, source_inputs
from bison_jax.baselines.transformer import Stack
from bison_jax.models import weights
from bison_jax.models.layers import Cache, Params, TransformerConfig
from bison_jax.models.weights import PROJECTIONS, Naming, Tensors

NAME = "openai-community/gpt2"
# What `Stack` computes. A config that leaves one of these out means the value given here.
REQUIRED = {
    "model_type": "gpt2",
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "tie_word_embeddings": True,
}


def gpt2_config(
    description: dict[str, Any], dtype: str, dropout: float | None
) -> TransformerConfig:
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
        dropout=get("resid_pdrop", 0.1) if dropout is None else dropout,
        attention_dropout=get("attn_pdrop", 0.1) if dropout is None else dropout,
        family="gpt2",
        dtype=dtype,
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


@dataclass(frozen=True)
class Gpt2(Causal):
    naming: ClassVar = Naming(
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

    @property
    def decoder(self) -> Stack:
        return Stack(self.config, is_gpt2=True)

    def init_params(self, key: jax.Array) -> Params:
        return {"decoder": self.decoder.random_params(key)}

    def pretrained_params(self, folder: epath.Path) -> Params:
        return weights.load(
            jax.eval_shape(self.init_params, jax.random.key(0)), self.naming, folder
        )

    def source_cache(
        self, params: Params, ids: jax.Array, lengths: jax.Array, key: jax.Array | None = None
    ) -> Cache:
        positions, _ = source_inputs(ids, lengths)
        is_earlier = jnp.tri(ids.shape[1], dtype=bool)[None]  # which also hides the padding
        return run(self.decoder, params["decoder"], key, ids, positions, is_earlier)[1]

    def saved_description(self, description: dict[str, Any]) -> dict[str, Any]:
        return description | {"architectures": ["GPT2LMHeadModel"]}
