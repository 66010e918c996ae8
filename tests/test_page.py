"""The page in a real browser, with each sort of model. Here the server runs in a thread."""

import pytest
from browsing import chromium, clipboard, explained, released, say, served_page, settle
from playwright.sync_api import expect

import bison_jax


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def test_a_model_of_pairs(browser, trained):
    with served_page(browser, bison_jax.load(trained)) as page:
        expect(page.locator(".about")).to_contain_text("reads a “source” like those")
        say(page, "", " ")
        page.fill("#reply", " a b\n\tc")
        page.dblclick("#send")
        expect(page.locator("#said .verdict")).to_be_visible()
        settle(page)
        assert [sent["source"] for sent in explained(page)] == [" a b\n\tc"]
        assert page.inner_text("#source") == " a b\n\tc"
        expect(page.locator("#one-order")).to_be_visible()
        assert page.locator("#step").bounding_box()["height"] >= 44

        page.fill("#template", "d its _")
        page.click("text=Fill it")
        expect(page.locator("#said dd.model")).to_contain_text("d its")
        assert explained(page)[-1]["template"] == "d its _"
        expect(page.locator(".slot bdi").nth(2)).to_have_text("s")
        page.press(".copy", "Enter")
        assert clipboard(page) == page.inner_text(".answer .text")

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
        expect(page.locator("#explanation")).to_be_hidden()
        expect(page.locator("#said")).to_be_hidden()


def test_a_dialogue_keeps_what_is_typed_or_chosen_meanwhile_and_survives_unlocking(browser):
    with served_page(browser, released("format_2", task="dailydialog"), key="a-key") as page:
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
        expect(page.locator("#said .note").last).to_contain_text("was truncated")


def test_a_model_of_fields_asks_again_for_a_reply_that_is_unclear(browser):
    with served_page(browser, released("format_3_decisions")) as page:
        say(page, "g h j", "", "i?")
        expect(page.locator("#prompt")).to_have_text("yes or no")
        say(page, "", "maybe")
        expect(page.locator("#prompt")).to_have_text("please type yes or no")
        say(page, "nope")
        assert explained(page)[-1]["source"].splitlines()[-1].startswith("no: ")
        expect(page.locator("#said dt").last).to_have_text("model, final answer")
        expect(page.locator("#said .text").last).to_have_text("No")


def test_a_baseline_with_several_columns(browser):
    with served_page(browser, released("format_2_baseline", source_column="subject,body")) as page:
        say(page, "", "")
        expect(page.locator("#prompt")).to_have_text("body")
        assert not explained(page)
        say(page, "a b c")
        expect(page.locator("#source")).to_have_text("a b c")
        expect(page.locator(".slot").first).to_be_visible()
