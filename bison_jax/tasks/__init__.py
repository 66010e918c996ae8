"""A module for each data set: its reading, its splits and its choice of scores. No JAX here."""

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.errors import UserError
from bison_jax.tasks import dailydialog, demo, pairs, sharc, splits, tfds
from bison_jax.tasks.base import Task

TASKS = {
    "sharc": sharc.TASK,
    "sharc_fields": sharc.FIELDS_TASK,
    "dailydialog": dailydialog.TASK,
    "pairs": pairs.TASK,
    "tfds": tfds.TASK,
    "demo": demo.TASK,
    "demo_dialogue": demo.DIALOGUE_TASK,
}


def as_read_by(model_task: str, task: Task) -> Task:
    """A data set's sources are to be written as the model was trained to read them."""
    return TASKS[model_task] if TASKS[model_task].title == task.title and task.has_own_ids else task


def load_splits(data: DataConfig, split_version: int = formats.VERSION) -> splits.Splits:
    if data.every_turn and data.task != "dailydialog":
        raise UserError("data.every_turn applies only to data.task=dailydialog. Unset it.")
    if data.made_rows and TASKS[data.task].title != sharc.TASK.title:
        raise UserError("data.made_rows applies only to ShARC. Set it to 0.")
    if data.name is not None and data.task != "tfds":
        raise UserError("data.name applies only to data.task=tfds. Name a file with data.train.")
    task = TASKS[data.task]
    found = tfds.splits(data, split_version) if data.task == "tfds" else task.splits(data)
    if task.is_of_pairs:
        found = splits.with_held_out(found, data, split_version)
    return splits.usable(found, data)
