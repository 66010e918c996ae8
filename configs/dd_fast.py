"""DailyDialog in the block layout, which generates from a cache, with the best recipe found."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("dd")
    config.model.layout = "block"
    config.placeholders.suffix = 0.5
    config.placeholders.loss_on = "hidden"
    return config
