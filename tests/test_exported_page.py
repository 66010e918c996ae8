"""The exported page runs its model in a worker, and marks what it changed."""

import json
import shutil

import pytest
from browsing import MARKUP, chromium, clipboard, folder_page, untrained_editor, with_settings
from etils import epath
from playwright.sync_api import expect
from support import ROOT, need

from bison_jax.exporting import folder as exporting

TEXT_WITHOUT_TAG = """(tag) => [...document.querySelector("#output .text").childNodes]
    .filter((node) => node.nodeName !== tag)
    .map((node) => node.textContent)
    .join("")"""
# Each new piece of a long text brings one report of progress.
RECORD_PROGRESS = """() => {
    window.progress = [];
    const line = document.getElementById("status");
    new MutationObserver(() => progress.push(line.textContent)).observe(line, { childList: true });
}"""
LONG_LINE = "a b c d e f g h " * 5


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def editor(backbone):
    return with_settings(untrained_editor(backbone), about=MARKUP, example="a B c")


@pytest.fixture(scope="module")
def exported(editor, tmp_path_factory):
    need((ROOT / "node_modules").exists(), "needs Node: run `make node_modules`")
    folder = tmp_path_factory.mktemp("editor")
    exporting.write(editor, epath.Path(folder))
    (folder / "node_modules").symlink_to(ROOT / "node_modules")
    return folder


@pytest.fixture(scope="module")
def page(browser, exported):
    with folder_page(browser, exported) as page:
        yield page


@pytest.fixture
def folder(exported, tmp_path):
    return shutil.copytree(exported, tmp_path / "copy", symlinks=True)


def paste(page, source):
    """Changes the text at once, as pasting does. `fill` would send an event for each line."""
    page.wait_for_selector("#source")
    page.eval_on_selector("#source", "(box, text) => { box.value = text; }", source)
    page.dispatch_event("#source", "input")
    page.wait_for_selector("#output:not(.outdated) .answer")


def reports_of_progress(page):
    return [text for text in page.evaluate("progress.splice(0)") if "pieces are done" in text]


def test_it_shows_its_owners_words_and_marks_changes_as_text(page, editor):
    page.click("text=Try it")
    expect(page.locator("#source")).to_have_value("a B c")
    expect(page.locator(".about")).to_have_text(MARKUP)
    for source in ("<img src=x> B", "é c, d d d. A\nb"):
        paste(page, source)
        assert page.evaluate(TEXT_WITHOUT_TAG, "INS") == source
        assert page.evaluate(TEXT_WITHOUT_TAG, "DEL") == editor.generate([source])[0].text
    assert page.locator("img").count() == 0


def test_a_long_text_shows_progress_and_only_its_changed_piece_runs_again(page):
    lines = [f"{'a b ' * 3}{number} d" for number in range(200)]
    page.evaluate(RECORD_PROGRESS)
    paste(page, "\n".join(lines))
    assert len(reports_of_progress(page)) == 200
    assert page.evaluate(TEXT_WITHOUT_TAG, "INS") == "\n".join(lines)

    lines[150] = "c c d"
    paste(page, "\n".join(lines))
    assert reports_of_progress(page) == ["Working: 150 of 200 pieces are done."]


def test_a_text_that_is_too_long_is_told_its_line(page):
    paste(page, f"a b\n\n{LONG_LINE}\nc")
    expect(page.locator(".failed")).to_contain_text("Line 3 has a sentence that is too long")
    expect(page.locator(".failed")).to_contain_text("h a b c d e f”")


def test_a_truncated_end_is_told_and_struck_out_and_is_not_copied(browser, folder):
    settings = json.loads((folder / "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps(settings | {"cut": "end"}))
    with folder_page(browser, folder) as page:
        paste(page, "a b c d e f g h a b\n" * 200 + LONG_LINE)
        expect(page.locator(".answer")).to_contain_text("The source was truncated")
        expect(page.locator("del").last).to_contain_text("d e f g h")
        page.evaluate("getSelection().selectAllChildren(document.querySelector('#output .text'))")
        page.keyboard.press("Control+C")
        assert clipboard(page) == page.evaluate(TEXT_WITHOUT_TAG, "DEL")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("model.onnx", None, "model.onnx is missing or damaged. Copy it"),
        ("model.onnx", b"no model", "model.onnx is missing or damaged. Copy it"),
        ("node_modules", None, "npm install"),
        ("bison.mjs", None, "bison.mjs"),
    ],
)
def test_a_model_that_does_not_load_gives_the_cause_and_no_box(
    browser, folder, name, content, cause
):
    (folder / name).unlink()
    if content:
        (folder / name).write_bytes(content)
    with folder_page(browser, folder) as page:
        expect(page.locator("#error")).to_contain_text(cause)
        expect(page.locator("#source")).to_be_hidden()
