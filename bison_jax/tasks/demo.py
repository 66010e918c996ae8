"""A synthetic task in ShARC's shape, made from a seed.

A rule grants a benefit on two conditions. The right answer is a follow-up question about the next
open condition, "No" once one has failed, "Yes" when both hold, and "Irrelevant" when the question
is about something else.
"""

import itertools
import random
from dataclasses import replace

from bison_jax.config import DataConfig
from bison_jax.errors import UserError
from bison_jax.tasks import dailydialog, sharc
from bison_jax.tasks.sharc_dialogue import Dialogue, Turn
from bison_jax.tasks.splits import Splits, paths

_BENEFITS = ("grant", "pension", "loan", "discount", "permit", "allowance", "visa", "bonus")
_CONDITIONS = (
    "live in Wales",
    "own a farm",
    "work at night",
    "pay rent",
    "have children",
    "study full time",
    "drive a taxi",
    "run a small business",
    "care for a relative",
    "teach music",
    "keep bees",
    "travel by train",
)
_OTHER_QUESTIONS = ("When does the library open?", "Is the road closed?", "Where can I park?")
_HISTORIES = ((), ("Yes",), ("No",), ("Yes", "Yes"), ("Yes", "No"))
_HELD_OUT_RULES = 20  # for dev, and as many for test


def _splits(data: DataConfig) -> Splits:
    """Train, dev and test examples. No rule text stands in two splits."""
    if any(paths(data).values()):
        raise UserError("The demo makes its own data. For your files use --config pairs.")
    generator = random.Random(data.seed)
    rules = list(itertools.product(_BENEFITS, itertools.permutations(_CONDITIONS, 2)))
    generator.shuffle(rules)
    held = _HELD_OUT_RULES
    shares = {"train": rules[2 * held :], "dev": rules[:held], "test": rules[held : 2 * held]}
    splits = {}
    for split, share in shares.items():
        entries = [entry for rule in share for entry in _dialogues(*rule, generator)]
        generator.shuffle(entries)
        splits[split] = [
            entry._replace(id=f"synthetic-{split}-{number}").as_example(Dialogue.as_text)
            for number, entry in enumerate(entries)
        ]
    return splits


def _dialogues(
    benefit: str, conditions: tuple[str, ...], generator: random.Random
) -> list[Dialogue]:
    follow_ups = [f"Do you {condition}?" for condition in conditions]

    def entry(question: str, replies: tuple[str, ...], answer: str) -> Dialogue:
        rule = f"You get the {benefit} if you {conditions[0]} and {conditions[1]}."
        return Dialogue(question, rule, "", tuple(map(Turn, follow_ups, replies)), answer)

    entries = [entry(generator.choice(_OTHER_QUESTIONS), (), "Irrelevant")]
    for replies in _HISTORIES:
        answer = "No" if "No" in replies else [*follow_ups, "Yes"][len(replies)]
        entries.append(entry(f"Can I get the {benefit}?", replies, answer))
    return entries


_EXAMPLE = ("You get the grant if you keep bees and live in Wales.", "", "Can I get the grant?")
TASK = replace(sharc.TASK, title="synthetic demo", splits=_splits, example_replies=_EXAMPLE)
DIALOGUE_TASK = replace(dailydialog.TASK, title="synthetic dialogue", splits=_splits)
