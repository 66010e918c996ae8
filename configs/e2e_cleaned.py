"""This set from TensorFlow Datasets puts facts about a restaurant into a sentence."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("pairs")
    config.data.task = "tfds"
    config.data.name = "e2e_cleaned"
    config.data.source = "input_text"
    config.data.target = "target_text"
    config.train.epochs = 3
    return config
