"""bert-base on your own files: set data.train, and data.dev to pick the best model."""

from bison_jax import Config


def get_config() -> Config:
    config = Config()
    config.data.task = "pairs"
    config.model.layout = "block"
    config.placeholders.suffix = 0.5
    config.placeholders.loss_on = "hidden"
    return config
