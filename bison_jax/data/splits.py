"""The train, dev and test examples that a config asks for."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable

from bison_jax.config import DataConfig
from bison_jax.data import dailydialog, demo, pairs, sharc
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

Splits = dict[str, list[Example]]  # "train", and "dev" and "test" where they exist


def load(data: DataConfig, task_splits: Callable[[DataConfig], Splits]) -> Splits:
    """The task's splits, without the training rows that have nothing to teach."""
    if data.every_turn and data.task != "dailydialog":
        raise UserError("data.every_turn applies only to data.task=dailydialog. Unset it.")
    splits = task_splits(data)
    usable = [row for row in splits["train"] if row.target and row.target.strip()]
    if skipped := len(splits["train"]) - len(usable):
        _log.warning("Skipped %d training rows without a target.", skipped)
    splits["train"] = usable
    for split, rows in splits.items():
        if not rows:
            path = getattr(data, split) or "The file"
            raise UserError(f"{path} has no usable {split} examples. Check data.{split}.")
        if empty := sum(not row.source.strip() for row in rows):
            _log.warning("%d of the %d %s rows have an empty source.", empty, len(rows), split)
    for first, second in itertools.combinations(splits, 2):
        if splits[first] == splits[second]:
            _log.warning("data.%s and data.%s hold the same examples.", first, second)
    return splits


def fingerprint(splits: Splits) -> dict[str, str]:
    """A hash of each split's texts: the same wherever the files lie and however they are packed."""
    hashes = {}
    for split, rows in splits.items():
        digest = hashlib.sha256()
        for row in rows:
            digest.update(json.dumps([row.source, row.target]).encode())
        hashes[split] = digest.hexdigest()
    return hashes


def of_pairs(data: DataConfig) -> Splits:
    if data.train is None:
        raise UserError("data.train is not set. Name your file: --config.data.train=FILE.")
    return {
        split: list(pairs.read(path, Request(split, data.source, data.target)))
        for split, path in _paths(data).items()
        if path is not None
    }


def of_dailydialog(data: DataConfig) -> Splits:
    splits = {}
    for split, path in _paths(data).items():
        request = Request(split, every_turn=data.every_turn and split == "train")
        splits[split] = list(dailydialog.read(path or dailydialog.locate(split), request))
    return splits


def of_sharc(data: DataConfig) -> Splits:
    train_path = data.train or sharc.locate("train")
    if data.dev is None:
        train, dev = sharc.hold_out(train_path, data.seed)
        splits = {"train": train, "dev": dev} if dev else {"train": train}
    else:
        paths = {"train": train_path, "dev": data.dev}
        splits = {split: list(sharc.read(path, Request(split))) for split, path in paths.items()}
    return splits | {"test": list(sharc.read(data.test or sharc.locate("test"), Request("test")))}


def of_demo(data: DataConfig) -> Splits:
    if any(_paths(data).values()):
        raise UserError("The demo makes its own data. For your files use --config pairs.")
    return demo.make_splits(data.seed)


def _paths(data: DataConfig) -> dict[str, str | None]:
    return {"train": data.train, "dev": data.dev, "test": data.test}
