"""An update teaches a run new rows. To keep what it knew, it trains on the old ones too."""

import collections
import logging

from bison_jax import formats
from bison_jax.config import Config, unset, with_values
from bison_jax.errors import UserError
from bison_jax.runtime import hosts
from bison_jax.tasks import TASKS, load_splits
from bison_jax.tasks.splits import Splits
from bison_jax.training import configs
from bison_jax.training.workdir import identity, place_of

_log = logging.getLogger(__name__)
_NOT_KEPT = (
    *(f"data.{name}" for name in ("name", "train", "dev", "test", "encoding", "sheet")),
    *(f"model.{name}" for name in ("name", "revision")),
    *(f"train.{name}" for name in ("steps", "minutes", "eval_every", "init_from")),
)


def config_for(workdir: str) -> Config:
    """That of the run there, but for its files and its length."""
    values = {"train.update": workdir, "model.pretrained": True, "data.task": "pairs"}
    return with_values(_of_pairs(workdir), unset(_NOT_KEPT) | values)


def splits_of(config: Config, version: int = formats.VERSION) -> Splits:
    """A run's examples. Those of an update are its own, and then all of the run before it."""
    own = load_splits(config.data, version)
    if (workdir := config.train.update) is None:
        return own
    earlier, begun = _of_pairs(workdir), hosts.on_first(identity.begun_in)(place_of(workdir).path)
    try:
        old = splits_of(earlier, begun.version)
    except UserError as error:
        raise UserError(
            f"The old data of {workdir} is gone or changed, and without it an update would forget "
            f"what the model knew. {error} Put it back; or, to accept that, use "
            f"--config.train.init_from={workdir} in place of --update."
        ) from error
    if "test" not in old and config.data.test is None:  # A handful of rows would tell nothing.
        own["train"] += own.pop("test", [])
    corrected = _corrected(old, own)
    _log.info(
        f"The update has {len(own['train'])} new training rows, and {len(old['train'])} old ones. "
        f"It replaces the targets of {len(corrected)} old sources."
    )
    merged = {
        split: [row._replace(is_new=True) for row in own.get(split, [])]
        + [row._replace(is_new=False) for row in old.get(split, []) if row.source not in corrected]
        for split in ("train", "dev", "test")
    }
    return {split: rows for split, rows in merged.items() if rows}


def _of_pairs(workdir: str) -> Config:
    config = configs.of_run(workdir)
    if not TASKS[config.data.task].is_of_pairs:
        raise UserError(f"{workdir} is no run on pairs. Use train.init_from in place of --update.")
    return config


def _corrected(old: Splits, new: Splits) -> set[str]:
    """Where an old source has several targets, a new one is taken as one more."""
    targets = collections.defaultdict[str, set[str | None]](set)
    sources = {row.source for rows in new.values() for row in rows}
    for row in (row for rows in old.values() for row in rows if row.source in sources):
        targets[row.source].add(row.target)
    return {source for source, known in targets.items() if len(known) == 1}
