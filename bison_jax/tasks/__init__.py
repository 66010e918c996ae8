"""A module for each data set: its reading, its splits and its choice of scores. No JAX here."""

from bison_jax.config import DataConfig
from bison_jax.errors import UserError
from bison_jax.tasks import dailydialog, demo, pairs, sharc, splits, tfds

TASKS = {
    "sharc": sharc.TASK,
    "dailydialog": dailydialog.TASK,
    "pairs": pairs.TASK,
    "tfds": tfds.TASK,
    "demo": demo.TASK,
    "demo_dialogue": demo.DIALOGUE_TASK,
}


def load_splits(data: DataConfig) -> splits.Splits:
    if data.every_turn and data.task != "dailydialog":
        raise UserError("data.every_turn applies only to data.task=dailydialog. Unset it.")
    if data.name is not None and data.task != "tfds":
        raise UserError("data.name applies only to data.task=tfds. Name a file with data.train.")
    return splits.usable(TASKS[data.task].splits(data), data)
