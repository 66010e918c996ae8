"""ShARC (Saeidi et al., EMNLP 2018): questions about rule texts."""

import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from bison_jax.config import DataConfig
from bison_jax.data import archives, download, json_files
from bison_jax.data.examples import Example, Request
from bison_jax.errors import UserError
from bison_jax.scoring import sharc as scoring
from bison_jax.tasks import made_rows
from bison_jax.tasks.base import Task
from bison_jax.tasks.conversation import Conversation, Source
from bison_jax.tasks.sharc_dialogue import LABELS, Dialogue, Turn, Write
from bison_jax.tasks.splits import Splits

_log = logging.getLogger(__name__)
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


def read(path: str, request: Request, write: Write = Dialogue.as_text) -> Iterator[Example]:
    for dialogue in _dialogues(path, request.split, request.encoding, request.target is not None):
        yield dialogue.as_example(write)


def hold_out(dialogues: list[Dialogue], seed: int, most: int) -> tuple[list[Dialogue], ...]:
    """Train and dev: dev has so many of the rule texts, but never more than a tenth."""
    rules = sorted({dialogue.rule for dialogue in dialogues})
    drawn = np.random.default_rng(seed).permutation(len(rules))
    held = {rules[i] for i in drawn[: min(most, len(rules) // 10)]}
    return tuple([x for x in dialogues if (x.rule in held) == is_dev] for is_dev in (False, True))


def to_dialogue(
    entry: Any, place: str, with_answer: bool = True, with_evidence: bool = False
) -> Dialogue:
    text = functools.partial(json_files.text_field, place=place)
    question, rule, scenario = (text(entry, key) for key in ("question", "snippet", "scenario"))
    if not isinstance(entry.get("history"), list):
        raise UserError(f"{place}: 'history' must be a list of follow-up questions and answers.")

    def part(turn: Any, role: str) -> str:
        misspelt = isinstance(turn, dict) and f"followup_{role}" in turn
        return text(turn, f"followup_{role}" if misspelt else f"follow_up_{role}")

    def turns(key: str) -> tuple[Turn, ...]:
        return tuple(Turn(part(x, "question"), part(x, "answer")) for x in entry[key])

    answer = text(entry, "answer") if with_answer else None
    row = Dialogue(question, rule, scenario, turns("history"), answer, text(entry, "utterance_id"))
    has_evidence = with_evidence and isinstance(entry.get("evidence"), list)
    return row._replace(evidence=turns("evidence")) if has_evidence else row


def _dialogues(
    path: str,
    split: str,
    encoding: str | None,
    with_answer: bool = True,
    with_evidence: bool = False,
) -> Iterator[Dialogue]:
    text, name = archives.read_text(path, _FILES[split], encoding)
    for place, entry, _ in json_files.entries(text, name):
        yield to_dialogue(entry, f"{name}, {place}", with_answer, with_evidence)


def _splits(data: DataConfig, write: Write, held_out_rules: int) -> Splits:
    train = list(
        _dialogues(
            data.train or locate("train"), "train", data.encoding, with_evidence=data.made_rows > 0
        )
    )
    if data.dev is None:
        train, dev = hold_out(train, data.seed, held_out_rules)
    else:
        dev = list(_dialogues(data.dev, "dev", data.encoding))
    if data.made_rows:
        _log.info(f"ShARC has {len(train)} training rows; {data.made_rows} are made from each.")
        train += made_rows.made_from(train, data.made_rows, data.seed)
    splits = {"train": train} | ({"dev": dev} if dev or data.dev else {})
    splits["test"] = list(_dialogues(data.test or locate("test"), "test", data.encoding))
    return {split: [each.as_example(write) for each in rows] for split, rows in splits.items()}


def _conversation(columns: list[str], write: Write) -> Conversation:
    """The model asks about a rule until it can answer."""
    rule, scenario = (yield "rule text"), (yield "your situation (may be empty)")
    dialogue = Dialogue((yield "your question"), rule, scenario)
    while True:
        answer = yield Source(write(dialogue))
        if answer.lower() in (*scoring.FIXED_ANSWERS, ""):
            return
        reply = yield "yes or no"
        while not (label := Turn(answer, reply).label):
            reply = yield "please type yes or no"
        dialogue = dialogue._replace(history=(*dialogue.history, Turn(answer, label.capitalize())))


def _task(write: Write, held_out_rules: int, selection: str, labels: tuple[str, ...]) -> Task:
    return Task(
        title="ShARC",
        read=functools.partial(read, write=write),
        splits=functools.partial(_splits, write=write, held_out_rules=held_out_rules),
        metrics=scoring.scores,
        tally=scoring.tally,
        details=scoring.confusion,
        selection=selection if importlib.util.find_spec("spacy") else "micro_accuracy",
        field_labels=labels,
        has_own_ids=True,
        extensions=(".json", ".zip", ""),
        conversation=functools.partial(_conversation, write=write),
    )


TASK = _task(Dialogue.as_text, HELD_OUT_RULES, "bleu_4", labels=())  # as in the paper
FIELDS_TASK = _task(Dialogue.as_fields, 2 * HELD_OUT_RULES, "combined", LABELS)
