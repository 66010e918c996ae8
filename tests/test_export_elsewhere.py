"""An export runs under the bundlers, and on the oldest Python and libraries that it names."""

import json
import re
import shutil
import subprocess

import pytest
import small_encoders
from browsing import chromium, folder_page, untrained_editor
from etils import epath
from support import ROOT, need
from test_export import config_for, load_export, with_random_weights
from test_export_parity import measured

from bison_jax.exporting import checking
from bison_jax.exporting import folder as exporting
from bison_jax.training.running.preparing import starting_point

pytestmark = pytest.mark.slow

BUNDLERS = ROOT / ".bundlers"
OLDEST_PYTHON = ROOT / ".venv-oldest/bin/python"
SOURCES = ["a b C", "d e f g. A\nb", "é c"]

# Two models are loaded at once, and each is given all its calls at once.
ANSWERS = f"""
    import {{ load }} from "./model/bison.mjs";
    export async function answers(folder) {{
      const models = await Promise.all([load(folder), load(folder)]);
      const sources = {json.dumps(SOURCES)};
      const calls = models.flatMap((model) => sources.map((source) => model.generate([source])));
      return (await Promise.all(calls)).map(([generation]) => generation.text);
    }}
"""
APP_FILES = {
    "answers.js": ANSWERS,
    "index.html": '<link rel="icon" href="data:,"><script type="module" src="./main.js"></script>',
    "main.js": """
        import { answers } from "./answers.js";
        window.inPage = answers;
        window.inWorker = () => new Promise((resolve) => {
          const worker = new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
          worker.onmessage = (event) => resolve(event.data);
          worker.onerror = () => resolve("The worker failed.");
        });
    """,
    "worker.js": """
        import { answers } from "./answers.js";
        answers().then(postMessage, (error) => postMessage(error.message));
    """,
    "command.js": """
        import { answers } from "./answers.js";
        answers(process.argv[2]).then((texts) => console.log(JSON.stringify(texts)));
    """,
}
WEBPACK = """
    import webpack from "webpack";
    const options = { ...JSON.parse(process.argv[1]), mode: "production", performance: false };
    webpack(options, (error, stats) => {
      if (error || stats.hasErrors() || stats.hasWarnings()) throw error ?? stats.toString();
    });
"""


@pytest.fixture(scope="module")
def editor(backbone):
    return untrained_editor(backbone)


@pytest.fixture(scope="module")
def expected(editor):
    return 2 * [generation.text for generation in editor.generate(SOURCES)]


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def app(editor, tmp_path_factory):
    """This is a web app with the export among its sources."""
    need((BUNDLERS / "node_modules").exists(), "needs the bundlers: run `make bundlers`")
    app = tmp_path_factory.mktemp("app")
    (app / "model").mkdir()
    exporting.write(editor, epath.Path(app / "model"))
    (app / "model/node_modules").symlink_to(ROOT / "node_modules")
    for name, text in APP_FILES.items():
        (app / name).write_text(text)
    return app


def run(*words, cwd, text=""):
    process = subprocess.run(words, cwd=cwd, input=text, capture_output=True, encoding="utf-8")
    assert process.returncode == 0, process.stderr
    return process.stdout


def bundle(program, *words, app):
    run(BUNDLERS / "node_modules/.bin" / program, *words, cwd=app)


def webpack(app, entry, output, target):
    options = {"entry": str(app / entry), "output": {"path": str(output)}, "target": target}
    run("node", "--input-type=module", "--eval", WEBPACK, json.dumps(options), cwd=BUNDLERS)


def assert_answers_in_page_and_worker(browser, folder, expected):
    with folder_page(browser, folder) as page:
        assert page.evaluate("inPage()") == expected
        assert page.evaluate("inWorker()") == expected


def test_a_page_and_a_worker_need_no_bundler_and_no_import_map(app, browser, expected):
    assert_answers_in_page_and_worker(browser, app, expected)


def test_vite_takes_in_the_model_and_the_runtime(app, browser, expected, tmp_path):
    bundle("vite", "build", "--outDir", tmp_path, app=app)
    assert_answers_in_page_and_worker(browser, tmp_path, expected)


def test_webpack_takes_in_the_model_and_the_runtime(app, browser, expected, tmp_path):
    webpack(app, "main.js", tmp_path, "web")
    shutil.copy(app / "index.html", tmp_path)
    assert_answers_in_page_and_worker(browser, tmp_path, expected)


def test_esbuild_reads_both_from_the_served_folder(app, browser, expected, tmp_path):
    bundle("esbuild", "main.js", "--bundle", "--format=esm", f"--outdir={tmp_path}", app=app)
    shutil.copy(app / "index.html", tmp_path)
    (tmp_path / "served").symlink_to(app / "model")
    with folder_page(browser, tmp_path) as page:
        assert page.evaluate("inPage('/served')") == expected


def test_a_bundle_for_node_does_not_start_the_exports_own_command(app, expected, tmp_path):
    program = tmp_path / "command.mjs"
    flags = ["--bundle", "--platform=node", "--format=esm", f"--outfile={program}"]
    bundle("esbuild", "command.js", *flags, app=app)
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    assert json.loads(run("node", program, app / "model", cwd=tmp_path, text="a\n")) == expected


def test_the_check_finds_other_outputs_in_node(editor, tmp_path):
    (tmp_path / "node_modules").symlink_to(ROOT / "node_modules")
    folder = tmp_path / "model"
    folder.mkdir()
    exporting.write(editor, epath.Path(folder))
    results = measured(editor, folder, "if (finished) codes.pop();", "codes.unshift(1);")
    assert results["different"] == results["node"]["other_codes"] == 0
    assert checking.is_wrong(results)


@pytest.fixture
def oldest_python():
    need(OLDEST_PYTHON.exists(), "needs Python 3.10: run `make oldest`")
    return OLDEST_PYTHON


def test_the_oldest_versions_are_those_that_the_folder_names(oldest_python):
    portable = ROOT / "bison_jax/exporting/portable"
    floors = dict(
        re.findall(r"^(\w+)>=([\d.]+)", (portable / "requirements.txt").read_text(), re.M)
    )
    assert len(floors) == 3
    installed = run(oldest_python, "-m", "pip", "freeze", cwd=ROOT).split()
    assert {f"{name}=={floor}.0" for name, floor in floors.items()} <= set(installed)
    [version] = re.findall(r"Python \d+\.\d+", run(oldest_python, "--version", cwd=ROOT))
    assert f"{version} or later" in (portable / "bison.py").read_text()


@pytest.mark.parametrize("kind", ["editor", "int8", "modernbert"])
def test_the_oldest_versions_give_the_same_rows(kind, oldest_python, editor, tmp_path, monkeypatch):
    monkeypatch.setattr("bison_jax.exporting.graph._MIN_INT8_MATRIX_SIZE", 256)
    monkeypatch.setattr("bison_jax.exporting.graph._MIN_WIDTH_FOR_INTEGER_PRODUCT", 16)
    model = editor
    if kind == "modernbert":
        config = config_for(small_encoders.write_encoder(kind, tmp_path), 40, 24, {})
        model = with_random_weights(starting_point(config).model)
    folder = tmp_path / "export"
    folder.mkdir()
    exporting.write(model, epath.Path(folder), is_int8=kind == "int8")

    lines = ["a b C", "d e f g. A b... c", "é c"]
    printed = run(oldest_python, "bison.py", cwd=folder, text="\n".join(lines))
    outputs = [json.loads(row)["output"] for row in printed.removesuffix("\n").split("\n")]
    assert outputs == [generation.text for generation in load_export(folder).generate(lines)]
