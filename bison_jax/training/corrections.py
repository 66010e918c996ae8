"""An update's new rows are merged with the old ones. A new row with an old source corrects it."""

import collections
import dataclasses
import itertools
import logging
import unicodedata
from collections.abc import Callable, Iterable, Iterator

from bison_jax import formats
from bison_jax.config import DataConfig
from bison_jax.data.examples import Example, chat_parts_of
from bison_jax.tasks import load_splits
from bison_jax.tasks.splits import Splits, likeness, with_held_out

_log = logging.getLogger(__name__)

_SPLITS = ("train", "dev", "test")
# A file that repeats more than this share of the old training rows is the old file, edited.
_SHARE_OF_AN_EDITED_FILE = 0.5
# Of fewer new sources, the one or two that would be held out tell nothing, and would go untaught.
_MIN_SOURCES_TO_HOLD_OUT = 30


def added_to(old: Splits, data: DataConfig, rules: formats.RowRules) -> Splits:
    """Reads the new rows that `data` names. Each split has its new rows, and then its old ones."""
    # A few corrections cannot show which parts of a chat differ between the rows.
    data = dataclasses.replace(data, chat=data.chat or chat_parts_of(old["train"]))
    if rules.trains_on_corrections:
        unsplit = load_splits(dataclasses.replace(data, eval_limit=0), rules)
        new = _with_held_out(unsplit, old, data, rules)
        remaining = _without_corrected(old, new)
    else:
        new = load_splits(data, rules)
        replaced = _replaced_sources(old, _all_rows(new), key=str)
        remaining = {
            split: [row for row in rows if row.source not in replaced]
            for split, rows in old.items()
        }
    if "test" not in old and data.test is None:  # A handful of rows would tell nothing.
        new["train"] += new.pop("test", [])
    _log.info(
        f"The update has {len(new['train'])} new training rows, and {len(remaining['train'])} old "
        f"ones. {_count(old) - _count(remaining)} old rows are replaced."
    )

    merged = {}
    for split in _SPLITS:
        rows = [row._replace(is_new=True) for row in new.get(split, [])]
        rows += [row._replace(is_new=False) for row in remaining.get(split, [])]
        if rows:
            merged[split] = rows
    return merged


def _with_held_out(new: Splits, old: Splits, data: DataConfig, rules: formats.RowRules) -> Splits:
    """Holds some new rows out as any run does, but none whose source reads like an old one."""
    rows = _without_unedited(_without_overruled(new["train"], old), old)
    additions, corrections = apart_from_corrections(
        [row._replace(is_new=True) for row in rows], old
    )
    if len({row.source for row in additions}) < _MIN_SOURCES_TO_HOLD_OUT:
        return new | {"train": rows}
    splits = with_held_out(new | {"train": additions}, data, rules)
    return splits | {"train": corrections + splits["train"]}


def apart_from_corrections(rows: list[Example], old: Splits) -> tuple[list[Example], list[Example]]:
    """Returns the other rows, and the new ones whose source reads like an old one."""
    old_likenesses = {likeness(row.source) for row in _all_rows(old)}
    others = []
    corrections = []
    for row in rows:
        if row.is_new and likeness(row.source) in old_likenesses:
            corrections.append(row)
        else:
            others.append(row)
    return others, corrections


def _without_overruled(rows: list[Example], old: Splits) -> list[Example]:
    """A teacher's row corrects none that a person has labelled."""
    by_people = {_as_typed(row.source) for row in _all_rows(old) if not row.labelled_by}
    kept = [row for row in rows if not (row.labelled_by and _as_typed(row.source) in by_people)]
    if len(kept) < len(rows):
        _log.info("Left out %d model-labelled rows that have a label.", len(rows) - len(kept))
    return kept


def _without_unedited(rows: list[Example], old: Splits) -> list[Example]:
    """Returns only what has changed, if the rows are the old file with some edits.

    Otherwise all old dev and test rows would pass as corrections, and none be left to score on.
    """
    new_targets = _targets_by_source(rows)
    old_targets = _targets_by_source(
        row for row in _all_rows(old) if _as_typed(row.source) in new_targets
    )
    unedited = {source for source, targets in old_targets.items() if targets == new_targets[source]}
    repeated_count = sum(_as_typed(row.source) in unedited for row in old["train"])
    if repeated_count <= _SHARE_OF_AN_EDITED_FILE * len(old["train"]):
        return rows
    _log.info("The file repeats most of the old rows, so only those that differ count as new.")
    return [row for row in rows if _as_typed(row.source) not in unedited]


def _without_corrected(old: Splits, new: Splits) -> Splits:
    """Returns the old rows that no new one replaces. Those of a corrected source are trained on."""
    taught = {_as_typed(row.source) for row in new["train"]}
    replaced = _replaced_sources(old, new["train"], _as_typed)
    # The rows of a new dev or test file take no row out of training.
    rescored = _replaced_sources(old, [*new.get("dev", []), *new.get("test", [])], _as_typed)

    remaining: Splits = {split: [] for split in _SPLITS}
    remaining["train"] = [row for row in old["train"] if row.source not in replaced]
    for split in ("dev", "test"):
        corrected_count = 0
        for row in old.get(split, []):
            if _as_typed(row.source) in taught:
                corrected_count += 1
                if row.source not in replaced:
                    remaining["train"].append(row)
            elif row.source not in rescored:
                remaining[split].append(row)
        if corrected_count:
            _log.warning(
                f"{corrected_count} of the {len(old[split])} old {split} rows are corrected, and "
                f"now trained on. If they were the hard ones, the {split} scores will be too high."
            )
    return remaining


def _replaced_sources(old: Splits, new: Iterable[Example], key: Callable[[str], str]) -> set[str]:
    """Returns the old sources whose target a new row replaces. It has a source of the same key.

    Where an old source has several targets, a new one is taken as one more.
    """
    new_keys = {key(row.source) for row in new}
    old_targets: dict[str, set[str]] = collections.defaultdict(set)
    for row in _all_rows(old):
        if key(row.source) in new_keys:
            old_targets[row.source].add(key(row.target or ""))
    return {source for source, targets in old_targets.items() if len(targets) == 1}


def _targets_by_source(rows: Iterable[Example]) -> dict[str, set[str | None]]:
    targets: dict[str, set[str | None]] = {}
    for row in rows:
        targets.setdefault(_as_typed(row.source), set()).add(row.target)
    return targets


def _as_typed(text: str) -> str:
    """Returns a key that survives copying and pasting, which changes white space and normal form.

    Case and accents count, since they may be what a model is to mend.
    """
    return " ".join(unicodedata.normalize("NFC", text).split())


def _all_rows(splits: Splits) -> Iterator[Example]:
    return itertools.chain.from_iterable(splits.values())


def _count(splits: Splits) -> int:
    return sum(len(rows) for rows in splits.values())
