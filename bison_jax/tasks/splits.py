"""The train, dev and test examples that a config asks for."""

import hashlib
import itertools
import json
import logging

from bison_jax.config import DataConfig
from bison_jax.data.examples import Example
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

Splits = dict[str, list[Example]]  # "train", and "dev" and "test" where they exist

_HELD_OUT_SHARE = 0.05  # of the sources, for each of dev and test
_HELD_OUT_LIMIT = 1000  # sources in each


def usable(splits: Splits, data: DataConfig) -> Splits:
    """Without the training rows that have nothing to teach. An empty split is refused."""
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


def with_held_out(splits: Splits, data: DataConfig) -> Splits:
    """Takes dev and test out of train, where the config names neither."""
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


def paths(data: DataConfig) -> dict[str, str | None]:
    return {"train": data.train, "dev": data.dev, "test": data.test}
