"""Conversations, and how a generation shows itself."""

import io

import pytest

from bison_jax import Generation, Model
from bison_jax.commands.chat import _hold_conversation
from bison_jax.inference.generation import Generations, uncovering
from bison_jax.tasks import TASKS


def sources_of(task, typed, answers, monkeypatch, columns=("source",)):
    monkeypatch.setattr("sys.stdin", io.StringIO(typed))
    sources, answers = [], iter(answers)
    with pytest.raises(EOFError):
        while True:
            _hold_conversation(
                TASKS[task].conversation(list(columns)),
                lambda source: sources.append(source) or next(answers),
            )
    return sources


def test_a_dialogue_holds_all_turns_until_it_is_reset(monkeypatch):
    typed = "Hi.\nFine.\n/reset\nAgain.\n/quit\nunread\n"
    sources = sources_of("dailydialog", typed, ["You?", "Good.", ""], monkeypatch)
    assert sources == ["Hi.", "Hi. You? Fine.", "Again."]


def test_a_rule_text_is_asked_about_until_it_is_answered(monkeypatch):
    typed = "Rule.\n\nMay I?\nYes\nOther.\nStory.\nQ?\n"
    sources = sources_of("sharc", typed, ["Bees?", "No", "Yes"], monkeypatch)
    assert sources == ["May I? Rule.", "May I? Rule. Bees? Yes", "Q? Other. Story."]


def test_fields_need_a_yes_or_a_no(monkeypatch):
    typed = "Rule.\n\nMay I?\nperhaps\nN\n"
    sources = sources_of("sharc_fields", typed, ["Bees?", "No"], monkeypatch)
    assert sources == ["question: May I?\nrule: Rule.", "question: May I?\nrule: Rule.\nno: Bees?"]


def test_pairs_have_no_history_and_a_prompt_for_each_column(monkeypatch):
    sources = sources_of("pairs", "a\nb\n\nc\n", "xy", monkeypatch, ["subject", "body"])
    assert sources == ["a b", "c"]


def test_chat_shows_the_uncovering_and_no_escape_codes(trained, command, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a b c\n"))
    status, output, _ = command("chat", "--model", trained, "--show", "--min_length", 5)
    lines = output.splitlines()
    assert (status, [line.count("_") for line in lines]) == (0, [5, 4, 3, 2, 1, 0, 0])
    assert lines[-1].startswith("model: ")

    monkeypatch.setattr("sys.stdin", io.StringIO("a\n"))
    monkeypatch.setattr(
        Model, "attempts", lambda *_, **__: [Generation("", "\x1b[2J", [], [], False)]
    )
    assert command("chat", "--model", trained)[1] == "model: \\x1b[2J\n"


def test_a_notebook_shows_order_and_confidence_and_text_as_text():
    generation = Generation("<b>$1 & $2", "<i>", [1, 2], [-1, 3], False, ["<", "x"], [0, -0.6931])
    shown = generation._repr_html_()
    for part in ("&lt;b&gt;<span>$</span>1 &amp;", "&lt;i&gt;", "&lt;<br>", "given", "step 3, 50%"):
        assert part in shown
    assert Generations([generation] * 21)._repr_html_() == 20 * shown + "<div>and 1 more</div>"


def test_uncovering_shows_each_step():
    assert uncovering(["x", "y", "z"], [2, 0, 2]) == {0: "_ y _", 2: "x y z"}
