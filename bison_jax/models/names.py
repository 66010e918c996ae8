"""What the encoders' checkpoints call their tensors."""

import functools

from bison_jax.models.weights import PROJECTIONS, Naming, join_projections, split_projections

ENCODERS = (
    "What works is BERT, RoBERTa, XLM-R and ModernBERT, each with its masked-LM head, as in "
    "google-bert/bert-base-cased, FacebookAI/roberta-base, FacebookAI/xlm-roberta-base and "
    "answerdotai/ModernBERT-base."
)


def _like_bert(body: str, head: str, transform: str, norm: str) -> Naming:
    layer = f"{body}.encoder.layer.{{}}"
    return Naming(
        modules={
            "words": f"{body}.embeddings.word_embeddings",
            "positions": f"{body}.embeddings.position_embeddings",
            "segments": f"{body}.embeddings.token_type_embeddings",
            "norm": f"{body}.embeddings.LayerNorm",
            **{f"layer_{{}}.attention.{p}": f"{layer}.attention.self.{p}" for p in PROJECTIONS},
            "layer_{}.attention.output": f"{layer}.attention.output.dense",
            "layer_{}.attention_norm": f"{layer}.attention.output.LayerNorm",
            "layer_{}.expand": f"{layer}.intermediate.dense",
            "layer_{}.contract": f"{layer}.output.dense",
            "layer_{}.mlp_norm": f"{layer}.output.LayerNorm",
            "head.transform": f"{head}.{transform}",
            "head.norm": f"{head}.{norm}",
            "head": head,
        },
        tied={
            f"{head}.decoder.weight": f"{body}.embeddings.word_embeddings.weight",
            f"{head}.decoder.bias": f"{head}.bias",
        },
        # Next-sentence prediction and index buffers.
        unused=rf"{body}\.pooler\..*|cls\.seq_relationship\..*|{body}\.embeddings\.\w+_ids",
        advice=ENCODERS,
    )


BERT = _like_bert("bert", "cls.predictions", "transform.dense", "transform.LayerNorm")
ROBERTA = _like_bert("roberta", "lm_head", "dense", "layer_norm")
MODERNBERT = Naming(
    modules={
        "words": "model.embeddings.tok_embeddings",
        "norm": "model.embeddings.norm",
        "layer_{}.attention_norm": "model.layers.{}.attn_norm",
        **{f"layer_{{}}.attention.{p}": f"model.layers.{{}}.attn.{p}" for p in PROJECTIONS},
        "layer_{}.attention.output": "model.layers.{}.attn.Wo",
        "layer_{}.mlp_norm": "model.layers.{}.mlp_norm",
        "layer_{}.expand": "model.layers.{}.mlp.Wi",
        "layer_{}.contract": "model.layers.{}.mlp.Wo",
        "final_norm": "model.final_norm",
        "head.transform": "head.dense",
        "head.norm": "head.norm",
        "head": "decoder",
    },
    tied={"decoder.weight": "model.embeddings.tok_embeddings.weight"},
    unpack=functools.partial(split_projections, "Wqkv"),
    pack=functools.partial(join_projections, "Wqkv"),
    advice=ENCODERS,
)
