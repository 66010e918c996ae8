"""ShARC beyond the paper: fields, a decision head, the pointer and made rows."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("pairs")
    config.data.task = "sharc_fields"
    config.data.exact_text = False
    config.data.max_source_length = 384
    config.data.max_target_length = 40
    config.data.made_rows = 3
    config.model.name = "cross-encoder/nli-MiniLM2-L6-H768"
    config.model.layout = "block"
    config.model.decisions = "Yes,No,Irrelevant"
    config.train.epochs = 1
    config.train.batch_size = 16
    config.train.learning_rate = 1e-4
    return config
