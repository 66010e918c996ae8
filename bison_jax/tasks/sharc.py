"""ShARC (Saeidi et al., EMNLP 2018): questions about rule texts."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

from bison_jax.config import DataConfig
from bison_jax.data import archives, download, json_files
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError
from bison_jax.scoring import sharc as scoring
from bison_jax.tasks.base import Task
from bison_jax.tasks.conversation import Conversation, Source
from bison_jax.tasks.splits import Splits

_SHA256 = "72dca3f4f3ba73b1d796b40e952a80d53cd2011ef90b2168b8bcaa818f5edd1e"
ADDRESSES = (
    download.Address(
        "https://raw.githubusercontent.com/sharc-data/sharc-data.github.io/"
        "6e20dfe400a4da33aa9b671b29154dd4ce14dec4/data/sharc1-official.zip",
        _SHA256,
    ),
    download.Address("https://sharc-data.github.io/data/sharc1-official.zip", _SHA256),
)
# The paper tests on the official dev file, and takes its own dev set out of train.
_FILES = {
    "train": "sharc_train.json",
    "dev": "sharc_dev.json",
    "test": "sharc_dev.json",
    "official_test": "sharc_test.json",
}
HELD_OUT_RULES = 30


def locate(split: str) -> str:
    return download.locate("sharc", _FILES[split], ADDRESSES)


def official_test() -> str | None:
    """The folder that holds the official test file, if it is there already."""
    folder = download.folder_of("sharc")
    return str(folder) if archives.holds(folder, _FILES["official_test"]) else None


def read(path: str, request: Request) -> Iterator[Example]:
    for entry, place in _entries(path, request.split):
        yield to_example(entry, place, with_target=request.target is not None)


def hold_out(path: str, seed: int) -> tuple[list[Example], list[Example]]:
    """Train and dev examples: dev has 30 of the rule texts, but never more than a tenth."""
    pairs = [(to_example(entry, at), entry["snippet"]) for entry, at in _entries(path, "train")]
    rules = sorted({rule for _, rule in pairs})
    drawn = np.random.default_rng(seed).permutation(len(rules))
    dev_rules = {rules[i] for i in drawn[: min(HELD_OUT_RULES, len(rules) // 10)]}
    train = [example for example, rule in pairs if rule not in dev_rules]
    return train, [example for example, rule in pairs if rule in dev_rules]


def to_example(entry: Any, place: str, with_target: bool = True) -> Example:
    """Question, rule text, scenario and history. `evidence` is gold annotation and is left out."""
    keys = ("question", "snippet", "scenario")
    parts = [json_files.text_field(entry, key, place) for key in keys]
    if not isinstance(entry.get("history"), list):
        raise UserError(f"{place}: 'history' must be a list of follow-up questions and answers.")
    for turn in entry["history"]:
        for role in ("question", "answer"):
            misspelt = isinstance(turn, dict) and f"followup_{role}" in turn
            key = f"followup_{role}" if misspelt else f"follow_up_{role}"
            parts.append(json_files.text_field(turn, key, place))
    return Example(
        source=" ".join(part for part in parts if part),
        target=json_files.text_field(entry, "answer", place) if with_target else None,
        id=json_files.text_field(entry, "utterance_id", place),
    )


def _entries(path: str, split: str) -> Iterator[tuple[Any, str]]:
    text, name = archives.read_text(path, _FILES[split])
    for place, entry, _ in json_files.entries(text, name):
        yield entry, f"{name}, {place}"


def _splits(data: DataConfig) -> Splits:
    train_path = data.train or locate("train")
    if data.dev is None:
        train, dev = hold_out(train_path, data.seed)
        splits = {"train": train, "dev": dev} if dev else {"train": train}
    else:
        paths = {"train": train_path, "dev": data.dev}
        splits = {split: list(read(path, Request(split))) for split, path in paths.items()}
    return splits | {"test": list(read(data.test or locate("test"), Request("test")))}


def _conversation(columns: list[str]) -> Conversation:
    """The model asks about a rule until it can answer."""
    history: list[dict[str, str]] = []
    entry = {
        "snippet": (yield "rule text"),
        "scenario": (yield "your situation (may be empty)"),
        "question": (yield "your question"),
        "history": history,
        "utterance_id": "",
    }
    while True:
        answer = yield Source(to_example(entry, "chat", with_target=False).source)
        if answer.lower() in ("yes", "no", "irrelevant", ""):
            return
        history.append({"follow_up_question": answer, "follow_up_answer": (yield "yes or no")})


TASK = Task(
    title="ShARC",
    read=read,
    splits=_splits,
    metrics=scoring.scores,
    tally=scoring.tally,
    details=scoring.confusion,
    selection="bleu_4" if importlib.util.find_spec("spacy") else "micro_accuracy",
    extensions=(".json", ".zip", ""),
    conversation=_conversation,
)
