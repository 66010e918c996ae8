"""DailyDialog, as in the paper."""

from bison_jax import Config


def get_config() -> Config:
    config = Config()
    config.data.task = "dailydialog"
    config.data.max_source_length = 410
    config.data.max_target_length = 100
    config.train.epochs = 40
    config.train.learning_rate = 1e-4
    config.train.batch_size = 15
    return config
