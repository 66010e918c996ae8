"""`label --teacher` and `serve --fallback`, against stand-ins."""

import asyncio
import json
import threading
import time
from dataclasses import replace

import pytest
from stand_in import Raw, chat_server
from support import train_arguments, write_table
from test_served_requests import engine_of, model, post  # noqa: F401

import bison_jax
from bison_jax.commands import label
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.chances import Confidence
from bison_jax.inference.generation import Generation
from bison_jax.labelling.answers_file import AnswersFile
from bison_jax.labelling.prompt import Prompt
from bison_jax.labelling.teacher import Address, Teacher
from bison_jax.records import outline
from bison_jax.records.schema import CONSTANT, ITEM, NUMBER, TEXT, Field, Schema, Shape
from bison_jax.serving.fallback import Fallback
from bison_jax.training import updating

KEY = "sk-made-up-12345"
TEXTS = [f"text {number}" for number in range(12)]
PAIRS = [(f"{count} {item}", json.dumps({"item": item, "count": count})) for count, item in
         [(2, "pears"), (3, "red apples"), (4, "plums")]]  # fmt: skip


@pytest.fixture
def ask(command, tmp_path, monkeypatch):
    """Runs `label` with a teacher, and returns the status, the log and the labels by source."""
    monkeypatch.setenv("BISON_TEACHER_KEY", KEY)
    output = tmp_path / "labelled.jsonl"

    def run(url, *flags, texts=TEXTS, examples=None):
        write_table(tmp_path / "texts.csv", [("source",), *((text,) for text in texts)])
        if examples:
            file = write_table(tmp_path / "pairs.csv", [("source", "target"), *examples])
            flags += ("--examples", file)
        files = ("--input", tmp_path / "texts.csv", "--output", output)
        teacher = ("--teacher", url, "--teacher_model", "big", "--about", "Shout it.")
        status, printed, log = command("label", *files, *teacher, *flags)
        written = "".join(path.read_text() for path in tmp_path.iterdir() if path.is_file())
        assert KEY not in printed + log + written
        return status, log, {x: row["target"] for x, row in AnswersFile(output).rows.items()}

    return run


def test_each_text_is_paid_for_once(ask, tmp_path):
    with chat_server(str.upper) as server:
        status, log, labels = ask(server.url, "--count", 5, texts=[*TEXTS, "Text  0", " "])
        assert (status, len(labels), len(server.requests)) == (0, 5, 5)
        assert f"Sending 5 texts to big at {server.url}." in log
        assert ask(server.url, "--count", 5)[2] == labels
        assert len(server.requests) == 5

        with (tmp_path / "labelled.jsonl").open("a") as file:
            file.write('{"source": "text 11", "tar')  # as a kill leaves it
        assert ask(server.url)[2] == {text: text.upper() for text in TEXTS}
    assert sorted(request["source"] for request in server.requests) == sorted(TEXTS)
    assert f"Bearer {KEY}" in server.requests[0]["headers"]


def test_the_prompt_has_the_task_the_nearest_pairs_and_the_schema(ask):
    known = dict(PAIRS) | {"4 plums": '{"item": "plum", "count": 4}'}
    replies = known | {"7 green apples": '```json\n{"item":"green apples","count":7}\n```'}
    with chat_server(replies.get) as server:
        _, log, labels = ask(server.url, texts=["7 green apples", "2 Pears"], examples=PAIRS)
    assert labels == {"7 green apples": '{"item": "green apples", "count": 7}'}
    assert log.index("Sending 4 texts") < log.index("agrees exactly with 2 of 3")

    system, *turns = server.requests[-1]["messages"]
    assert "Shout it." in system["content"]
    assert '"count":{"type":["number"]}' in system["content"]
    assert [turn["content"] for turn in turns[-3:]] == [*PAIRS[1], "7 green apples"]
    for request in server.requests[:3]:  # The trial gives no answer away.
        assert known[request["source"]] not in [turn["content"] for turn in request["messages"]]


def test_an_answer_that_does_not_fit_is_asked_for_once_more(ask):
    cut_off = {"message": {"content": PAIRS[0][1]}, "finish_reason": "length"}
    replies = {
        "mended": ['{"item": "x", "count": "two"}', '{"item": "x", "count": 2}'],
        "other key": ['{"thing": "x"}'] * 2,
        "prose": ["Sure!", cut_off],
    }
    replies |= {source: [target] for source, target in PAIRS}
    with chat_server(lambda source: replies[source].pop(0)) as server:
        texts = ["mended", "other key", "prose"]
        status, log, labels = ask(server.url, texts=texts, examples=PAIRS)
        assert (status, list(labels)) == (0, ["mended"])
        assert "2 are left out" in log
        assert "'count' must be of the type number" in server.requests[4]["messages"][0]["content"]
        assert "Nothing is left" in ask(server.url, texts=texts, examples=PAIRS)[1]
    assert len(server.requests) == 9


def test_passing_faults_are_retried(ask, monkeypatch):
    monkeypatch.setattr(label, "_SECONDS_FOR_AN_ANSWER", 1)
    no_temperature = Raw(400, {"error": {"param": "temperature", "message": "No."}})
    faults = [Raw(429), Raw(503), None, no_temperature]

    def reply(source):
        return (faults.pop(0) or time.sleep(1.5) or "late") if faults else "A"

    with chat_server(reply) as server:
        assert ask(server.url, texts=["a"])[2] == {"a": "A"}
    assert "temperature" not in server.requests[-1]


@pytest.mark.parametrize(
    ("response", "status", "message", "requests"),
    [
        (Raw(401, {"error": {"message": f"Bad key {KEY}."}}), 2, "Check the key in BISON_", 1),
        (Raw(404), 2, "Check the model's name", 1),
        (Raw(429), 1, "A rate limit or a quota", 7),
        (Raw(200, {"status": "ready"}), 2, "does not answer as OpenAI's chat route", 1),
        (Raw(400, {"error": {"message": "No such model."}}), 2, "No such model", 12),
    ],
)
def test_a_lasting_fault_is_named(ask, response, status, message, requests):
    with chat_server(lambda source: response) as server:
        result = ask(server.url)
    assert (result[0], result[2], len(server.requests)) == (status, {}, requests)
    assert message in result[1]


def test_a_teacher_that_never_fits_is_not_paid_to_the_end(ask):
    with chat_server(lambda source: " ") as server:
        status, log, _ = ask(server.url, texts=[f"text {number}" for number in range(500)])
    assert status == 2 and "20 texts in a row" in log
    assert len(server.requests) < 60


def test_answers_before_a_fault_are_kept(ask):
    with chat_server(lambda source: Raw(403) if source == TEXTS[-1] else "ok") as server:
        status, log, labels = ask(server.url)
    assert (status, len(labels)) == (2, 11)
    assert "The same command goes on" in log


def test_nothing_goes_to_another_address_and_no_other_key_is_sent(ask, monkeypatch):
    with chat_server(str.upper) as other:
        for name in ("OPENAI_BASE_URL", "http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, other.url)
        for name in ("no_proxy", "NO_PROXY", "BISON_TEACHER_KEY"):
            monkeypatch.delenv(name, raising=False)
        for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_CUSTOM_HEADERS"):
            monkeypatch.setenv(name, "Account: secret")
        moved = Raw(307, headers=[("location", f"{other.url}/chat/completions")])
        with chat_server(lambda source: moved) as server:
            status, log, _ = ask(server.url)
    assert status == 2 and "another address" in log
    assert not other.requests
    assert "secret" not in server.requests[0]["headers"]


@pytest.mark.parametrize("url", ["", "127.0.0.1:9", f"http://me:{KEY}@127.0.0.1:9", "http://[/"])
def test_a_bad_address_is_refused_unquoted(ask, url):
    status, log, _ = ask(url)
    assert status == 2 and "--teacher must" in log


def test_another_file_is_not_added_to(command, tmp_path):
    output = tmp_path / "mine.jsonl"
    output.write_text('{"source": "a", "target": "b"}')
    texts = write_table(tmp_path / "texts.csv", [("source",), ("a",)])
    with chat_server(str.upper) as server:
        teacher = ("--teacher", server.url, "--teacher_model", "big", "--about", "x")
        status, _, log = command("label", "--input", texts, "--output", output, *teacher)
    assert status == 2 and "no teacher's row" in log
    assert output.read_text() == '{"source": "a", "target": "b"}'


@pytest.mark.parametrize(
    "columns", [{"source": "2", "target": "1"}, {"source": "a,b", "target": "c,d", "has_fields": 1}]
)
def test_a_teachers_file_suits_a_model_with_any_columns(tmp_path, columns):
    AnswersFile(tmp_path / "a.jsonl").add("x", '{"c": 1}', "big")
    rows = list(pairs.read(str(tmp_path / "a.jsonl"), ReadRequest(**columns)))
    assert rows == [Example("x", '{"c": 1}', labelled_by="big")]


def test_the_report_and_the_card_name_the_teacher(trained, tmp_path, command):
    answers = AnswersFile(tmp_path / "new.jsonl")
    old = updating.splits_of(bison_jax.get_config(trained))["train"][0]
    for source in (old.source, "e f g", "f g e"):
        answers.add(source, "e", "big")
    config = updating.config_for(str(trained))
    config.data.train, config.train.epochs = answers.path, 1
    status, _, log = command("train", *train_arguments(config, tmp_path / "run"))
    assert status == 0
    assert "2 of its run's rows are model-labelled: 2 by big." in log  # A person's label stays.
    assert "model-labelled: 2 by `big`" in (tmp_path / "run/model/README.md").read_text()


def test_a_models_own_files_give_the_outline_of_its_records():
    fields = [
        Field(("kind",), CONSTANT, '"trip"'),
        Field(("stops", ITEM, "days"), NUMBER),
        Field(("name",), TEXT),
    ]
    shapes = {("name",): Shape(default="null", repeats=True)}
    found = outline.outline_of_schema(Schema(tuple(fields), shapes))
    for record in ({"kind": "x", "stops": [{"days": 2}]}, {"name": None}, {"name": ["a", "b"]}):
        assert outline.misfit(record, found) is None
    assert "'days' must be" in outline.misfit({"stops": [{"days": "2"}]}, found)
    assert "unknown key 'city'" in outline.misfit({"stops": [{"city": "x"}]}, found)


def fallback_to(server, seconds=30, kept=None):
    teacher = Teacher(Address(server.url, "big"), Prompt("x", [], None), seconds, retries=0)
    return Fallback(teacher, 0.9, seconds, kept)


def own(source, p_correct, **fields):
    return Generation(source, "own", [], [], truncated=False, p_correct=p_correct, **fields)


def test_only_what_is_unsure_is_passed_on_and_kept(tmp_path):
    generations = [
        own("sure", 0.95),
        own("unsure", 0.5),
        own("unsure", 0.5),
        own("strange", 0, unfamiliar=True),
        own("fails", 0.25),
    ]

    async def answer_all(fallback):
        return [await fallback.answer(each, may_pass_on=True) for each in generations]

    with chat_server(lambda source: Raw(500) if source == "fails" else source.upper()) as server:
        fallback = fallback_to(server, kept=AnswersFile(tmp_path / "kept.jsonl"))
        answers = asyncio.run(answer_all(fallback))
    assert [(each.text, each.p_correct, each.answered_by) for each in answers] == [
        ("own", 0.95, "model"),
        *[(text, None, "fallback") for text in ("UNSURE", "UNSURE", "STRANGE")],
        ("own", 0.25, "model"),
    ]
    assert [request["source"] for request in server.requests] == ["unsure", "strange", "fails"]
    assert list(AnswersFile(tmp_path / "kept.jsonl").rows) == ["unsure", "strange"]
    assert fallback.shares() == {"answered_locally": 0.2, "passed_on": 0.6, "fallback_failed": 0.2}


def test_a_slow_fallback_holds_up_no_other_request():
    has_ended = threading.Event()

    async def both(fallback):
        slow = asyncio.create_task(fallback.answer(own("slow", 0.1), True))
        quick = await fallback.answer(own("quick", 0.1), True)
        assert not slow.done()
        return quick, await slow

    with chat_server(lambda x: "big" if x == "quick" or has_ended.wait(30) else "") as server:
        quick, slow = asyncio.run(both(fallback_to(server, seconds=2)))
        has_ended.set()
    assert (quick.text, slow.text, slow.p_correct) == ("big", "own", 0.1)


def test_the_routes_say_who_answered(engine_of):  # noqa: F811
    def posted(path, **body):
        engine = engine_of()
        engine.model = replace(engine.model, confidence=Confidence(Calibration(0.0, -1.0)))
        engine.fallback = fallback_to(server)
        return post(engine, path, **body)[1]

    with chat_server(lambda source: '{"a": 1}') as server:
        too_long = "a " * 50
        rows = posted("/generate", sources=["a", too_long, ""])["generations"]
        assert [row["answered_by"] for row in rows] == ["fallback", "fallback", "model"]
        assert rows[0]["value"] == {"a": 1}
        answer = posted("/v1/chat/completions", messages=[{"role": "user", "content": too_long}])
        assert answer["choices"][0]["message"]["content"] == '{"a": 1}'
        assert answer["bison"]["answered_by"] == "fallback"
        (row,) = posted("/generate", sources=["a"], template="a _")["generations"]
        assert row["answered_by"] == "model"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--below 0.5", "no effect without --fallback"),
        ("--fallback http://127.0.0.1:9", "needs --fallback_model"),
        ("--fallback http://127.0.0.1:9 --fallback_model m --below 90", "from 0 to 1"),
        ("--fallback http://127.0.0.1:9 --fallback_model m", "has no p_correct"),
    ],
)
def test_a_fallback_that_cannot_work_is_refused(trained, command, flags, message):
    status, _, log = command("serve", "--model", trained, "--port", 0, *flags.split())
    assert status == 2 and message in log
