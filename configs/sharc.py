"""ShARC, as in the paper."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("dd")  # for the paper's method
    config.data.task = "sharc"
    config.data.max_source_length = 350
    config.data.max_target_length = 50
    config.train.epochs = 20
    config.train.learning_rate = 3e-5
    config.train.batch_size = 15
    return config
