"""DailyDialog, as in the paper, which gives 25.6 for `precision_4` on test in its Table 3.

Its Table 6 has 23.8, so expect about those. This run has not been repeated here: it wants an
accelerator, and `--dry_run` gives its hours on yours. On a CPU, take `dd_best`.
"""

from bison_jax import Config


def get_config() -> Config:
    config = Config()
    config.model.name = "google-bert/bert-base-uncased"
    config.data.task = "dailydialog"
    config.data.max_source_length = 410
    config.data.max_target_length = 100
    config.train.epochs = 40
    config.train.learning_rate = 1e-4
    config.train.batch_size = 15

    # The paper's method, in place of the recipe of `pairs`.
    config.model.layout = "full"
    config.model.block_size = 8  # for those who switch to the block layout
    config.model.pointer = False
    config.model.vocabulary = "all"
    config.model.dropout = None  # the backbone's
    config.data.exact_text = False
    config.placeholders.strategy = "gaussian"
    config.placeholders.loss_on = "all"
    config.placeholders.suffix = 0.0
    return config
