"""An update teaches a run new rows. To keep what it knew, it trains on the old ones too."""

import collections
import logging

from bison_jax import formats
from bison_jax.config import Config, unset, with_values
from bison_jax.errors import UserError
from bison_jax.tasks import TASKS, load_splits
from bison_jax.tasks.splits import Splits
from bison_jax.training import configs
from bison_jax.training.workdir import identity, place_of

_log = logging.getLogger(__name__)

# An update does not inherit these: the files, the encoder's name and the length of the run.
_KEYS_NOT_INHERITED = (
    "data.name",
    "data.train",
    "data.dev",
    "data.test",
    "data.encoding",
    "data.sheet",
    "model.name",
    "model.revision",
    "train.steps",
    "train.minutes",
    "train.eval_every",
    "train.init_from",
)


def config_for(workdir: str) -> Config:
    """Returns the config for an update of the run in a workdir."""
    values = {"train.update": workdir, "model.pretrained": True, "data.task": "pairs"}
    return with_values(_config_of_pairs(workdir), unset(_KEYS_NOT_INHERITED) | values)


def splits_of(config: Config, rules: formats.RowRules = formats.ROW_RULES) -> Splits:
    """Returns a run's examples. An update has its own, and then all those of the run before it."""
    new = load_splits(config.data, rules)
    if config.train.update is None:
        return new
    old = _old_splits(config.train.update)
    if "test" not in old and config.data.test is None:  # A handful of rows would tell nothing.
        new["train"] += new.pop("test", [])
    corrected = _corrected_sources(old, new)
    _log.info(
        f"The update has {len(new['train'])} new training rows, and {len(old['train'])} old ones. "
        f"It replaces the targets of {len(corrected)} old sources."
    )
    merged = {}
    for split in ("train", "dev", "test"):
        rows = [row._replace(is_new=True) for row in new.get(split, [])]
        for row in old.get(split, []):
            if row.source not in corrected:
                rows.append(row._replace(is_new=False))
        if rows:
            merged[split] = rows
    return merged


def _old_splits(workdir: str) -> Splits:
    config = _config_of_pairs(workdir)
    rules = identity.row_rules_of(place_of(workdir).path)
    try:
        return splits_of(config, rules)
    except UserError as error:
        raise UserError(
            f"The old data of {workdir} is gone or changed, and without it an update would forget "
            f"what the model knew. {error} Put it back; or, to accept that, use "
            f"--config.train.init_from={workdir} in place of --update."
        ) from error


def _config_of_pairs(workdir: str) -> Config:
    config = configs.of_run(workdir)
    if not TASKS[config.data.task].is_of_pairs:
        raise UserError(f"{workdir} is no run on pairs. Use train.init_from in place of --update.")
    return config


def _corrected_sources(old: Splits, new: Splits) -> set[str]:
    """Returns the old sources whose target a new row replaces.

    Where an old source has several targets, a new one is taken as one more.
    """
    new_sources = {row.source for rows in new.values() for row in rows}
    old_targets: dict[str, set[str | None]] = collections.defaultdict(set)
    for rows in old.values():
        for row in rows:
            if row.source in new_sources:
                old_targets[row.source].add(row.target)
    return {source for source, targets in old_targets.items() if len(targets) == 1}
