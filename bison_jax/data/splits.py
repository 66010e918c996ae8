"""The train, dev and test examples that a config asks for."""

import hashlib
import itertools
import json
import logging
from collections.abc import Callable

from bison_jax.config import DataConfig
from bison_jax.data import dailydialog, demo, pairs, sharc, tfds
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

Splits = dict[str, list[Example]]  # "train", and "dev" and "test" where they exist

_HELD_OUT_SHARE = 0.05  # of the sources, for each of dev and test
_HELD_OUT_LIMIT = 1000  # sources in each


def load(data: DataConfig, task_splits: Callable[[DataConfig], Splits]) -> Splits:
    """The task's splits, without the training rows that have nothing to teach."""
    if data.every_turn and data.task != "dailydialog":
        raise UserError("data.every_turn applies only to data.task=dailydialog. Unset it.")
    if data.name is not None and data.task != "tfds":
        raise UserError("data.name applies only to data.task=tfds. Name a file with data.train.")
    splits = task_splits(data)
    splits["train"] = _with_targets(splits["train"])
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
    splits = {
        split: list(pairs.read(path, Request(split, data.source, data.target)))
        for split, path in _paths(data).items()
        if path is not None
    }
    return _with_held_out(splits, data)


def of_tfds(data: DataConfig) -> Splits:
    return _with_held_out(tfds.read_splits(data), data)


def split_by_hash(rows: list[Example]) -> Splits:
    """A row's side depends on its source alone, so it stays there however the file grows.

    That is also why held-out rows beyond the limit are left unused, and not trained on.
    """
    splits: Splits = {"train": [], "dev": [], "test": []}
    for row in rows:
        band = int(_hash(row.source) / _HELD_OUT_SHARE)
        splits[{0: "dev", 1: "test"}.get(band, "train")].append(row)
    for split in ("dev", "test"):
        kept = set(sorted({row.source for row in splits[split]}, key=_hash)[:_HELD_OUT_LIMIT])
        splits[split] = [row for row in splits[split] if row.source in kept]
    return splits


def _hash(source: str) -> float:
    """From 0 to 1. Sources that differ only in case or spacing stay together."""
    digest = hashlib.sha256(" ".join(source.casefold().split()).encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _with_held_out(splits: Splits, data: DataConfig) -> Splits:
    if len(splits) > 1 or data.eval_limit == 0:
        return splits
    rows = _with_targets(splits["train"])
    splits = split_by_hash(rows)
    if not splits["train"]:
        return {"train": rows}
    sizes = tuple(map(len, splits.values()))
    _log.info("No dev or test file: by a hash of the source, %d train, %d dev, %d test.", *sizes)
    if unused := len(rows) - sum(sizes):
        _log.info("%d more held-out rows are not used. Set data.dev to train on all.", unused)
    return {split: rows for split, rows in splits.items() if rows}


def _with_targets(rows: list[Example]) -> list[Example]:
    usable = [row for row in rows if row.target and row.target.strip()]
    if skipped := len(rows) - len(usable):
        _log.warning("Skipped %d training rows without a target.", skipped)
    return usable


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
