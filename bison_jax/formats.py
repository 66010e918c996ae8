"""The version of what is saved, and the steps that bring an older model or run up to it.

Nothing else knows of old formats. Files are stepped up as they are read, and stay as they are.
"""

from typing import Any, TypeVar

from etils import epath

from bison_jax.config import BERT_BASE, flatten
from bison_jax.errors import UserError
from bison_jax.runtime import storage

VERSION = 4
SETTINGS_FILE, SPELLING_FILE = "bison.json", "spelling.json"
T = TypeVar("T")

# What each version added, with the value that says what the versions before it did.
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
}
_ADDED_KEYS: dict[int, dict[str, dict[str, Any]]] = {
    2: {
        "model": {"layers": None},
        "data": {"name": None, "keep_source": "auto"},
        "placeholders": {"suffix": 0.0},
        "train": {
            **dict.fromkeys(("init_from", "eval_every", "patience")),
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
}
# Likewise, for keys that a config now leaves unset.
_WORKED_OUT_IN_3 = {
    "data": {"marks": True, "cut": "both", "letters": False, "phrases": False},
    "train": {"freeze_rare": False, "optimizer": "adam"},
}
# Up to version 3 the cursor's weights were among the pointer's, and a baseline's frozen encoder
# was in its checkpoints.
_MOVED_WEIGHTS = {
    "pointer.cursor": "cursor.projection",
    "pointer.idle": "cursor.idle",
    "pointer.covered": "cursor.covered",
}
_UNTRAINED = "frozen."


def predictions_file(split: str) -> str:
    """Its name, in a workdir."""
    return f"{split}_predictions.jsonl"


def read_settings(folder: epath.Path) -> dict[str, Any]:
    """A model's bison.json."""
    saved = storage.read_json(folder / SETTINGS_FILE)
    for version in _later_versions(saved, folder / SETTINGS_FILE):
        saved = _ADDED_SETTINGS.get(version, {}) | saved
    return saved


def read_spelling(folder: epath.Path) -> dict[str, Any]:
    if read_settings(folder)["format_version"] == 1:
        return {}
    return storage.read_json(folder / SPELLING_FILE)


def todays_run(saved: dict[str, Any], path: epath.Path) -> dict[str, Any]:
    """Of a workdir's config.json, whose sections are known to be objects."""
    for version in _later_versions(saved, path):
        added = _ADDED_KEYS.get(version, {})
        saved = saved | {section: added[section] | saved.get(section, {}) for section in added}
        if version == 4:
            saved = _with_selection({"from_data": [], "bucket_count": 4} | saved)
            saved = _with_unset_keys(saved) | {"began_in_format": saved["format_version"]}
    return saved


def todays_weights(weights: dict[str, T]) -> dict[str, T]:
    """By their paths. A resumed run holds files of two versions, so the names decide."""
    return {
        _MOVED_WEIGHTS.get(path, path): x
        for path, x in weights.items()
        if not path.startswith(_UNTRAINED)
    }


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


def _with_selection(saved: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, a run on pairs picked its model by BLEU, unless its config asked for chrF.

    The config `pairs` did so, also where there was no dev set or the task had no such score.
    """
    values = flatten({section: saved.get(section, {}) for section in ("data", "train")})
    select = values["train.select"]
    if select not in (None, "chrf"):
        return saved
    is_scored = "dev" in saved.get("data_fingerprint", {}) and values.get("data.eval_limit") != 0
    is_of_pairs = values.get("data.task") in ("pairs", "tfds")
    train = saved["train"] | {"select": (select or "bleu_4") if is_scored and is_of_pairs else None}
    return saved | {"train": train, "from_data": [*saved["from_data"], "train.select"]}


def _with_unset_keys(saved: dict[str, Any]) -> dict[str, Any]:
    """They count as worked out, so the command that began the run still resumes it."""
    keys = list(flatten(_WORKED_OUT_IN_3))
    if saved["model"].get("layout") == "block":
        keys.append("model.layout")
    if saved["model"].get("name") == BERT_BASE and saved["data"].get("task") in ("pairs", "tfds"):
        keys.append("model.name")
    if saved["train"].get("batch_size") == 16:
        keys.append("train.batch_size")
    if saved["model"].get("dropout") == 0:
        keys.append("model.dropout")
    sections = {section: saved[section] | added for section, added in _WORKED_OUT_IN_3.items()}
    return saved | sections | {"from_data": [*saved["from_data"], *keys]}
