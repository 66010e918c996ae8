"""ShARC (Saeidi et al., EMNLP 2018) has questions about rule texts.

This module reads and splits the data set. dialogue.py writes a row as a source, and made_rows/
makes more training rows.
"""

import functools
import importlib.util
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from bison_jax.config import DataConfig
from bison_jax.data import archives, download, json_files
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.errors import UserError
from bison_jax.scoring import sharc as scoring
from bison_jax.tasks.base import Task
from bison_jax.tasks.conversation import Conversation, SourceText
from bison_jax.tasks.sharc.dialogue import LABELS, Dialogue, FollowUp, SourceWriter
from bison_jax.tasks.sharc.made_rows import make_rows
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
_HELD_OUT_RULES = 30  # for that dev set


def locate(split: str) -> str:
    """Returns the path to read a split from, after downloading the data set if need be."""
    return download.locate("sharc", _FILES[split], ADDRESSES)


def official_test() -> str | None:
    """Returns the folder that holds the official test file, if it is there already."""
    folder = download.folder_of("sharc")
    return str(folder) if archives.contains_file(folder, _FILES["official_test"]) else None


def read(
    path: str, request: ReadRequest, write: SourceWriter = Dialogue.as_text
) -> Iterator[Example]:
    with_answer = request.target is not None
    for dialogue in _read_dialogues(path, request.split, request.encoding, with_answer):
        yield dialogue.as_example(write)


def _read_dialogues(
    path: str,
    split: str,
    encoding: str | None,
    with_answer: bool = True,
    with_evidence: bool = False,
) -> Iterator[Dialogue]:
    text, name = archives.read_text(path, _FILES[split], encoding)
    for place, entry, _ in json_files.entries(text, name):
        yield to_dialogue(entry, f"{name}, {place}", with_answer, with_evidence)


def to_dialogue(
    entry: Any, place: str, with_answer: bool = True, with_evidence: bool = False
) -> Dialogue:
    """Parses an entry of a ShARC file. `place` says where it stands, for errors."""
    question = json_files.text_field(entry, "question", place)
    rule = json_files.text_field(entry, "snippet", place)
    scenario = json_files.text_field(entry, "scenario", place)
    if not isinstance(entry.get("history"), list):
        raise UserError(f"{place}: 'history' must be a list of follow-up questions and answers.")
    answer = json_files.text_field(entry, "answer", place) if with_answer else None
    history = _parse_follow_ups(entry["history"], place)
    utterance_id = json_files.text_field(entry, "utterance_id", place)
    evidence: tuple[FollowUp, ...] = ()
    if with_evidence and isinstance(entry.get("evidence"), list):
        evidence = _parse_follow_ups(entry["evidence"], place)
    return Dialogue(question, rule, scenario, history, answer, utterance_id, evidence)


def _parse_follow_ups(entries: list[Any], place: str) -> tuple[FollowUp, ...]:
    def text_of(entry: Any, role: str) -> str:
        misspelt_key = f"followup_{role}"  # Some entries have it in place of the usual key.
        if isinstance(entry, dict) and misspelt_key in entry:
            return json_files.text_field(entry, misspelt_key, place)
        return json_files.text_field(entry, f"follow_up_{role}", place)

    return tuple(
        FollowUp(text_of(entry, "question"), text_of(entry, "answer")) for entry in entries
    )


def _splits(data: DataConfig, write: SourceWriter, held_out_rules: int) -> Splits:
    train_path = data.train or locate("train")
    with_evidence = data.made_rows > 0
    train = list(_read_dialogues(train_path, "train", data.encoding, with_evidence=with_evidence))
    if data.dev is None:
        train, dev = _hold_out(train, data.seed, held_out_rules)
    else:
        dev = list(_read_dialogues(data.dev, "dev", data.encoding))
    if data.made_rows:
        _log.info(f"ShARC has {len(train)} training rows; {data.made_rows} are made from each.")
        train += make_rows(train, data.made_rows, data.seed)

    dialogues_by_split = {"train": train}
    if dev or data.dev:  # A file of few rule texts has none to hold out.
        dialogues_by_split["dev"] = dev
    test_path = data.test or locate("test")
    dialogues_by_split["test"] = list(_read_dialogues(test_path, "test", data.encoding))
    return {
        split: [dialogue.as_example(write) for dialogue in dialogues]
        for split, dialogues in dialogues_by_split.items()
    }


def _hold_out(
    dialogues: list[Dialogue], seed: int, max_rules: int
) -> tuple[list[Dialogue], list[Dialogue]]:
    """Returns train and dev. Dev has `max_rules` of the rule texts, but never more than a tenth."""
    rules = sorted({dialogue.rule for dialogue in dialogues})
    order = np.random.default_rng(seed).permutation(len(rules))
    dev_rule_count = min(max_rules, len(rules) // 10)
    dev_rules = {rules[i] for i in order[:dev_rule_count]}
    train = [dialogue for dialogue in dialogues if dialogue.rule not in dev_rules]
    dev = [dialogue for dialogue in dialogues if dialogue.rule in dev_rules]
    return train, dev


def _conversation(columns: list[str], write: SourceWriter) -> Conversation:
    """Lets the model ask the user about a rule until it can answer."""
    rule = yield "rule text"
    scenario = yield "your situation (may be empty)"
    question = yield "your question"
    dialogue = Dialogue(question, rule, scenario)
    while True:
        answer = yield SourceText(write(dialogue))
        if not answer or answer.lower() in scoring.FIXED_ANSWERS:
            return
        reply = yield "yes or no"
        while (label := FollowUp(answer, reply).label) is None:
            reply = yield "please type yes or no"
        follow_up = FollowUp(answer, label.capitalize())
        dialogue = dialogue._replace(history=(*dialogue.history, follow_up))


def _make_task(
    write: SourceWriter, held_out_rules: int, selection: str, field_labels: tuple[str, ...]
) -> Task:
    if not importlib.util.find_spec("spacy"):  # ShARC's BLEU needs its tokeniser.
        selection = "micro_accuracy"
    return Task(
        title="ShARC",
        read=functools.partial(read, write=write),
        splits=functools.partial(_splits, write=write, held_out_rules=held_out_rules),
        metrics=scoring.scores,
        tally=scoring.tally,
        details=scoring.confusion,
        selection=selection,
        field_labels=field_labels,
        has_own_ids=True,
        extensions=(".json", ".zip", ""),
        conversation=functools.partial(_conversation, write=write),
    )


# This task is the paper's.
TASK = _make_task(
    Dialogue.as_text, held_out_rules=_HELD_OUT_RULES, selection="bleu_4", field_labels=()
)
FIELDS_TASK = _make_task(
    Dialogue.as_fields,
    held_out_rules=2 * _HELD_OUT_RULES,
    selection="combined",
    field_labels=LABELS,
)
