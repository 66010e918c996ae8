"""What the encoders' checkpoints call their tensors."""

from bison_jax.models.weights import Naming

BERT = Naming(
    modules={
        "words": "bert.embeddings.word_embeddings",
        "positions": "bert.embeddings.position_embeddings",
        "segments": "bert.embeddings.token_type_embeddings",
        "norm": "bert.embeddings.LayerNorm",
        "layer_{}.attention.query": "bert.encoder.layer.{}.attention.self.query",
        "layer_{}.attention.key": "bert.encoder.layer.{}.attention.self.key",
        "layer_{}.attention.value": "bert.encoder.layer.{}.attention.self.value",
        "layer_{}.attention.output": "bert.encoder.layer.{}.attention.output.dense",
        "layer_{}.attention_norm": "bert.encoder.layer.{}.attention.output.LayerNorm",
        "layer_{}.expand": "bert.encoder.layer.{}.intermediate.dense",
        "layer_{}.contract": "bert.encoder.layer.{}.output.dense",
        "layer_{}.mlp_norm": "bert.encoder.layer.{}.output.LayerNorm",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
        "head": "cls.predictions",
    },
    tied={
        "cls.predictions.decoder.weight": "bert.embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    },
    # Next-sentence prediction and index buffers.
    unused=r"bert\.pooler\..*|cls\.seq_relationship\..*|bert\.embeddings\.\w+_ids",
)
