"""Your own files: set data.train, and train.minutes for the best model in that time."""

from bison_jax import Config


def get_config() -> Config:
    return Config()
