"""An update teaches a run new rows. To keep what it knew, it trains on the old ones too."""

import os
import shlex
from dataclasses import replace

from etils import epath

from bison_jax import formats
from bison_jax.config import Config, unset, values_of, with_values
from bison_jax.errors import UserError
from bison_jax.runtime import storage
from bison_jax.tasks import TASKS, load_splits
from bison_jax.tasks.folds import pooled
from bison_jax.tasks.splits import Splits, fingerprint, paths, with_held_out
from bison_jax.training import configs, corrections
from bison_jax.training.workdir import identity, kept_rows, place_of

_UPDATE_SUFFIX = "-update-"  # stands before an update's number, in the name of its workdir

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
_KEYS_OF_THE_ENCODER = ("model.name", "model.revision", "model.pretrained")


def config_for(workdir: str) -> Config:
    """Returns the config for an update of the run in a workdir."""
    values = {"train.update": workdir, "model.pretrained": True, "data.task": "pairs"}
    old = _config_of_pairs(workdir)
    if identity.has_folds(place_of(workdir).path):  # The update trains anew, from the same start.
        values |= {key: values_of(old)[key] for key in _KEYS_OF_THE_ENCODER}
    return with_values(old, unset(_KEYS_NOT_INHERITED) | values)


def next_workdir(workdir: str) -> str:
    """Returns a workdir for an update: runs/a gives runs/a-update-1, and that runs/a-update-2."""
    stem, number = _stem_and_number(workdir)
    return f"{stem}{_UPDATE_SUFFIX}{number + 1}"


def apart_from(parent: str, workdir: str) -> str:
    """Returns the workdir, or the next one if the parent is there or is named after it."""
    stem, _ = _stem_and_number(parent)
    return next_workdir(parent) if _real_path(stem) == _real_path(workdir) else workdir


def _stem_and_number(workdir: str) -> tuple[str, int]:
    name = workdir.rstrip("/" + os.sep)
    if os.path.basename(name) in (os.curdir, os.pardir):
        name = os.path.abspath(name)
    stem, _, number = name.rpartition(_UPDATE_SUFFIX)
    if stem and number.isdecimal():
        return stem, int(number)
    return name, 0


def splits_for(workdir: epath.Path, config: Config, may_use_kept_rows: bool) -> Splits:
    """Returns the examples of a run that begins or resumes in this workdir.

    Kept rows stand in only for the very files that the run there named. Other files are read, so
    that a run on other examples is refused.
    """
    if may_use_kept_rows and paths(config.data) == paths(configs.of_run(os.fspath(workdir)).data):
        kept = _kept_rows(workdir)
        if kept:
            return kept
    parent = config.train.update
    if parent and _real_path(parent) == _real_path(os.fspath(workdir)):
        raise UserError(
            f"An update needs a workdir of its own, and {parent} is the run that it updates. "
            f"Add --workdir {shlex.quote(next_workdir(parent))}"
        )
    return splits_of(config, identity.row_rules_of(workdir))


def splits_of(config: Config, rules: formats.RowRules = formats.ROW_RULES) -> Splits:
    """Reads a run's examples. An update has its own, and then all those of the run before it."""
    parent = config.train.update
    if parent is None:
        return load_splits(config.data, rules)
    return _added_to(_old_splits(parent, rules), config, rules)


def _added_to(old: Splits, config: Config, rules: formats.RowRules) -> Splits:
    assert config.train.update
    if not identity.has_folds(place_of(config.train.update).path):
        return corrections.added_to(old, config.data, rules)
    # The new model has seen no row yet, so all are split as if they were one file.
    merged = corrections.added_to(pooled(old), replace(config.data, eval_limit=0), rules)
    others, corrected = corrections.apart_from_corrections(merged["train"], old)
    if not others:
        return merged
    splits = with_held_out(merged | {"train": others}, config.data, rules)
    return splits | {"train": corrected + splits["train"]}


def _old_splits(parent: str, rules: formats.RowRules) -> Splits:
    """Returns exactly the rows that the run in a workdir had."""
    config = _config_of_pairs(parent)
    workdir = place_of(parent).path
    kept = _kept_rows(workdir)
    if kept:
        return kept
    try:
        old = _read_again(config, parent, children=())
        if rules.checks_old_rows and fingerprint(old) != identity.data_fingerprint_of(workdir):
            files = ", ".join(path for path in paths(config.data).values() if path)
            if config.train.update:
                files += f", or those of {config.train.update},"
            raise UserError(f"The rows of {files or config.data.name} are not those that it had.")
    except UserError as error:
        raise UserError(
            f"The old data of {parent} is gone or changed, and without it an update would forget "
            f"what the model knew. {error} Put it back; or, to accept that, use "
            f"--config.train.init_from={parent} in place of --update."
        ) from error
    return old


def _kept_rows(workdir: epath.Path) -> Splits:
    """Returns the rows that a workdir keeps, or none unless they are those that its run had."""
    kept = kept_rows.read(workdir)
    return kept if fingerprint(kept) == identity.data_fingerprint_of(workdir) else {}


def _read_again(config: Config, workdir: str, children: tuple[str, ...]) -> Splits:
    """Reads the files of a run that has kept no rows, and those of the runs before it.

    `children` has the real paths of the updates that have led here.
    """
    rules = identity.row_rules_of(place_of(workdir).path)
    parent = config.train.update
    if parent is None:
        return load_splits(config.data, rules)
    children = (*children, _real_path(workdir))
    if _real_path(parent) in children:
        raise UserError(f"The run that {workdir} updated is no longer at {parent}.")
    old = _kept_rows(place_of(parent).path) or _read_again(
        _config_of_pairs(parent), parent, children
    )
    return _added_to(old, config, rules)


def _real_path(workdir: str) -> str:
    path = place_of(workdir).path
    return os.fspath(path) if storage.is_remote(path) else os.path.realpath(path)


def _config_of_pairs(workdir: str) -> Config:
    config = configs.of_run(workdir)
    if not TASKS[config.data.task].is_of_pairs:
        raise UserError(f"{workdir} is no run on pairs. Use train.init_from in place of --update.")
    return config
