"""The page in a real browser, with each sort of model. Here the server runs in a thread."""

import contextlib
import shutil
import socket
import threading
from dataclasses import replace

import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from support import QUIET_BROWSER, ROOT, need

import bison_jax
from bison_jax.serving.access import Access
from bison_jax.serving.app import make_app
from bison_jax.serving.engine import Engine


def released(name, **settings):
    model = bison_jax.load(ROOT / "tests/released" / name / "model")
    return model.with_codec(replace(model.codec, settings=replace(model.settings, **settings)))


@pytest.fixture(scope="module")
def browser():
    need(shutil.which("chromium"), "needs Chromium")
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET_BROWSER
        )


@contextlib.contextmanager
def page_of(browser, model, key=""):
    app = make_app(Engine(model, {"strategy": None, "batch_size": 1}), "model", Access(key))
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        page = browser.new_page(viewport={"width": 360, "height": 700}, reduced_motion="reduce")
        page.sent, errors = [], []
        page.on(
            "request", lambda x: x.url.endswith("explain") and page.sent.append(x.post_data_json)
        )
        page.on("pageerror", errors.append)
        try:
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/")
            yield page
        finally:
            page.close()
            server.should_exit = True
            thread.join()
    assert not errors


def settle(page):
    page.evaluate("new Promise(requestAnimationFrame)")
    expect(page.locator("#status")).to_be_empty()


def say(page, *texts):
    for text in texts:
        page.fill("#reply", text)
        page.press("#reply", "Enter")
        settle(page)


def test_a_model_of_pairs(browser, trained):
    with page_of(browser, bison_jax.load(trained)) as page:
        expect(page.locator("#help")).to_contain_text("like those under “source”")
        say(page, "", " ")
        page.fill("#reply", " a b\n\tc")
        page.dblclick("#send")
        expect(page.locator(".facts")).to_contain_text("inished.")
        settle(page)
        assert [sent["source"] for sent in page.sent] == [" a b\n\tc"]
        assert page.inner_text("#source") == " a b\n\tc"
        expect(page.locator("#one-order")).to_be_visible()
        assert page.locator("#step").bounding_box()["height"] >= 44

        page.fill("#template", "d its _")
        page.click("text=Fill it")
        expect(page.locator("#said dd.model")).to_contain_text("d its")
        say(page, "b")
        assert page.sent[-1]["template"] == "d its _"
        expect(page.locator(".slot bdi").nth(2)).to_have_text("s")
        page.context.grant_permissions(["clipboard-read"])
        page.press(".copy", "Enter")
        assert page.evaluate("navigator.clipboard.readText()") == page.inner_text(".text")

        page.route("**/page/*", lambda route: route.abort())
        say(page, "c d")
        expect(page.locator("#error")).to_contain_text("cannot be reached. See that")
        expect(page.locator("#reply")).to_have_value("c d")
        page.unroute("**/page/*")
        held = []
        page.route("**/page/*", lambda route: held.append(route), times=1)
        page.evaluate("usual = AbortSignal.timeout.bind(AbortSignal); 0")
        page.evaluate("AbortSignal.timeout = () => usual(50); 0")
        say(page, "c d")
        expect(page.locator("#error")).to_contain_text("gave no answer in")
        page.evaluate("AbortSignal.timeout = usual; 0")
        page.click("#restart")
        expect(page.locator("#result")).to_be_hidden()
        expect(page.locator("#said")).to_be_hidden()


def test_a_dialogue_keeps_what_is_typed_or_chosen_meanwhile_and_survives_unlocking(browser):
    with page_of(browser, released("format_2", task="dailydialog"), key="a-key") as page:
        for key, error in (("a\u2013key", "such as a long dash"), ("a-key", "")):
            page.fill("#key", key)
            page.press("#key", "Enter")
            settle(page)
            assert error in page.text_content("#error")
        say(page, "a b")
        held = []
        page.route("**/page/explain", lambda route: held.append(route), times=1)
        page.fill("#reply", "c d")
        page.press("#reply", "Enter")
        page.press("#reply", "Enter")
        page.keyboard.insert_text("typed on")
        page.select_option("#first", "right_to_left")
        while not held:
            page.wait_for_timeout(20)
        held[0].continue_()
        expect(page.locator("article h2")).to_have_text("right_to_left")
        settle(page)
        expect(page.locator("#reply")).to_have_value("typed on")
        page.evaluate("document.getElementById('key').value = 'old'")
        say(page, "e " * 40)
        page.fill("#key", "a-key")
        page.press("#key", "Enter")
        expect(page.locator("#said dd")).to_have_count(6)
        expect(page.locator("#notice")).to_contain_text("was cut")


def test_a_model_of_fields_asks_again_for_a_reply_that_is_unclear(browser):
    with page_of(browser, released("format_3_decisions")) as page:
        say(page, "g h j", "", "i?")
        expect(page.locator("#prompt")).to_have_text("yes or no")
        say(page, "", "maybe")
        expect(page.locator("#prompt")).to_have_text("please type yes or no")
        say(page, "nope")
        assert page.sent[-1]["source"].splitlines()[-1].startswith("no: ")
        expect(page.locator("#said dd.final")).to_have_text("No")


def test_a_baseline_with_several_columns(browser):
    with page_of(browser, released("format_2_baseline", source_column="subject,body")) as page:
        say(page, "", "")
        expect(page.locator("#prompt")).to_have_text("body")
        assert not page.sent
        say(page, "a b c")
        expect(page.locator("#source")).to_have_text("a b c")
        expect(page.locator(".slot").first).to_be_visible()
