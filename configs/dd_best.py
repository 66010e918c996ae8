"""DailyDialog beyond the paper: the 2-layer BERT in one stream, for many epochs.

Expect about 26 for `precision_4` on test. It needs no accelerator. That score is mostly recall of
training dialogues that recur there, often with small changes, which `source_dropout` prepares for.
"""

import bison_jax


def get_config() -> bison_jax.Config:
    config = bison_jax.get_config("pairs")
    config.data.task = "dailydialog"
    config.data.exact_text = False
    config.data.max_source_length = 40
    config.data.max_target_length = 100
    config.data.source_dropout = 0.15
    config.model.name = "google/bert_uncased_L-2_H-128_A-2"
    config.model.pointer = False
    config.train.freeze_rare = False
    config.train.batch_size = 64
    config.train.learning_rate = 3e-3
    config.train.epochs = 60
    config.train.eval_every = 3480  # twenty epochs
    return config
