"""An ONNX export writes what its model does: in Python without JAX, in Node and in Chromium."""

import functools
import http.server
import json
import runpy
import shutil
import subprocess
import threading
from dataclasses import replace

import hypothesis
import jax
import numpy as np
import pytest
import small_encoders
from etils import epath
from support import CASES, MULTILINGUAL, QUIET_BROWSER, ROOT, TEXT, TINY, need, python

import bison_jax
from bison_jax.config import with_values
from bison_jax.exporting import folder as exporting
from bison_jax.exporting import greedy
from bison_jax.exporting.portable import bison
from bison_jax.inference.calibration import Calibration
from bison_jax.text import pieces, records
from bison_jax.training.running.preparing import starting_point

MODULES = ROOT / "node_modules"
DOCUMENT = "  Dr. No  left. He said “go.” Then\r\n\n\tU.S. law won!你好。再见 \n"


def case_texts():
    for path in sorted([*CASES.glob("text/*"), *CASES.glob("sources/*")]):
        for line in path.read_bytes().decode().split("\n"):
            is_row = path.suffix == ".jsonl" and line
            yield from json.loads(line).values() if is_row else [line]


TEXTS = [*case_texts(), DOCUMENT, "HTMLParser iPhone ǅß ﬁ ½Ⅷ x\u0301\u0302 \x1c\ufeff[SEP]</s> ##"]


def untrained(name, **values):
    """With wide random weights, so that every part matters."""
    values = {
        "model.name": name,
        "data.max_target_length": 24,
        "data.max_source_length": 40,
    } | values
    model, random = (
        starting_point(with_values(bison_jax.Config(), values)).model,
        np.random.default_rng(0),
    )

    def draw(path, x):
        return np.float32(random.normal(path[-1].key == "scale", 0.3, x.shape))

    return model.with_params(jax.tree.map_with_path(draw, model.network.shapes))


def with_statistics(model, **statistics):
    return replace(
        model, codec=replace(model.codec, statistics=replace(model.codec.statistics, **statistics))
    )


def exported(model, folder):
    folder.mkdir(exist_ok=True)
    exporting.write(model, epath.Path(folder))
    return runpy.run_path(str(folder / "bison.py"))["load"](folder)


def with_modules(folder):
    need(shutil.which("node") and MODULES.exists(), "needs Node: run `make node_modules`")
    if not (folder / "node_modules").exists():
        (folder / "node_modules").symlink_to(MODULES)
    return folder


def in_node(folder, expression, texts):
    script = f"""
        const model = await (await import("./bison.mjs")).load();
        const texts = JSON.parse((await import("node:fs")).readFileSync(0, "utf-8"));
        console.log(JSON.stringify({expression}));"""
    command = ["node", "--input-type=module", "--eval", script]
    return json.loads(
        subprocess.check_output(command, cwd=with_modules(folder), input=json.dumps(texts).encode())
    )


def assert_same(found, expected):
    assert [(x["text"], x["finished"], bool(x["error"])) for x in found] == [
        (x.text, x.finished, bool(x.error)) for x in expected
    ]
    assert [x["p_correct"] for x in found] == pytest.approx(
        [x.p_correct for x in expected], abs=1e-3
    )


@pytest.mark.parametrize("family", [*small_encoders.FAMILIES, *small_encoders.NEAR_BERT])
def test_each_family_gives_the_same_codes_and_probabilities(family, tmp_path):
    values = {"model.slot_layers": 1} if family in ("electra", "modernbert") else {}
    values |= {"model.pointer": family != "camembert"}
    model = untrained(small_encoders.write_encoder(family, tmp_path), **values)
    sources = ["a b C d e f g h i j k l", "é\n", "a a a a"]
    export = exported(model, tmp_path / "out")
    for source, original in zip(sources, model.generate(sources), strict=True):
        codes, score, finished = export.write(export.codec.encode(source))
        assert (codes, finished) == (original.codes, original.finished)
        assert score == pytest.approx(original.score, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "letters"), [(TINY, False), (TINY, True), (MULTILINGUAL, False), ("roberta", False)]
)
def test_both_programs_have_the_models_codes_for_any_text(
    name, letters, tmp_path, editor, monkeypatch
):
    name = small_encoders.write_encoder(name, tmp_path) if name == "roberta" else name
    config = with_values(bison_jax.Config(), {"model.name": name, "data.letters": letters})
    config.data.max_source_length = config.data.max_target_length = 24
    model, graph = starting_point(config).model, greedy.onnx.load(editor[1] / "model.onnx")
    monkeypatch.setattr(greedy, "as_onnx", lambda *_: graph)  # Only the texts' codes are compared.
    codec, texts = exported(model, tmp_path / "out").codec, list(TEXTS)

    @hypothesis.given(TEXT)
    def collect(text):
        texts.append(text)

    collect()
    expected = model.codec.source_tokens(texts)
    assert list(map(codec.encode, texts)) == expected
    assert list(map(codec.decode, expected)) == texts
    both = "texts.map((x) => model.codec.encode(x)).map((x) => [x, model.codec.decode(x)])"
    assert in_node(tmp_path / "out", both, texts) == [
        [*x] for x in zip(expected, texts, strict=True)
    ]


@pytest.fixture(scope="module")
def editor(backbone, tmp_path_factory):
    """It copies most of its source, as a pointer does before it is trained."""
    values = {"model.name": backbone, "data.max_source_length": 64, "data.max_target_length": 64}
    config = with_values(bison_jax.Config(), values | {"data.cut": "nothing"})
    start, folder = starting_point(config), tmp_path_factory.mktemp("editor")
    codec = start.model.codec._with_phrases([start.model.codec.source_tokens(["a b"])[0]])
    start = start._replace(
        model=start.model.with_codec(codec.with_vocabulary(codec.always_in_head))
    )
    model = with_statistics(
        start.model.with_params(start.params(config)),
        split_above=20,
        piece_length=12,
        reads_blanks=False,
    )
    model = replace(model, calibration=Calibration(0.5, 1.0))
    exported(model, folder)
    return model, folder


def test_documents_blanks_and_long_sources_are_as_in_the_product(editor):
    model, folder = editor
    expected = list(model.attempts(TEXTS, model.decoder()))
    assert any(x.error for x in expected) and any(x.pieces > 2 for x in expected)
    assert_same([x._asdict() for x in bison.load(folder).generate(TEXTS)], expected)
    assert_same(in_node(folder, "await model.generate(texts)", TEXTS), expected)
    assert list(bison.load(folder)._split(DOCUMENT)) == list(pieces.split(DOCUMENT, 12))


def test_faulty_json_is_an_error_in_both(editor, tmp_path):
    texts = ['{"a":["b"]}', '{"a":1,"a":2}', '{"c":1}', "[NaN]", "7", '{"a":{"b":"}"}}', "["]
    model = with_statistics(editor[0], json_keys=("a", "b"), split_above=0)
    assert [bool(bison._fault(x, ["a", "b"])) for x in texts] == [
        bool(records.fault(x, "ab")) for x in texts
    ]
    exported(model, tmp_path)
    copying = "(model.codec.decode = () => text, await model.generate([text]))[0].error"
    loop = f"const all = []; for (const text of texts) all.push({copying}); return all;"
    each = f"await (async () => {{ {loop} }})()"
    assert list(map(bool, in_node(tmp_path, each, texts))) == [
        bool(records.fault(x, "ab")) for x in texts
    ]


def test_the_programs_read_lines_and_need_no_jax(editor):
    model, folder = editor
    lines, sources = "\ufeffa b\r\n\r\né c\n" + 99 * "a ", ["a b", "", "é c"]
    barred = "dict.fromkeys(['jax', 'bison_jax', 'flax', 'transformers', 'onnx', 'scipy'])"
    script = f"import runpy, sys; sys.modules |= {barred}"
    script += "; runpy.run_path('bison.py', run_name='__main__')"
    node = functools.partial(subprocess.run, ["node", "bison.mjs"], capture_output=True, text=True)
    for run in (functools.partial(python, "-c", script), node):
        done = run(cwd=with_modules(folder), input=lines)
        *rows, refused = map(json.loads, done.stdout.splitlines())
        assert [(x["source"], x["output"]) for x in rows] == [
            (x.source, x.text) for x in model.generate(sources)
        ]
        assert (done.returncode, refused["output"]) == (2, None) and "62 tokens" in refused["error"]
        done = run(cwd=folder, input="a\né\n", encoding="cp1252")
        assert done.returncode == 2 and "Line 2 is not UTF-8" in done.stderr


def test_the_page_marks_changes_and_asks_no_other_host(editor):
    from playwright.sync_api import expect, sync_playwright

    need(shutil.which("chromium"), "needs Chromium")
    model, folder = editor
    handler = functools.partial(
        http.server.SimpleHTTPRequestHandler, directory=with_modules(folder)
    )
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as tool,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser = tool.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER)
        page, asked = browser.new_page(viewport={"width": 360, "height": 700}), []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address := f"http://127.0.0.1:{server.server_port}/")
        without = "(tag) => [...output.childNodes].filter((x) => x.nodeName !== tag)"
        without += ".map((x) => x.textContent).join('')"
        for source in ("<img src=x onerror=a()> B", 30 * "ab", "é c, d d d. A\nb"):
            page.evaluate("document.getElementById('status').textContent = ''")
            page.fill("#source", source)
            expect(page.locator("#status")).to_contain_text("It took", timeout=60_000)
            assert page.evaluate(without, "INS") == source
            assert page.evaluate(without, "DEL") == model.generate([source])[0].text
            assert page.evaluate("document.documentElement.scrollWidth") <= 360
        assert not page.locator("img").count() and all(x.startswith(address) for x in asked)
        server.shutdown()


def test_the_command_checks_itself_and_keeps_no_wrong_export(
    trained, tmp_path, command, monkeypatch
):
    words = ("export", "--model", trained, "--format", "onnx", "--output")
    status, said, _ = command(*words, tmp_path / "whole")
    found = json.loads((tmp_path / "whole/check.json").read_text())
    assert status == 0 and found["equal"] == 7 and found["original"] == found["exported"]
    assert said.splitlines()[0] in (tmp_path / "whole/README.md").read_text()

    monkeypatch.setattr(
        "bison_jax.exporting.graph._FEWEST_FOR_INT8", 256
    )  # so is a column of scales
    alone = shutil.copytree(trained / "model", tmp_path / "alone")
    status, said, _ = command("export", "--model", alone, *words[3:], tmp_path / "small", "--int8")
    small, whole = ((tmp_path / x / "model.onnx").stat().st_size for x in ("small", "whole"))
    assert status == 0 and "40 of 40 outputs on made-up" in said and small < 0.7 * whole

    monkeypatch.setattr(greedy, "row_log_softmax", lambda x: jax.nn.log_softmax(-abs(x)))
    status, _, log = command(*words, tmp_path / "wrong")
    assert status == 1 and "was not kept" in log and not list(tmp_path.glob("wrong*"))


def test_another_model_is_refused_with_the_reason(tmp_path, command):
    model = ROOT / "tests/released/format_3"
    status, _, log = command(
        "export", "--model", model, "--format=onnx", "--output", tmp_path / "x"
    )
    assert status == 2 and "block layout" in log and not (tmp_path / "x").exists()
