"""bert-base on your own files: set data.train, and data.dev to pick the best model."""

from bison_jax import Config


def get_config() -> Config:
    config = Config()
    config.data.task = "pairs"
    config.data.exact_text = True
    config.model.layout = "block"
    config.model.block_size = 1
    config.model.pointer = True
    config.model.vocabulary = "targets"
    config.model.dropout = 0.0
    config.train.batch_size = 16
    config.train.learning_rate = None
    config.train.select = "chrf"  # It sees case and accents, in any script.
    config.placeholders.strategy = "auto"
    # These two matter only with larger blocks, or in the full layout.
    config.placeholders.suffix = 0.5
    config.placeholders.loss_on = "hidden"
    return config
