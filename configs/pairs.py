"""bert-base on your own files: set data.train, and data.dev to pick the best model."""

from bison_jax import Config


def get_config() -> Config:
    return Config()
