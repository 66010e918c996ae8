"""The train, dev and test examples that a config asks for."""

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


def split_by_hash(rows: list[Example], version: int = formats.VERSION) -> Splits:
    """A row's side depends on its source alone, so a training row stays one as the file grows.

    A run that began before format 4 keeps its rows: it hashed them otherwise, and left the
    held-out ones beyond the limit unused.
    """
    key = likeness if version >= 4 else lambda source: " ".join(source.casefold().split())
    hashes = {source: _hash(key(source)) for source in dict.fromkeys(row.source for row in rows)}
    sides = dict.fromkeys(hashes, "train")
    for band, split in enumerate(("dev", "test")):
        held = sorted(
            (x for x in hashes if int(hashes[x] / _HELD_OUT_SHARE) == band), key=hashes.__getitem__
        )
        for number, source in enumerate(held):
            if version < 4:
                sides[source] = split if number < _HELD_OUT_LIMIT else "unused"
            elif hashes[source] <= hashes[held[min(len(held), _HELD_OUT_LIMIT) - 1]]:
                sides[source] = split
    return {x: [row for row in rows if sides[row.source] == x] for x in ("train", "dev", "test")}


def likeness(text: str) -> str:
    """The same for texts that differ only in case, accents or spacing."""
    return "".join(plain(text).split())


def is_in_training(groups: Sequence[Group], train: Sequence[Example]) -> list[bool]:
    """Whether each example's source stands in a training row, with one of its references."""
    held_out = [{(likeness(x.source), likeness(x.target or "")) for x in group} for group in groups]
    sources = {source for rows in held_out for source, _ in rows}
    known = {
        (x, likeness(row.target or "")) for row in train if (x := likeness(row.source)) in sources
    }
    return [not known.isdisjoint(rows) for rows in held_out]


def _hash(text: str) -> float:
    """From 0 to 1."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:6]) / 2**48


def with_held_out(splits: Splits, data: DataConfig, version: int) -> Splits:
    """Takes dev and test out of train, where the config names neither."""
    if len(splits) > 1 or data.eval_limit == 0:
        return splits
    rows = _with_targets(splits["train"])
    splits = split_by_hash(rows, version)
    if not splits["train"]:
        return {"train": rows}
    sizes = tuple(map(len, splits.values()))
    _log.info("No dev or test file: by a hash of the source, %d train, %d dev, %d test.", *sizes)
    return {split: rows for split, rows in splits.items() if rows}


def _with_targets(rows: list[Example]) -> list[Example]:
    usable = [row for row in rows if row.target and row.target.strip()]
    if skipped := len(rows) - len(usable):
        _log.warning("Skipped %d training rows without a target.", skipped)
    return usable


def paths(data: DataConfig) -> dict[str, str | None]:
    return {"train": data.train, "dev": data.dev, "test": data.test}
