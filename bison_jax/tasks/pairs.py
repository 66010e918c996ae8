"""This task reads a user's own files of sources and targets."""

from dataclasses import replace

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.data import pairs
from bison_jax.data.examples import ReadRequest, chat_parts_of
from bison_jax.errors import UserError
from bison_jax.scoring import bleu
from bison_jax.tasks.base import Task
from bison_jax.tasks.splits import Splits, paths


def splits(data: DataConfig, rules: formats.RowRules = formats.ROW_RULES) -> Splits:
    if data.train is None:
        raise UserError("data.train is not set. Name your file: --config.data.train=FILE.")
    request = ReadRequest(
        source=data.source,
        encoding=data.encoding,
        sheet=data.sheet,
        chat=None if rules.joins_whole_chats else data.chat,
        rules=rules,
    ).with_targets(data.target, data.fields, data.lists)
    examples = {}
    for split, path in paths(data).items():
        if path is not None:
            examples[split] = list(pairs.read(path, replace(request, split=split)))
            if not rules.joins_whole_chats:  # The training rows decide for the other files too.
                request = replace(request, chat=data.chat or chat_parts_of(examples["train"]))
    return examples


TASK = Task(
    title="pairs",
    read=pairs.read,
    splits=splits,
    metrics=bleu.pairs_scores,
    tally=bleu.pairs_tally,
    selection="chrf",  # It sees case and accents, in any script.
    is_of_pairs=True,
    close_cut_targets=False,
    several_references=True,
    writes_unknown=False,
)
