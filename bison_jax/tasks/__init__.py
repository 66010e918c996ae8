"""A task says how a data set is read, split and scored. This package needs no JAX."""

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.errors import UserError
from bison_jax.tasks import dailydialog, demo, empty_targets, pairs, sharc, splits, sudoku, tfds
from bison_jax.tasks.base import Task

TASKS = {
    "sharc": sharc.TASK,
    "sharc_fields": sharc.FIELDS_TASK,
    "dailydialog": dailydialog.TASK,
    "pairs": pairs.TASK,
    "tfds": tfds.TASK,
    "sudoku": sudoku.TASK,
    "demo": demo.TASK,
    "demo_dialogue": demo.DIALOGUE_TASK,
}


def as_read_by(model_task: str, task: Task) -> Task:
    """Returns the task that writes a data set's sources as a model was trained to read them."""
    trained_on = TASKS[model_task]
    if trained_on.title == task.title and task.has_own_ids:
        return trained_on
    return task


def load_splits(data: DataConfig, rules: formats.RowRules = formats.ROW_RULES) -> splits.Splits:
    """Reads the train, dev and test examples that a config asks for."""
    task = TASKS[data.task]
    if data.every_turn and data.task != "dailydialog":
        raise UserError("data.every_turn applies only to data.task=dailydialog. Unset it.")
    if data.made_rows and task.title != sharc.TASK.title:
        raise UserError("data.made_rows applies only to ShARC. Set it to 0.")
    if data.name is not None and data.task != "tfds":
        raise UserError("data.name applies only to data.task=tfds. Name a file with data.train.")
    if data.task == "tfds":
        examples = tfds.splits(data, rules)
    elif data.task == "pairs":
        examples = pairs.splits(data, rules)
    else:
        examples = task.splits(data)
    examples["train"] = empty_targets.to_learn_from(examples["train"], data.keep_empty_targets)
    if task.is_of_pairs:
        examples = splits.with_held_out(examples, data, rules)
    return splits.usable(examples, data)
