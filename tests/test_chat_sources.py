"""A chat gives the same source in training, in a file for a model, and in a conversation."""

import argparse
import json
from types import SimpleNamespace

import pytest

from bison_jax import formats
from bison_jax.commands import input_files
from bison_jax.config import DataConfig
from bison_jax.data import pairs
from bison_jax.data.examples import ReadRequest, chat_parts_of
from bison_jax.errors import UserError
from bison_jax.tasks import TASKS, load_splits

ROLES = {"s": "system", "u": "user", "a": "assistant"}


def messages(*turns):
    """Makes "u:Hi" a message of the user."""
    return [{"role": ROLES[turn[0]], "content": turn[2:]} for turn in turns]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def write_chats(path, chats):
    return write(path, [{"messages": messages(*chat)} for chat in chats])


def read(path, **request):
    return [row[:2] for row in pairs.read(path, ReadRequest(**request))]


def settings_of(chat, task="pairs", source="source"):
    return SimpleNamespace(chat=chat, task=task, source_column=source, source_columns=[source])


def sources_for(settings, path):
    flags = argparse.Namespace(input=path, task=None, source=None, encoding=None, sheet=None)
    return [row.source for row in input_files.read_examples(flags, settings)]


@pytest.mark.parametrize(
    ("before", "parts", "source"),
    [
        ([], "last", "q7"),
        (["s:Be brief."], "last", "q7"),
        (["s:Be brief.", "u:An example", "a:Its answer"], "last", "q7"),
        (["s:Rule {}."], "system", "Rule 7. q7"),
        (["s:Be brief.", "u:Hi {}", "a:Yes?"], "turns", "Hi 7 Yes? q7"),
        (["s:Rule {}.", "u:Hi {}", "a:Yes?"], "all", "Rule 7. Hi 7 Yes? q7"),
    ],
)
def test_the_source_has_what_differs_between_the_chats(before, parts, source, tmp_path):
    chats = [[turn.format(n) for turn in (*before, "u:q{}", "a:a{}")] for n in range(8)]
    train = write_chats(tmp_path / "train.jsonl", chats)
    dev = write_chats(tmp_path / "dev.jsonl", chats[7:])  # By itself, one chat shows no difference.
    data = load_splits(DataConfig(train=train, dev=dev))
    assert data["train"][7][:2] == data["dev"][0][:2] == (source, "a7")
    assert chat_parts_of(data["train"]) == parts
    assert sources_for(settings_of(parts), dev) == [source]
    assert sources_for(settings_of(parts, source="messages"), dev) == [source]


def test_a_stray_system_message_is_left_out_and_counted(tmp_path, caplog):
    chats = [["s:Be brief." if n else "s:Test", f"u:q{n}", "a:a"] for n in range(40)]
    data = DataConfig(train=write_chats(tmp_path / "a.jsonl", chats), eval_limit=0)
    assert [row.source for row in load_splits(data)["train"][:2]] == ["q0", "q1"]
    assert "differ in 1 of the 40 chats" in caplog.text and "data.chat=system" in caplog.text
    data.chat = "system"
    assert load_splits(data)["train"][0].source == "Test q0"


def test_a_run_of_format_4_keeps_its_rows_and_its_model_its_sources(tmp_path):
    chat = messages("s:Be brief.", "u:", "a:x")
    chat[1]["content"] = [{"type": "text", "text": "the"}, {"type": "text", "text": "king"}]
    path = write(tmp_path / "a.jsonl", [{"messages": chat, "rejected": True}])
    (row,) = load_splits(DataConfig(train=path), formats.row_rules(4))["train"]
    assert (row.source, row.chat) == ("Be brief. the king", "system")
    path = write_chats(tmp_path / "b.jsonl", [["s:Be brief.", "u:q"]])
    assert sources_for(settings_of(None), path) == ["Be brief. q"]


@pytest.mark.parametrize(
    "shape",
    [
        lambda role, text: {"role": role, "content": [{"type": "text", "value": text}]},
        lambda role, text: {"role": role, "content": [{"type": "input_text", "text": text}]},
        lambda role, text: {"role": role.upper(), "content": {"type": "text", "text": text}},
        lambda role, text: {"role": role.replace("assistant", "model"), "parts": [{"text": text}]},
        lambda role, text: {"from": role.replace("user", "human"), "value": text},
    ],
)
def test_chats_may_have_any_usual_shape(shape, tmp_path):
    chats = [[shape("user", f"q{n}"), shape("assistant", f"a{n}")] for n in range(2)]
    (tmp_path / "bare.json").write_text(json.dumps(chats))
    paths = [
        str(tmp_path / "bare.json"),
        write(tmp_path / "bare.jsonl", chats),
        write(tmp_path / "lines.json", chats),
        write(tmp_path / "named.jsonl", [{"Conversations": chat} for chat in chats]),
    ]
    for path in paths:
        assert read(path) == [("q0", "a0"), ("q1", "a1")]


def test_a_chats_provenance_is_not_taken_for_its_source(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"source": "forum", "messages": messages("u:q", "a:a")}])
    assert read(path) == [("q", "a")]
    assert sources_for(settings_of("last"), path) == ["q"]


def test_a_chat_may_be_spread_over_columns(tmp_path):
    rows = [{"p": messages("s:Be brief.", f"u:q{n}"), "c": messages(f"a:a{n}")} for n in range(2)]
    assert read(write(tmp_path / "a.jsonl", rows), source="p", target="c")[0] == ("q0", "a0")
    rows = [{"system": f"Rule {n}.", "messages": messages("u:q", "a:a")} for n in range(2)]
    assert read(write(tmp_path / "b.jsonl", rows))[0] == ("Rule 0. q", "a")


@pytest.mark.parametrize(
    ("content", "found"),
    [([{"type": "image", "value": "a.png"}], "type 'image'"), ({"value": 5, "unit": "kg"}, "JSON")],
)
def test_what_is_no_text_is_refused_with_its_place(content, found, tmp_path):
    chat = [{"role": "user", "content": content}, *messages("a:x")]
    with pytest.raises(UserError, match=f"line 1, message 1: .*{found}"):
        read(write(tmp_path / "a.jsonl", [{"messages": chat}]))


def test_a_model_with_its_own_conversation_reads_a_file_of_chats_by_it(tmp_path):
    path = write_chats(tmp_path / "a.jsonl", [["s:Be brief.", "u:rule", "u:", "u:can I?"]])
    assert sources_for(settings_of("last", "sharc"), path) == ["can I? rule"]


def test_a_conversation_asks_for_what_the_model_reads():
    conversation = TASKS["pairs"].begin_conversation(settings_of("all"))
    assert next(conversation).startswith("system message")
    sent = [conversation.send(text) for text in ("Rule 7.", "Hi 7", "Yes?", "q7")]
    assert sent == ["you", "Rule 7. Hi 7", "you", "Rule 7. Hi 7 Yes? q7"]
