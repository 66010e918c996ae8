"""Conversations that keep their history in the form that a task's models are trained on."""

from collections.abc import Callable, Generator

from bison_jax.data import sharc

# A conversation yields a prompt and is sent what the user types, or yields a `Source` and is sent
# the model's answer. When it returns, a new one begins.
Conversation = Generator["str | Source", str, None]


class Source(str):
    """A text for the model."""


def dialogue(columns: list[str]) -> Conversation:
    """DailyDialog: all turns so far."""
    turns: list[str] = []
    while True:
        turns.append((yield "you"))
        turns.append((yield Source(" ".join(turns))))


def rule_text(columns: list[str]) -> Conversation:
    """ShARC: the model asks about a rule until it can answer."""
    history: list[dict[str, str]] = []
    entry = {
        "snippet": (yield "rule text"),
        "scenario": (yield "your situation (may be empty)"),
        "question": (yield "your question"),
        "history": history,
        "utterance_id": "",
    }
    while True:
        answer = yield Source(sharc.to_example(entry, "chat", with_target=False).source)
        if answer.lower() in ("yes", "no", "irrelevant", ""):
            return
        history.append({"follow_up_question": answer, "follow_up_answer": (yield "yes or no")})


def single(columns: list[str]) -> Conversation:
    """Pairs have no history: each source stands alone, with a prompt for each of its columns."""
    cells = []
    for column in columns:
        cells.append((yield column))
    yield Source(" ".join(filter(None, cells)))


Start = Callable[[list[str]], Conversation]
