"""What a request may hold, what work it may make, and which of its parts fail."""

import argparse
import asyncio
import json
import socket
import threading
from dataclasses import replace

import openai
import pytest
from fastapi.testclient import TestClient

import bison_jax
from bison_jax.commands import serve
from bison_jax.errors import UserError
from bison_jax.inference import planning
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Output
from bison_jax.serving import limits
from bison_jax.serving.access import Access
from bison_jax.serving.app import make_app
from bison_jax.serving.engine import Engine

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "a b"}]


@pytest.fixture(scope="module")
def model(trained):
    return bison_jax.load(trained)


@pytest.fixture
def engine_of(model, monkeypatch):
    """Gives engines whose network writes nothing, so that no program is compiled."""

    def run_chunks(self, chunks):
        nothing = Output(token_ids=[], order=[], log_probs=[], steps=1, score=0.0, finished=True)
        return [[nothing] for chunk in chunks for _ in chunk.jobs]

    monkeypatch.setattr(Decoder, "run_chunks", run_chunks)

    def make(chat="last", **statistics):
        codec = replace(
            model.codec,
            settings=replace(model.settings, chat=chat, cut="nothing"),
            statistics=replace(model.codec.statistics, **statistics),
        )
        return Engine(model.with_codec(codec), {"strategy": None, "batch_size": 8})

    return make


def post(engine, path, **body):
    with TestClient(make_app(engine, "m", Access()), base_url="http://localhost") as client:
        response = client.post(path, json=body)
    return response.status_code, response.json()


def refusal(engine, path, **body):
    status, answer = post(engine, path, **body)
    assert status in (400, 422)
    return answer["error"]["message"]


def echoing(engine):
    def generate(sources, controls):
        return [[bison_jax.Generation(source, source, [], [], False)] for source in sources]

    engine._generate = generate
    return engine


@pytest.mark.parametrize(
    ("chat", "source"),
    [
        (None, "c\nd"),
        ("last", "c\nd"),
        ("system", "e c\nd"),
        ("turns", "a b c\nd"),
        ("all", "e a b c\nd"),
    ],
)
def test_a_chat_is_read_as_in_training(chat, source, engine_of):
    parts = [{"type": "text", "text": text} for text in "cd"]
    turns = zip(("developer", "user", "assistant", "user"), ("e", "a", "b", parts), strict=True)
    messages = [{"role": role, "content": content} for role, content in turns]
    _, answer = post(echoing(engine_of(chat)), CHAT, messages=messages)
    assert answer["choices"][0]["message"]["content"] == source


def test_the_limits_count_the_whole_source_and_its_pieces(engine_of):
    engine = engine_of("turns", split_above=4)
    parts = [{"type": "text", "text": "a" * 15_000}] * 2
    message = refusal(engine, CHAT, messages=[{"role": "user", "content": parts}])
    assert "30,001 characters" in message
    turns = [{"role": "user", "content": "a" * 15_000}] * 2
    assert "30,001 characters" in refusal(engine, CHAT, messages=turns)
    lines = "a b\n" * (limits.MAX_PIECES // 2)
    assert post(engine, "/generate", sources=[lines] * 2)[0] == 200
    assert "1,024 lines" in refusal(engine, "/generate", sources=[lines] * 3)
    assert "256 lines" in refusal(engine, "/generate", sources=[lines], samples=4)


def test_work_under_way_stops_when_its_client_leaves(engine_of, monkeypatch):
    engine = engine_of(split_above=4)
    run_chunks, rounds = Decoder.run_chunks, []
    has_begun, has_left = threading.Event(), threading.Event()

    def slow_chunks(self, chunks):
        rounds.append(chunks)
        has_begun.set()
        assert has_left.wait(60)
        return run_chunks(self, chunks)

    monkeypatch.setattr(Decoder, "run_chunks", slow_chunks)
    monkeypatch.setattr(planning, "EXAMPLES_PER_ROW", 1)

    async def leave_and_ask_again():
        leaving = asyncio.create_task(engine.answer(["a b\n" * 100], {}))
        await asyncio.to_thread(has_begun.wait, 60)
        leaving.cancel()
        has_left.set()
        return await engine.answer(["c"], {})

    ((generation,),) = asyncio.run(leave_and_ask_again())
    assert (generation.source, len(rounds)) == ("c", 2)


@pytest.mark.parametrize("controls", [{}, {"temperature": 1}])
def test_only_the_choices_of_a_faulty_source_fail(controls, engine_of):
    engine, too_long = engine_of(split_above=0), "a " * 999
    status, answer = post(engine, "/v1/completions", prompt=["a", too_long, "b"], n=2, **controls)
    reasons = [choice["finish_reason"] for choice in answer["choices"]]
    assert (status, reasons) == (200, ["stop", "stop", "error", "error", "stop", "stop"])
    assert "tokens that this model reads" in answer["choices"][2]["error"]["message"]
    assert "tokens that this model reads" in refusal(engine, "/v1/completions", prompt=too_long)
    rows = post(engine, "/generate", sources=[too_long, "a"])[1]["generations"]
    assert [(row["source"], row["output"]) for row in rows] == [(too_long, None), ("a", "")]


def test_neutral_values_are_accepted_and_others_are_refused(engine_of):
    engine = echoing(engine_of())
    neutral = {"tools": [], "tool_choice": "auto", "store": False, "top_logprobs": 0}
    neutral |= {"response_format": {"type": "text"}, "modalities": ["text"], "metadata": {"a": "b"}}
    assert post(engine, CHAT, messages=HELLO, **neutral)[0] == 200
    for name, value in {"functions": [{}], "top_logprobs": 2}.items():
        assert f"no {name}" in refusal(engine, CHAT, messages=HELLO, **{name: value})


def test_openais_client_reads_tool_calls_and_no_call_is_given_that_the_request_rules_out(engine_of):
    engine = echoing(engine_of())
    calls = json.dumps([{"name": "dim", "arguments": {"level": 10}}] * 2)
    answering = bison_jax.Generation("a", calls, [], [], False)
    echo = engine._generate
    engine._generate = lambda xs, controls: [[answering]] if [*xs] == ["a"] else echo(xs, controls)
    messages = [{"role": "user", "content": "a"}]
    dim, other = ({"type": "function", "function": {"name": name}} for name in ("dim", "other"))
    with TestClient(make_app(engine, "m", Access()), base_url="http://localhost") as http:
        answer = http.post(CHAT, json={"messages": messages, "tools": [dim, other]}).json()
    (choice,) = openai.types.chat.ChatCompletion.model_validate(answer).choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    called = [(x.function.name, x.function.arguments) for x in choice.message.tool_calls]
    assert called == [("dim", '{"level": 10}')] * 2

    _, answer = post(engine, CHAT, messages=messages, tools=[dim], tool_choice="none")
    assert answer["choices"][0]["message"]["content"] == calls
    assert "called 'dim'" in refusal(engine, CHAT, messages=messages, tools=[other])
    assert "called 'dim'" in refusal(
        engine, CHAT, messages=messages, tools=[dim], tool_choice=other
    )
    assert "called no tool" in refusal(engine, CHAT, messages=HELLO, tool_choice="required")


@pytest.mark.parametrize("kind", ["json_object", "json_schema"])
def test_a_json_format_needs_a_model_that_writes_json(kind, engine_of):
    body = {"messages": HELLO, "response_format": {"type": kind, "json_schema": {"name": "A"}}}
    assert post(echoing(engine_of(json_keys=())), CHAT, **body)[0] == 200
    assert "not trained to write JSON" in refusal(engine_of(), CHAT, **body)


def test_the_pages_refusals_are_in_plain_words(engine_of):
    message = refusal(engine_of(), "/page/explain", source="a" * 20_001)
    assert message.startswith("A text may have at most 20,000 characters. Shorten it")


def test_windows_is_asked_for_a_port_that_nobody_shares(trained, monkeypatch):
    options = []

    class Socket(socket.socket):
        def setsockopt(self, level, option, value):
            options.append(option)

    parser = argparse.ArgumentParser()
    serve.add_arguments(parser)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = ["--model", str(trained), "--port", str(taken.getsockname()[1])]
        monkeypatch.setattr(socket, "SO_EXCLUSIVEADDRUSE", -5, raising=False)
        monkeypatch.setattr(socket, "socket", Socket)
        with pytest.raises(UserError, match="another --host or --port"):
            serve.run(parser.parse_args(words))
    assert options == [-5]
