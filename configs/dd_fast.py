"""DailyDialog in the block layout, which generates from a cache. Otherwise as in the paper."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("dd")
    config.model.layout = "block"
    return config
