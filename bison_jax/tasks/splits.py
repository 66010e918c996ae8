"""A run's examples are split into train, dev and test."""

import hashlib
import itertools
import json
import logging
from collections.abc import Sequence

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.data.examples import Example, Group
from bison_jax.errors import UserError
from bison_jax.text.pieces import plain

_log = logging.getLogger(__name__)

Splits = dict[str, list[Example]]  # "train", and "dev" and "test" where they exist

_HELD_OUT_SHARE = 0.05  # of the sources, for each of dev and test
_HELD_OUT_LIMIT = 1000  # sources in each


def paths(data: DataConfig) -> dict[str, str | None]:
    return {"train": data.train, "dev": data.dev, "test": data.test}


def usable(splits: Splits, data: DataConfig) -> Splits:
    """Refuses a split that is empty, and warns of those that look like a mistake."""
    for split, rows in splits.items():
        if not rows:
            path = getattr(data, split) or "The file"
            raise UserError(f"{path} has no usable {split} examples. Check data.{split}.")
        empty = sum(not row.source.strip() for row in rows)
        if empty:
            _log.warning("%d of the %d %s rows have an empty source.", empty, len(rows), split)
    for first, second in itertools.combinations(splits, 2):
        if splits[first] == splits[second]:
            _log.warning("data.%s and data.%s hold the same examples.", first, second)
    return splits


def fingerprint(splits: Splits) -> dict[str, str]:
    """Hashes each split's texts. Where the files lie and how they are packed does not matter."""
    hashes = {}
    for split, rows in splits.items():
        digest = hashlib.sha256()
        for row in rows:
            digest.update(json.dumps([row.source, row.target]).encode())
        hashes[split] = digest.hexdigest()
    return hashes


def with_held_out(splits: Splits, data: DataConfig, rules: formats.RowRules) -> Splits:
    """Takes dev and test out of train, where the config names neither."""
    if len(splits) > 1 or data.eval_limit == 0:
        return splits
    rows = splits["train"]
    splits = split_by_hash(rows, rules)
    if not splits["train"]:
        return {"train": rows}
    return {split: rows for split, rows in splits.items() if rows}


def split_by_hash(rows: list[Example], rules: formats.RowRules = formats.ROW_RULES) -> Splits:
    """Splits rows by their sources alone, so that a training row stays one as the file grows.

    A source's hash is a number from 0 to 1. The lowest band of them is dev, and the next is test.
    """
    key = rules.split_key or likeness
    sources = dict.fromkeys(row.source for row in rows)
    hashes = {source: hash_of(key(source)) for source in sources}
    split_of = dict.fromkeys(sources, "train")
    for band, split in enumerate(("dev", "test")):
        in_band = [source for source in sources if int(hashes[source] / _HELD_OUT_SHARE) == band]
        in_band.sort(key=lambda source: hashes[source])
        for source in in_band[:_HELD_OUT_LIMIT]:
            split_of[source] = split
        for source in in_band[_HELD_OUT_LIMIT:]:
            if not rules.trains_on_surplus:
                split_of[source] = "unused"
            elif hashes[source] == hashes[in_band[_HELD_OUT_LIMIT - 1]]:
                split_of[source] = split  # It reads like the last one that is held out.
    splits: Splits = {"train": [], "dev": [], "test": []}
    for row in rows:
        if split_of[row.source] in splits:
            splits[split_of[row.source]].append(row)
    return splits


def likeness(text: str) -> str:
    """Returns a key that is the same for texts that differ only in case, accents or spacing."""
    return "".join(plain(text).split())


def is_in_training(groups: Sequence[Group], train: Sequence[Example]) -> list[bool]:
    """Tells for each example whether a training row has its source and one of its references."""
    held_out = [{_likeness_of_pair(row) for row in group} for group in groups]
    held_out_sources = {source for pairs in held_out for source, _ in pairs}
    trained = {_likeness_of_pair(row) for row in train if likeness(row.source) in held_out_sources}
    return [not trained.isdisjoint(pairs) for pairs in held_out]


def _likeness_of_pair(row: Example) -> tuple[str, str]:
    return likeness(row.source), likeness(row.target or "")


def hash_of(text: str) -> float:
    """Returns a number from 0 to 1."""
    digest = hashlib.sha256(text.encode()).digest()
    return int.from_bytes(digest[:6]) / 2**48
