"""Both pages show a model and its answers with web/common.mjs, which runs alone here."""

import json

import pytest
from browsing import MARKUP, chromium, clipboard, folder_page
from playwright.sync_api import expect
from support import ROOT

SURE = {"text": "a b", "finished": True, "truncated": False, "p_correct": 0.996, "error": None}
PAIRS = {"source_columns": ["de"], "target_column": "en", "json_keys": None, "is_editing": False}


@pytest.fixture(scope="module")
def page():
    with chromium() as browser, folder_page(browser, ROOT / "bison_jax/web") as page:
        page.add_style_tag(url="common.css")
        page.evaluate("async () => { window.common = await import('./common.mjs'); }")
        yield page


def show(page, **changes):
    script = "(answer) => document.body.replaceChildren(common.answerElement(answer))"
    page.evaluate(script, SURE | changes)
    return page.inner_text(".verdict")


def introduce(page, **changes):
    script = "(model) => document.body.replaceChildren(...common.introduction(model))"
    page.evaluate(script, PAIRS | changes)
    return page.inner_text("body")


def test_each_state_has_a_look_of_its_own_and_none_is_certain(page):
    changes_by_verdict = {
        "Likely right. Its chance to be exactly right is 99%.": {},
        "Doubtful. Its chance to be exactly right is 89%.": {"p_correct": 0.899},
        "Unfinished.": {"finished": False, "p_correct": 0},
        "No output. Why.": {"error": "Why.", "text": ""},
        "Finished.": {"p_correct": None},
    }
    borders = set()
    for verdict, changes in changes_by_verdict.items():
        assert show(page, **changes).startswith(verdict)
        borders.add(page.eval_on_selector(".answer", "(x) => getComputedStyle(x).borderLeft"))
    assert len(borders) == len(changes_by_verdict)
    assert show(page, p_correct=1).endswith(" 99%.")
    assert show(page, unfamiliar=True, p_correct=0).startswith("Unfamiliar.")
    doubted = show(page, p_correct=0.4, p_fields={"<b>": 0.45, "sure": 0.99})
    assert "<b>" in doubted and "(45%)" in doubted and "sure" not in doubted
    assert show(page, truncated=True).startswith("Doubtful.")


def test_json_is_indented_as_it_was_written_and_copied_exactly(page):
    text = '{"2": 12.50, "1": [{"a": "x, {y}: \\"z\\""}, []], "id": 12345678901234567890}'
    show(page, text=text)
    assert page.locator(".json > div").all_text_contents() == [
        "{",
        '  "2": 12.50,',
        '  "1": [',
        "    {",
        '      "a": "x, {y}: \\"z\\""',
        "    },",
        "    []",
        "  ],",
        '  "id": 12345678901234567890',
        "}",
    ]
    page.click(".copy")
    expect(page.locator(".copy")).to_have_text("Copied")
    assert clipboard(page) == text
    page.keyboard.press("Control+C")
    assert json.loads(clipboard(page)) == json.loads(text)


@pytest.mark.parametrize("changes", [{"text": ""}, {"text": "", "error": "Why."}])
def test_without_an_output_there_is_nothing_to_copy(page, changes):
    show(page, **changes)
    assert page.locator(".copy").count() == 0


def test_a_model_is_introduced_by_its_owner_or_else_by_its_kind(page):
    assert introduce(page, about=MARKUP, example=MARKUP).count(MARKUP) == 2
    assert page.locator("img, b").count() == 0
    assert "with the fields “intent”, “order”" in introduce(page, json_keys=["intent", "order"])
    assert "edits a text" in introduce(page, is_editing=True)
    assert "“de”" in introduce(page)
    assert page.locator(".example").count() == 0
