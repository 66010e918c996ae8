"""`serve` on loopback: its routes, limits and page, with a real client and a real browser."""

import asyncio
import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import openai
import pytest
import uvicorn
from browsing import chromium, page_at
from playwright.sync_api import expect

import bison_jax
from bison_jax.serving import batcher, limits
from bison_jax.serving.access import Access, origin_of
from bison_jax.serving.app import make_app
from bison_jax.serving.connection import StallTimeoutProtocol
from bison_jax.serving.engine import Engine

KEY = "open sesame"
SOURCES = ["a b c", "b b a d c", "c a a", "d c b a a"]


@contextlib.contextmanager
def serving(model):
    command = [sys.executable, "-m", "bison_jax.serve", "--model", model, "--port", "0"]
    env = os.environ | {"BISON_API_KEY": KEY}
    with subprocess.Popen(
        [*command, "--batch_size", "2"], stderr=subprocess.PIPE, text=True, env=env
    ) as server:
        try:
            ready = (re.search(r"Ready at http://127.0.0.1:(\d+)/", x) for x in server.stderr)
            server.port, server.log = int(next(filter(None, ready))[1]), []
            threading.Thread(target=lambda: server.log.extend(server.stderr), daemon=True).start()
            yield server
        finally:
            server.kill()


@pytest.fixture(scope="module")
def server(paper):
    with serving(paper) as server:
        yield server


@pytest.fixture(scope="module")
def model(paper):
    return bison_jax.load(paper)


def send(server, path, body, key=KEY, method="POST"):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=120)
    content = json.dumps(body) if isinstance(body, dict) else body
    connection.request(method, path, content, {"Authorization": f"Bearer {key}"})
    return connection


def ask(*arguments, **options):
    with contextlib.closing(send(*arguments, **options)) as connection:
        response = connection.getresponse()
        return response.status, json.loads(response.read())


def test_clients_at_once_get_pythons_outputs_and_scores(server, model):
    bodies = [{"sources": [source], "min_length": i % 3} for i, source in enumerate(8 * SOURCES)]
    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(lambda body: ask(server, "/generate", body), bodies))
    for body, (status, answer) in zip(bodies, answers, strict=True):
        (expected,), (row,) = model.generate(**body), answer["generations"]
        assert (status, row["output"], row["token_ids"]) == (200, expected.text, expected.token_ids)
    _, answer = ask(server, "/score", {"sources": SOURCES[:2], "targets": ["a", ""]})
    expected = [each.score for each in model.score(SOURCES[:2], ["a", ""])]
    assert answer["scores"] == pytest.approx(expected, abs=1e-4)
    assert ask(server, "/health", None, key="", method="GET")[0] == 200


def test_openais_client_works(server, model):
    address = f"http://127.0.0.1:{server.port}/v1"
    direct = openai.DefaultHttpxClient(trust_env=False)
    client = openai.OpenAI(base_url=address, api_key=KEY, http_client=direct, max_retries=0)
    (listed,) = client.models.list()
    complete = lambda **more: client.completions.create(model=listed.id, **more)  # noqa: E731
    found = complete(prompt=SOURCES, temperature=0, logprobs=1, extra_body={"min_length": 2})
    expected = model.generate(SOURCES, min_length=2)
    assert [choice.text for choice in found.choices] == [each.text for each in expected]
    assert found.choices[0].logprobs.token_logprobs == pytest.approx(
        expected[0].log_probs, abs=1e-4
    )
    assert found.usage.completion_tokens == sum(len(each.tokens) for each in expected)
    (chunk,) = complete(prompt="a b c", max_tokens=1, stream=True, extra_body={"min_length": 1})
    assert (chunk.choices[0].text, chunk.choices[0].finish_reason) == (
        expected[0].tokens[0],
        "length",
    )
    stopped = complete(prompt="a b c", stop=" ", logprobs=0, extra_body={"min_length": 2})
    (choice,) = stopped.choices
    assert stopped.usage.completion_tokens == len(choice.logprobs.tokens) == 1
    assert (choice.text, choice.finish_reason) == (expected[0].tokens[0], "stop")
    with pytest.raises(openai.BadRequestError, match="no presence_penalty") as refusal:
        complete(prompt="a", presence_penalty=1)
    assert refusal.value.type == "invalid_request_error"
    for odd in ({"seed": -1}, {"top_p": 0}, {"temperature": 0, "top_p": 1}):
        texts = [
            x.text for x in complete(prompt="a b c", extra_body={"min_length": 2}, **odd).choices
        ]
        assert texts == [expected[0].text]
    assert len(complete(prompt="a", temperature=0, n=2).choices) == 2
    assert client.models.retrieve(listed.id) == listed
    messages = [{"role": x, "content": "d d"} for x in ("system", "user", "assistant")]
    messages.append({"role": "user", "content": [{"type": "text", "text": "a b c"}]})
    chat = {"model": "any", "messages": messages, "extra_body": {"min_length": 2}}
    answer = client.chat.completions.create(**chat, logprobs=True)
    (chunk,) = client.chat.completions.create(**chat, stream=True)
    assert answer.choices[0].message.content == chunk.choices[0].delta.content == expected[0].text
    for each in (answer, chunk):
        type(each).model_validate(each.to_dict())
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{" * 2**19, 422, "JSON object"),
        (b"[" * 2**19, 422, "JSON object"),
        (b" " * (limits.MAX_BODY_BYTES + 1), 413, "larger than"),
        (iter([b" " * limits.MAX_BODY_BYTES, b" "]), 413, "larger than"),
        ({"sources": "a"}, 422, "sources: Input should be a valid list"),
        ({"sources": ["a"] * 65}, 422, "at most 64 sources"),
        ({"sources": ["a" * 20_001]}, 422, "at most 20,000 characters"),
        ({"sources": ["\ud800"]}, 422, "a broken character"),
        ({"sources": ["a"], "\ud800": 1}, 422, "Unknown field"),
        ({"sources": ["a", "b"], "samples": 129}, 422, "fewer"),
        ({"sources": ["a"], "beams": "2"}, 422, "beams: Input should be a valid integer"),
        ({"sources": ["a"], "beams": 17}, 422, "fewer"),
        ({"sources": ["a"], "temprature": 1}, 422, "Did you mean temperature"),
        ({"sources": ["a"], "temperature": float("nan")}, 422, "must be a number"),
        ({"sources": ["a"], "strategy": "mine:margin"}, 422, "built in"),
        ({"sources": ["a"], "template": "_ " * 9}, 422, "9 tokens"),
        ({"sources": ["a"], "template": {"a": 1}}, 422, "template"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(server, body, status, message):
    found, answer = ask(server, "/generate", body)
    assert (found, message in answer["error"]["message"]) == (status, True), answer


@pytest.mark.parametrize("path", ["/generate", "/score", "/page/explain"])
def test_every_route_that_runs_the_model_wants_the_key(server, path):
    assert [ask(server, path, {}, key=key)[0] for key in ("", "é", KEY)] == [401, 401, 422]


@contextlib.contextmanager
def in_a_thread(model, access):
    """With a stand-in for generation, which lists its sources and takes a while over "slow"."""
    engine = Engine(model, {"strategy": None, "batch_size": 8})  # in one lane
    server = uvicorn.Server(
        uvicorn.Config(make_app(engine, "m", access), http=StallTimeoutProtocol)
    )
    server.sources, server.may_end = [], threading.Event()

    def generate(sources, controls):
        server.sources += sources
        assert "slow" not in sources or server.may_end.wait(60)
        return [[bison_jax.Generation(source, "ok", [], [], False)] for source in sources]

    engine._generate, server.batcher = generate, engine._batcher
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server.port = listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield server
        finally:
            server.should_exit = True
            server.may_end.set()
            thread.join()


def test_without_a_key_only_this_machine_and_the_named_sites_are_answered(model):
    with in_a_thread(model, Access(origins=(origin_of("HTTPS://mine.example:443/app"),))) as server:

        def answer(method="POST", **headers):
            connection = http.client.HTTPConnection("127.0.0.1", server.port)
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, "/generate", '{"sources": ["a"]}', named)
            with contextlib.closing(connection), connection.getresponse() as response:
                return response.status, response.getheader("access-control-allow-origin")

        assert answer() == answer(Host="localhost:1", Origin="http://localhost:1") == (200, None)
        others = [{"Origin": "http://other.example"}, {"Origin": "null"}, {"Host": "other.example"}]
        assert [answer(**headers) for headers in others] == [(403, None)] * 3
        allowed = (200, "https://mine.example")
        assert answer(Origin=allowed[1]) == allowed
        assert answer("OPTIONS", Origin=allowed[1], Access_Control_Request_Method="POST") == allowed
        paths = ask(server, "/openapi.json", None, method="GET")[1]["paths"]
        assert {"/generate", "/v1/chat/completions"} <= paths.keys() and "/page/turn" not in paths


def test_a_public_address_needs_a_key_or_a_word(paper, command, monkeypatch):
    monkeypatch.delenv("BISON_API_KEY", raising=False)
    status, _, error = command("serve", "--model", paper, "--host", "0.0.0.0", "--port", 0)
    assert (status, "--allow_anyone" in error) == (2, True)


def test_stalled_clients_are_dropped_and_so_is_the_work_of_those_that_left(model, monkeypatch):
    monkeypatch.setattr(limits, "STALLED_SECONDS", 0.5)

    def wait_until(is_so):
        for _ in range(3000):
            if is_so():
                return
            time.sleep(0.01)
        pytest.fail("It never came about.")

    with in_a_thread(model, Access()) as server:
        slow = send(server, "/generate", {"sources": ["slow"]})
        wait_until(lambda: server.sources)
        leaving = send(server, "/generate", {"sources": ["left"]})
        wait_until(lambda: server.batcher._waiting)
        leaving.close()
        wait_until(lambda: not server.batcher._waiting)
        head = b"POST /generate HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
        for sent in (b"", head[:20], head + b"{"):
            with socket.create_connection(("127.0.0.1", server.port), timeout=30) as stalled:
                stalled.sendall(sent)
                with contextlib.suppress(ConnectionResetError):
                    assert stalled.recv(1) == b""
        server.may_end.set()
        assert slow.getresponse().status == 200 and server.sources == ["slow"]
        slow.close()


def test_a_conversations_source_is_made_of_the_chats_turns(model):
    def source(task, *texts):
        own = model.with_codec(replace(model.codec, settings=replace(model.settings, task=task)))
        messages = [{"role": "assistant" if x.isupper() else "user", "content": x} for x in texts]
        with in_a_thread(own, Access()) as server:
            status, answer = ask(server, "/v1/chat/completions", {"messages": messages})
            return server.sources[0] if status == 200 else answer["error"]["message"]

    assert source("dailydialog", "hi", "HELLO", "bye") == "hi HELLO bye"
    assert source("sharc", "rule", "", "can I?", "DO YOU?", "n") == "can I? rule DO YOU? No"
    assert "one more message from the user: your situation" in source("sharc", "rule")


def test_what_waits_together_runs_together_and_a_full_queue_refuses():
    batches = []

    def invert(items):
        batches.append(items)
        return [1 / item for item in items]

    async def run(queue):
        works = [("x", 1, 1), ("y", 2, 1), ("x", 4, 1), ("y", 0, 1), *4 * [("z", 1, 256)]]
        waits = (queue.results(batcher.Ticket(kind, invert, [x], cost)) for kind, x, cost in works)
        return await asyncio.gather(*waits, return_exceptions=True)

    found = asyncio.run(run(batcher.Batcher()))
    assert batches == [[1, 4], [2, 0], [2], [0], [1], [1], [1]]
    assert found[:3] == [[1], [0.5], [0.25]]
    assert (type(found[3]), type(found[-1])) == (ZeroDivisionError, batcher.ServerBusy)


def test_a_lane_waits_for_the_clients_that_it_has_just_answered(monkeypatch):
    monkeypatch.setattr(batcher, "_MAX_FILL_SECONDS", 60)
    monkeypatch.setattr(batcher, "_MAX_FILL_SHARE", 1e9)
    batches = []

    def echo(items):
        batches.append(items)
        return items

    async def client(queue, number):
        for _ in range(2):
            await queue.results(batcher.Ticket("x", echo, [number], 1))
            await asyncio.sleep(0.01 * number)

    async def run(queue):
        await asyncio.gather(*(client(queue, number) for number in range(3)))

    asyncio.run(run(batcher.Batcher()))
    assert batches == [[0, 1, 2]] * 2


def test_lanes_share_the_load_and_run_at_once():
    batches, both = [], threading.Barrier(2, timeout=60)

    def meet(items):
        batches.append(items)
        both.wait()
        return items

    async def run(queue):
        waits = (queue.results(batcher.Ticket("x", meet, [x], 1)) for x in range(5))
        return await asyncio.gather(*waits)

    assert asyncio.run(run(batcher.Batcher(lanes=2))) == [[x] for x in range(5)]
    assert sorted(batches) == [[0, 1, 2], [3, 4]]


def test_the_page_works_by_keyboard_on_a_phone_and_keeps_text_as_text(server, model):
    source = "b <img src=x onerror=alert(1)> 🙂"
    with chromium() as browser, page_at(browser, f"http://127.0.0.1:{server.port}/") as page:

        def enter(field, text):
            expect(page.locator("#status")).to_be_empty()
            expect(page.locator(field)).to_be_focused()
            page.keyboard.insert_text(text)
            page.keyboard.press("Enter")

        enter("#key", KEY)
        enter("#reply", source)
        expect(page.locator("#said .text")).to_have_text([source, model.generate([source])[0].text])
        expect(page.locator("#source")).to_have_text(source)
        page.focus("#template")
        enter("#template", "_ c _")
        expect(page.locator(".slot")).to_have_count(3)
        expect(page.locator("#status")).to_be_empty()
        page.select_option("#second", "right_to_left")
        expect(page.locator(".slot")).to_have_count(6)

        def covered():
            return page.eval_on_selector_all(".slot", "all => all.map(x => +x.disabled).join('')")

        page.focus("#step")
        assert covered() == "000000"
        page.keyboard.press("ArrowLeft")
        assert covered() == "001100"
        page.keyboard.press("Tab")
        expect(page.locator("#hint")).to_contain_text("attended most to")
        assert page.locator("#source .most").count() >= 1
        assert page.evaluate("[document.images.length, document.body.scrollWidth]") == [0, 360]


def test_sigterm_lets_an_accepted_request_finish(server):
    """The last test, as it ends the server. This request must wait for a compilation."""
    connection = send(server, "/generate", {"sources": ["a b"], "beams": 2, "best": 2})
    assert ask(server, "/health", None, method="GET")[0] == 200
    server.terminate()
    rows = json.loads(connection.getresponse().read())["generations"]
    assert [row["sample"] for row in rows] == [0, 1] and rows[0]["score"] < 0
    assert server.wait(60) == 0
