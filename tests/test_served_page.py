"""The served page says what went wrong, and nothing of one conversation reaches into the next."""

import pytest
from browsing import (
    MARKUP,
    chromium,
    explained,
    released,
    say,
    served_page,
    settle,
    untrained_editor,
    with_settings,
)
from playwright.sync_api import expect

from bison_jax.serving.page import next_turn


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def page(browser, backbone):
    model = with_settings(untrained_editor(backbone), about=MARKUP, example="a b c")
    with served_page(browser, model) as page:
        yield page


def test_it_shows_its_owners_words_and_asks_for_a_source(page):
    expect(page.locator(".about")).to_have_text(MARKUP)
    say(page, " ")
    expect(page.locator("#error")).to_contain_text("Type a text")
    expect(page.locator("#error")).to_be_in_viewport()
    page.click("text=Try it")
    expect(page.locator("#said .verdict")).to_be_in_viewport()
    assert [body["source"] for body in explained(page)] == ["a b c"]


def test_a_text_that_is_too_long_is_told_its_line_and_is_kept(page):
    source = f"a b\n\n{'a b c d e f g h ' * 5}\nc"
    say(page, source)
    expect(page.locator(".failed")).to_contain_text("Line 3 has a sentence that is too long")
    expect(page.locator(".failed")).to_contain_text("h a b c d e f”")
    expect(page.locator("#reply")).to_have_value(source)
    say(page, "a\n" + "b" * 20_000)
    expect(page.locator("#error")).to_contain_text(
        "20,000 characters, and the text passes that in line 2"
    )


def test_a_token_of_a_split_source_lights_its_origin_in_its_own_piece(page):
    source = "1. a b c d\n---\nd c b a\ne a"
    say(page, source)
    assert page.inner_text("#source") == source
    before_origin = """(origin) => {
        const range = new Range();
        range.setStart(origin.parentNode, 0);
        range.setEndBefore(origin);
        return range.toString();
    }"""
    page.locator(".slot", has_text="e").first.hover()
    expect(page.locator("#hint")).to_contain_text("It was copied from “e”")
    assert page.eval_on_selector("#source .most", before_origin) == "1. a b c d\n---\nd c b a\n"
    page.locator(".slot").first.hover()
    expect(page.locator("#source .most")).to_have_text("a")
    assert page.eval_on_selector("#source .most", before_origin) == "1. "
    say(page, "---")
    expect(page.locator(".answer .text")).to_have_text("---")


def test_the_demo_asks_for_no_situation():
    model = released("format_2", task="demo")
    assert next_turn(model, ["A rule."])["prompt"] == "your question"
    assert next_turn(model, ["A rule.", "May I?"]) == {"source": "May I? A rule."}
    assert next_turn(model, ["A rule.", "May I?", "Do you?"])["prompt"] == "yes or no"
    assert next_turn(model, ["A rule.", "May I?", "Do you?", "n", "No"]) == {}


def test_a_model_of_chats_gets_its_example_after_an_empty_system_message(browser):
    with served_page(browser, released("format_2", chat="all", example="a b")) as page:
        page.click("text=Try it")
        expect(page.locator(".answer")).to_have_count(1)
        expect(page.locator("#prompt")).to_have_text("you")
        assert [body["source"] for body in explained(page)] == ["a b"]


def test_a_template_and_a_conversation_end_when_the_next_begins(browser):
    with served_page(browser, released("format_2", source_column="subject,body")) as page:
        page.wait_for_selector("#reply")
        say(page, "a", "b")
        page.fill("#template", "d _")
        page.click("text=Fill it")
        expect(page.locator("#said .note")).to_contain_text("fills the template “d _”")
        say(page, "second")
        page.select_option("#first", "right_to_left")
        settle(page)
        expect(page.locator("#said dd")).to_have_text(["second"])
        say(page, "c")
        assert explained(page)[-1] == {
            "source": "second c",
            "strategy": "right_to_left",
            "template": None,
        }
