"""The demo is a synthetic task in ShARC's shape, made from a seed.

A rule grants a benefit on two conditions. The right answer is a follow-up question about the next
open condition, "No" once one has failed, "Yes" when both hold, and "Irrelevant" when the question
is about something else.
"""

import contextlib
import itertools
import random
from dataclasses import replace

from bison_jax.config import DataConfig
from bison_jax.errors import UserError
from bison_jax.tasks import dailydialog, sharc
from bison_jax.tasks.conversation import Conversation
from bison_jax.tasks.sharc.dialogue import Dialogue, FollowUp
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
# The replies that a user may have given so far. A rule has an example for each sequence.
_REPLY_SEQUENCES = ((), ("Yes",), ("No",), ("Yes", "Yes"), ("Yes", "No"))
_HELD_OUT_RULES = 20  # for dev, and as many for test
# A page suggests these as the rule text and the question.
_EXAMPLE_REPLIES = ("You get the grant if you keep bees and live in Wales.", "Can I get the grant?")


def _splits(data: DataConfig) -> Splits:
    """Makes the train, dev and test examples. No rule text stands in two splits."""
    if any(paths(data).values()):
        raise UserError("The demo makes its own data. For your files use --config pairs.")
    rng = random.Random(data.seed)
    rules = list(itertools.product(_BENEFITS, itertools.permutations(_CONDITIONS, 2)))
    rng.shuffle(rules)
    rules_by_split = {
        "train": rules[2 * _HELD_OUT_RULES :],
        "dev": rules[:_HELD_OUT_RULES],
        "test": rules[_HELD_OUT_RULES : 2 * _HELD_OUT_RULES],
    }

    splits = {}
    for split, split_rules in rules_by_split.items():
        dialogues = []
        for benefit, conditions in split_rules:
            dialogues += _dialogues_about(benefit, conditions, rng)
        rng.shuffle(dialogues)
        splits[split] = [
            dialogue._replace(id=f"synthetic-{split}-{number}").as_example(Dialogue.as_text)
            for number, dialogue in enumerate(dialogues)
        ]
    return splits


def _dialogues_about(
    benefit: str, conditions: tuple[str, ...], rng: random.Random
) -> list[Dialogue]:
    """Returns a rule's rows: an irrelevant question, and every state of the relevant one."""
    rule = f"You get the {benefit} if you {conditions[0]} and {conditions[1]}."
    question = f"Can I get the {benefit}?"
    follow_up_questions = [f"Do you {condition}?" for condition in conditions]

    dialogues = [Dialogue(rng.choice(_OTHER_QUESTIONS), rule, scenario="", answer="Irrelevant")]
    for replies in _REPLY_SEQUENCES:
        if "No" in replies:
            answer = "No"
        elif len(replies) == len(conditions):
            answer = "Yes"
        else:
            answer = follow_up_questions[len(replies)]
        history = tuple(FollowUp(follow_up_questions[i], reply) for i, reply in enumerate(replies))
        dialogues.append(Dialogue(question, rule, scenario="", history=history, answer=answer))
    return dialogues


def _conversation(columns: list[str]) -> Conversation:
    """Holds ShARC's conversation, but asks for no situation, since no training row has one."""
    conversation = sharc.TASK.conversation(columns)
    rule = yield next(conversation)
    conversation.send(rule)
    reply = ""  # to the prompt for a situation
    with contextlib.suppress(StopIteration):
        while True:
            reply = yield conversation.send(reply)


TASK = replace(
    sharc.TASK,
    title="synthetic demo",
    splits=_splits,
    conversation=_conversation,
    example_replies=_EXAMPLE_REPLIES,
)
DIALOGUE_TASK = replace(dailydialog.TASK, title="synthetic dialogue", splits=_splits)
