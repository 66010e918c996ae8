"""The 2-layer BERT solves Sudoku in any order. data.size and data.clues say which puzzles."""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("pairs")
    config.data.task = "sudoku"
    config.data.about = "It solves Sudoku. Give a line for each row, with a dot for each blank."
    config.model.name = "google/bert_uncased_L-2_H-128_A-2"
    config.model.layout = "any"
    config.model.pointer = False
    config.placeholders.suffix = 0.0
    config.train.minutes = 3
    config.train.batch_size = 32
    config.decode.strategy = "highest_probability"
    return config
