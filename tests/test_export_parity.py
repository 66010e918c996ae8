"""The exported programs answer alike in Python and JavaScript, and the export checks that."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from browsing import untrained_editor
from etils import epath
from support import DESCRIPTION, VOCABULARY, write_backbone
from test_export import link_node_modules, load_export, run_in_node

from bison_jax.exporting import characters, checking
from bison_jax.exporting import folder as exporting
from bison_jax.text import forms

ODD_TOKENS = ["ο", "##σ", "##ς", "ß", "ɤ", "\U00029f7e", "##\U00029f7e", "ǆ"]  # noqa: RUF001
# Two have characters that are letters, or have a capital, only since Unicode 16.
ODD_TEXTS = ["ΟΣ Ος οσ", "SS ß", "Ɤ ɤ", "a\u1c89B", "a\U00029f7e", "Ǆ ǅ", "a\x85\x1c\u2028\ufeffb"]  # noqa: RUF001
TOO_LONG = "a b c d e f g h i j\n" + 40 * "a "


@pytest.fixture(scope="module")
def editor(tmp_path_factory):
    backbone = write_backbone(tmp_path_factory.mktemp("backbone"))
    vocabulary = VOCABULARY[: DESCRIPTION["vocab_size"] - len(ODD_TOKENS)] + ODD_TOKENS
    (backbone / "vocab.txt").write_text("\n".join(vocabulary), encoding="utf-8")
    return untrained_editor(backbone)


@pytest.fixture(scope="module")
def written(editor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("written")
    exporting.write(editor, epath.Path(folder))
    return folder


@pytest.fixture
def folder(written, tmp_path):
    """This copy may be changed. It has the packages in the folder above it."""
    link_node_modules(tmp_path)
    return shutil.copytree(written, tmp_path / "model")


def generations_of_both(folder, sources):
    in_python = [generation._asdict() for generation in load_export(folder).generate(sources)]
    in_node = run_in_node(folder, "return model.generate(texts);", sources)
    assert in_node == [pytest.approx(generation, abs=1e-3) for generation in in_python]
    return in_python


def test_the_exported_pattern_finds_the_packages_units_in_all_of_unicode():
    text = "a".join(map(chr, range(sys.maxunicode + 1)))

    def ends(pattern):
        return [unit.end() for unit in re.finditer(pattern, text)]

    assert ends(characters.patterns()["unit"]) == ends(forms.unit_pattern())


def test_odd_characters_get_the_same_codes(editor, folder):
    body = "return texts.map((text) => model.codec.encode(text));"
    assert run_in_node(folder, body, ODD_TEXTS) == editor.codec.source_tokens(ODD_TEXTS)


def test_errors_have_the_same_words_and_name_the_line(folder):
    sources = ["a\r\nb \ud83d", "\udc00", TOO_LONG, "a 🐝", " "]
    high, low, too_long, whole, blank = generations_of_both(folder, sources)
    assert high["error"].startswith("Line 2 of the source has half of a character")
    assert low["error"].startswith("Line 1 ")
    assert "from line 2 of the source is too long" in too_long["error"]
    assert whole["error"] is blank["error"] is None


def test_a_source_that_was_cut_is_truncated(folder):
    settings = json.loads((folder / "settings.json").read_text())
    (folder / "settings.json").write_text(json.dumps(settings | {"cut": "end"}))
    generations = generations_of_both(folder, [TOO_LONG, "a b"])
    assert [generation["truncated"] for generation in generations] == [True, False]


def test_without_its_packages_node_names_the_cure(folder, tmp_path):
    (tmp_path / "node_modules").unlink()
    process = subprocess.run(["node", "bison.mjs"], cwd=folder, capture_output=True, input=b"")
    assert process.returncode == 2
    assert b'Run "npm install"' in process.stderr


def measured(editor, folder, old="", new=""):
    program = folder / "bison.mjs"
    assert old in program.read_text()
    program.write_text(program.read_text().replace(old, new, 1))
    return checking.measure(editor, epath.Path(folder), [], is_int8=False)


def test_the_check_finds_other_codes_in_node(editor, folder):
    results = measured(editor, folder, "const GLUED = 3", "const GLUED = 4")
    assert results["different"] == 0
    assert checking.is_wrong(results)


def test_the_check_says_when_it_could_not_run_node(editor, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "node_modules").unlink()
    results = measured(editor, folder)
    assert "bison.mjs was not checked" in checking.as_text(results)
    assert not checking.is_wrong(results)
