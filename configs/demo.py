"""The 2-layer BERT on a synthetic task in ShARC's shape: a few minutes on a laptop."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("sharc")
    config.model.name = "google/bert_uncased_L-2_H-128_A-2"
    config.model.dropout = 0.0
    config.data.task = "demo"
    config.data.about = (
        "It reads a rule with two conditions, and asks you about each until it can answer your "
        "question. It has learnt only a few made-up benefits and conditions."
    )
    config.data.max_source_length = 48
    config.data.max_target_length = 10
    config.train.epochs = 2
    config.train.batch_size = 32
    config.train.learning_rate = 1e-3
    config.decode.show = 4
    return config
