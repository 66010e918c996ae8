"""Every saved model and run has a format version. This module alone knows of the older ones.

An old file is brought up to date as it is read, and stays as it is on disk.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from etils import epath

from bison_jax.config import flatten
from bison_jax.errors import UserError
from bison_jax.runtime import storage

VERSION = 5
SETTINGS_FILE = "bison.json"
SPELLING_FILE = "spelling.json"
CARD_FILE = "README.md"
FOLDS_FILE = "folds.json"

T = TypeVar("T")

# The settings that each version added to a model, with the values that say what it did before.
_ADDED_SETTINGS: dict[int, dict[str, Any]] = {
    2: {"kind": "bison", "keep_source": "auto"},
    3: {"pointer": False, "vocabulary": "all", "exact_text": False},
    4: {
        "decisions": None,
        "marks": True,
        "cut": "both",
        "habits": {},
        "letters": False,
        "phrases": False,
    },
    5: {
        "about": None,
        "example": None,
        "chat": None,
        "fields": None,
        "lists": None,
        "records": False,
        "character_pointer": False,
    },
}
# The keys that each version added to a run's config, likewise.
_ADDED_KEYS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "model": {"layers": None},
        "data": {"name": None, "keep_source": "auto"},
        "placeholders": {"suffix": 0.0},
        "train": {
            "init_from": None,
            "eval_every": None,
            "patience": None,
            "schedule": "linear",
            "rematerialize": False,
            "drive_gigabytes": 8.0,
            "profile_steps": 0,
        },
    },
    3: {
        "model": {"revision": None, "pointer": False, "vocabulary": "all", "lora_rank": 0},
        "data": {"exact_text": False},
        "train": {"select": None, "freeze": None, "weight_decay": 0.01, "warmup": 0.1},
    },
    4: {
        "model": {"decisions": None, "attention": "additive", "slot_layers": None},
        "data": {"made_rows": 0, "encoding": None, "sheet": None, "source_dropout": 0.0},
        "train": {"minutes": None, "update": None},
    },
    5: {
        "data": {
            "about": None,
            "example": None,
            "chat": None,
            "keep_empty_targets": False,
            "fields": None,
            "lists": None,
            "size": None,
            "clues": None,
        },
        "placeholders": {"far_share": None},
        "train": {"dtype": None},
    },
}
# Version 4 added these too. They count as chosen, and not as the user's wish, so that an update
# of an old run does not inherit them.
_CHOICES_BEFORE_4: dict[str, dict[str, Any]] = {
    "data": {"marks": True, "cut": "both", "letters": False, "phrases": False},
    "train": {"freeze_rare": False, "optimizer": "adam"},
}
_CHOICES_BEFORE_5: dict[str, dict[str, Any]] = {
    "model": {"character_pointer": False},
    "data": {"records": False, "varied_rows": False},
    "train": {"folds": 0, "head_rate_factor": 1.0},
}
_BUCKET_COUNT_BEFORE_4 = 4

# Up to version 3 the cursor's weights were among the pointer's, and a baseline's frozen encoder
# was in its checkpoints.
_MOVED_WEIGHTS = {
    "pointer.cursor": "cursor.projection",
    "pointer.idle": "cursor.idle",
    "pointer.covered": "cursor.covered",
}
_FROZEN_PREFIX = "frozen."


@dataclass(frozen=True)
class RowRules:
    """These rules say which rows a run trains on and scores. It keeps those that it began with."""

    # Sources with the same key land in the same split. None takes their likeness as the key.
    split_key: Callable[[str], str] | None = None
    trains_on_surplus: bool = True  # on held-out rows beyond the limit for a split
    skips_training_rows: bool = True  # when it scores a held-out split
    skips_unlabelled: bool = True  # rows from TFDS whose class is -1
    skips_rejected: bool = True  # rows that an annotation tool marks so
    joins_whole_chats: bool = False  # all turns and parts by spaces, even what every row repeats
    # Otherwise the rule of text/privacy.py counts rows. The shapes of a checkpoint depend on it.
    counts_distinct_sources: bool = True
    # Otherwise an update holds corrections out like any rows, and knows them only by equal sources.
    trains_on_corrections: bool = True
    checks_old_rows: bool = True  # of an update, against the fingerprint of its parent
    # Otherwise a chat's tool calls are left out, and lists and columns pass for references unasked.
    reads_records: bool = True


ROW_RULES = RowRules()


def row_rules(began_in_format: int) -> RowRules:
    if began_in_format >= 5:
        return ROW_RULES
    rules_of_4 = RowRules(
        skips_rejected=False,
        joins_whole_chats=True,
        counts_distinct_sources=False,
        trains_on_corrections=False,
        checks_old_rows=False,
        reads_records=False,
    )
    if began_in_format == 4:
        return rules_of_4
    return replace(
        rules_of_4,
        split_key=lambda source: " ".join(source.casefold().split()),
        trains_on_surplus=False,
        skips_training_rows=False,
        skips_unlabelled=False,
    )


def predictions_file(split: str) -> str:
    """Returns the name of the file in a workdir that holds a split's outputs."""
    return f"{split}_predictions.jsonl"


def read_settings(folder: epath.Path) -> dict[str, Any]:
    """Reads a model's bison.json."""
    path = folder / SETTINGS_FILE
    saved = storage.read_json(path)
    for version in _later_versions(saved, path):
        saved = _ADDED_SETTINGS.get(version, {}) | saved
    return saved | {"strategy": _followed_strategy(saved.get("strategy"), saved)}


def read_spelling(folder: epath.Path) -> dict[str, Any]:
    if read_settings(folder)["format_version"] == 1:
        return {}
    return storage.read_json(folder / SPELLING_FILE)


def upgrade_run(saved: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Brings a workdir's config.json up to date. Its sections must be known to be objects."""
    for version in _later_versions(saved, path):
        saved = _with_keys(saved, _ADDED_KEYS.get(version, {}))
        if version == 4:
            saved = _to_version_4(saved)
        if version == 5:
            saved = _with_choices(saved, _CHOICES_BEFORE_5) | {"shape_delay": 0}
    decode = saved.get("decode", {})
    strategy = _followed_strategy(decode.get("strategy"), saved.get("model", {}))
    if strategy == decode.get("strategy"):
        return saved
    return saved | {"decode": decode | {"strategy": strategy}}


def upgrade_weights(weights: dict[str, T]) -> dict[str, T]:
    """Renames weights by their paths. A resumed run has files of two versions, so names decide."""
    upgraded = {}
    for path, weight in weights.items():
        if not path.startswith(_FROZEN_PREFIX):
            upgraded[_MOVED_WEIGHTS.get(path, path)] = weight
    return upgraded


def _later_versions(saved: dict[str, Any], path: epath.Path) -> range:
    version = saved.get("format_version")
    if not isinstance(version, int) or version < 1:
        raise UserError(f"{path} has no format_version. Restore the file.")
    if version > VERSION:
        raise UserError(
            f"{path} has format version {version}, and this bison_jax reads up to version "
            f"{VERSION}. Upgrade bison_jax."
        )
    return range(version + 1, VERSION + 1)


def _with_keys(saved: dict[str, Any], added: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Returns a run's record with those of the added keys that it lacks."""
    sections = {name: keys | saved.get(name, {}) for name, keys in added.items()}
    return saved | sections


def _to_version_4(saved: dict[str, Any]) -> dict[str, Any]:
    saved = {"from_data": [], "bucket_count": _BUCKET_COUNT_BEFORE_4} | saved
    saved = _with_choices(_with_selection(saved), _CHOICES_BEFORE_4)
    return saved | {"began_in_format": saved["format_version"]}


def _with_choices(saved: dict[str, Any], choices: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return _with_keys(saved, choices) | {"from_data": [*saved["from_data"], *flatten(choices)]}


def _with_selection(saved: dict[str, Any]) -> dict[str, Any]:
    """Names the score by which a run before version 4 picked its model.

    On pairs that was BLEU, unless the config asked for chrF. The config `pairs` did ask for it,
    even where there was no dev set or the task had no such score, which is now refused.
    """
    select = saved["train"]["select"]
    if select not in (None, "chrf"):
        return saved
    data = saved["data"]
    is_scored = "dev" in saved.get("data_fingerprint", {}) and data.get("eval_limit") != 0
    is_of_pairs = data.get("task") in ("pairs", "tfds")
    if not (is_scored and is_of_pairs):
        select = None
    elif select is None:
        select = "bleu_4"
    train = saved["train"] | {"select": select}
    return saved | {"train": train, "from_data": [*saved["from_data"], "train.select"]}


def _followed_strategy(strategy: Any, model: dict[str, Any]) -> Any:
    """Returns the strategy that a model really follows.

    Before version 4, a model in blocks of one could name any strategy, though it wrote from the
    left. Such a run may have been resumed and saved in a later version, so the version is no guide.
    """
    has_one_order = model.get("layout") == "block" and model.get("block_size") == 1
    if has_one_order and isinstance(strategy, str) and strategy != "no_look_ahead":
        return "left_to_right"
    return strategy
