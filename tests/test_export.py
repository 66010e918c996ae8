"""An ONNX export writes what its model does: in Python without JAX, in Node and in Chromium."""

import ast
import collections
import json
import runpy
import shutil
import subprocess
import sys
from dataclasses import replace

import hypothesis
import jax
import numpy as np
import onnx
import pytest
import small_encoders
from etils import epath
from support import CASES, MULTILINGUAL, ROOT, TEXT, TINY, need, python

import bison_jax
from bison_jax.config import with_values
from bison_jax.exporting import bundling, greedy
from bison_jax.exporting import folder as exporting
from bison_jax.exporting.computing import FUNCTION_RULES
from bison_jax.inference.calibration import Calibration
from bison_jax.inference.chances import Confidence
from bison_jax.text import strict_json
from bison_jax.training.running.preparing import starting_point

NODE_MODULES = ROOT / "node_modules"
DOCUMENT = "  Dr. No  left. He said “go.” Then\r\n\n\tU.S. law won!你好。再见 \n"
ODD_CHARACTERS = "HTMLParser iPhone ǅß ﬁ ½Ⅷ x\u0301\u0302 \x1c\ufeff[SEP]</s> ##"


def case_texts():
    """Yields each line of the shared cases, or each value if the line is a row of JSON."""
    for path in sorted([*CASES.glob("text/*"), *CASES.glob("sources/*")]):
        for line in path.read_bytes().decode().split("\n"):
            if path.suffix == ".jsonl" and line:
                yield from json.loads(line).values()
            else:
                yield line


TEXTS = [*case_texts(), DOCUMENT, ODD_CHARACTERS]


def drawn_texts():
    texts = []

    @hypothesis.given(TEXT)
    def collect(text):
        texts.append(text)

    collect()
    return texts


def config_for(encoder, max_source_length, max_target_length, values):
    basics = {
        "model.name": encoder,
        "data.max_source_length": max_source_length,
        "data.max_target_length": max_target_length,
    }
    return with_values(bison_jax.Config(), basics | values)


def with_random_weights(model):
    """Returns the model with widely spread weights, so that every part matters."""
    random = np.random.default_rng(0)

    def draw(path, weight):
        mean = 1 if path[-1].key == "scale" else 0
        return np.float32(random.normal(mean, 0.3, weight.shape))

    return model.with_params(jax.tree.map_with_path(draw, model.network.shapes))


def with_statistics(model, **changes):
    statistics = replace(model.codec.statistics, **changes)
    return replace(model, codec=replace(model.codec, statistics=statistics))


def load_export(folder):
    """Opens the folder with its own bison.py."""
    program = runpy.run_path(str(folder / "bison.py"))
    return program["load"](folder)


def export_and_load(model, folder):
    folder.mkdir(exist_ok=True)
    exporting.write(model, epath.Path(folder))
    return load_export(folder)


def link_node_modules(folder):
    need(shutil.which("node") and NODE_MODULES.exists(), "needs Node: run `make node_modules`")
    if not (folder / "node_modules").exists():
        (folder / "node_modules").symlink_to(NODE_MODULES)


def run_in_node(folder, body, texts):
    """Returns the result of a JavaScript function with this body, given `model` and `texts`."""
    link_node_modules(folder)
    script = f"""
        import {{ readFileSync }} from "node:fs";
        import {{ load }} from "./bison.mjs";
        async function run(model, texts) {{ {body} }}
        const texts = JSON.parse(readFileSync(0, "utf-8"));
        console.log(JSON.stringify(await run(await load(), texts)));
    """
    command = ["node", "--input-type=module", "--eval", script]
    printed = subprocess.check_output(command, cwd=folder, input=json.dumps(texts).encode())
    return json.loads(printed)


def assert_same_generations(rows, generations):
    for row, generation in zip(rows, generations, strict=True):
        assert row["text"] == generation.text
        assert row["finished"] == generation.finished
        assert bool(row["error"]) == bool(generation.error)
        assert row["p_correct"] == pytest.approx(generation.p_correct, abs=1e-3)
        assert row["p_fields"] == pytest.approx(generation.p_fields, abs=1e-3)
        assert row["unfamiliar"] == generation.unfamiliar


@pytest.fixture(scope="module")
def editor(backbone):
    """This model copies most of its source, as a pointer does before it is trained."""
    config = config_for(backbone, 64, 64, {"data.cut": "nothing"})
    start = starting_point(config)
    phrases = start.model.codec.source_tokens(["a b"])
    codec = start.model.codec._with_phrases(phrases)
    codec = codec.with_vocabulary(codec.always_in_head)
    start = start._replace(model=start.model.with_codec(codec))
    model = start.model.with_params(start.initial_params())
    model = with_statistics(model, split_above=20, piece_length=12, reads_blanks=False)
    return replace(model, confidence=Confidence(Calibration(0.5, 1.0)))


@pytest.fixture(scope="module")
def editor_folder(editor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("editor")
    exporting.write(editor, epath.Path(folder))
    return folder


@pytest.mark.parametrize("family", [*small_encoders.FAMILIES, *small_encoders.NEAR_BERT])
def test_each_family_gives_the_same_codes_and_probabilities(family, tmp_path):
    values = {"model.pointer": family != "camembert"}
    if family in ("electra", "modernbert"):
        values |= {"model.slot_layers": 1, "model.character_pointer": True}
    config = config_for(small_encoders.write_encoder(family, tmp_path), 40, 24, values)
    model = with_random_weights(starting_point(config).model)
    export = export_and_load(model, tmp_path / "out")

    sources = ["a b C d e f g h i j k l", "é\n", "a a a a"]
    for source, original in zip(sources, model.generate(sources), strict=True):
        output = export.write(export.codec.encode(source))
        assert output.codes == original.codes
        assert output.finished == original.finished
        assert output.score == pytest.approx(original.score, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "letters"), [(TINY, False), (TINY, True), (MULTILINGUAL, False), ("roberta", False)]
)
def test_both_programs_have_the_models_codes_for_any_text(
    name, letters, tmp_path, editor_folder, monkeypatch
):
    if name == "roberta":
        name = small_encoders.write_encoder(name, tmp_path)
    model = starting_point(config_for(name, 24, 24, {"data.letters": letters})).model
    # Only the texts' codes are compared, so any graph will do.
    graph = onnx.load(editor_folder / "model.onnx")
    monkeypatch.setattr(greedy, "as_onnx", lambda *_: graph)
    folder = tmp_path / "out"
    codec = export_and_load(model, folder).codec

    texts = TEXTS + drawn_texts()
    expected = model.codec.source_tokens(texts)
    assert [codec.encode(text) for text in texts] == expected
    assert [codec.decode(codes) for codes in expected] == texts

    body = """
        const encoded = texts.map((text) => model.codec.encode(text));
        const decoded = encoded.map((codes) => model.codec.decode(codes));
        return { encoded, decoded };
    """
    in_node = run_in_node(folder, body, texts)
    assert in_node["encoded"] == expected
    assert in_node["decoded"] == texts


def test_documents_blanks_and_long_sources_are_as_in_the_product(editor, editor_folder):
    expected = list(editor.attempts(TEXTS, editor.decoder()))
    assert any(generation.error for generation in expected)
    assert any(generation.pieces > 2 for generation in expected)

    in_python = load_export(editor_folder).generate(TEXTS)
    assert_same_generations([generation._asdict() for generation in in_python], expected)
    in_node = run_in_node(editor_folder, "return model.generate(texts);", TEXTS)
    assert_same_generations(in_node, expected)


def test_faulty_json_is_an_error_in_both(editor, tmp_path):
    texts = ['{"a":["b"]}', '{"a":1,"a":2}', '{"c":1}', "[NaN]", "7", '{"a":{"b":"}"}}', "["]
    keys = ("a", "b")
    is_faulty = [bool(strict_json.fault(text, keys)) for text in texts]
    export = export_and_load(with_statistics(editor, json_keys=keys, split_above=0), tmp_path)

    # In both programs, decoding is replaced so that the model seems to write each text.
    errors = []
    for text in texts:
        export.codec.decode = lambda codes, text=text: text
        [generation] = export.generate([text])
        errors.append(generation.error)
    assert [bool(error) for error in errors] == is_faulty

    body = """
        const errors = [];
        for (const text of texts) {
          model.codec.decode = () => text;
          const [generation] = await model.generate([text]);
          errors.push(generation.error);
        }
        return errors;
    """
    assert [bool(error) for error in run_in_node(tmp_path, body, texts)] == is_faulty


def run_python_program(**options):
    """Runs bison.py where neither this package nor its heavy dependencies can be imported."""
    barred = ["jax", "bison_jax", "flax", "transformers", "onnx", "scipy"]
    lines = [
        "import runpy, sys",
        f"sys.modules.update(dict.fromkeys({barred}))",
        "runpy.run_path('bison.py', run_name='__main__')",
    ]
    return python("-c", "\n".join(lines), **options)


def run_node_program(**options):
    link_node_modules(options["cwd"])
    return subprocess.run(["node", "bison.mjs"], capture_output=True, text=True, **options)


@pytest.mark.parametrize("run", [run_python_program, run_node_program])
def test_the_programs_read_lines_and_need_no_jax(run, editor, editor_folder):
    too_long = 99 * "a "
    process = run(cwd=editor_folder, input="\ufeffa b\r\n\r\né c\n" + too_long)
    *rows, refused = [json.loads(line) for line in process.stdout.splitlines()]
    for row, generation in zip(rows, editor.generate(["a b", "", "é c"]), strict=True):
        assert row["source"] == generation.source
        assert row["output"] == generation.text
    assert refused["output"] is None
    assert "62 tokens" in refused["error"]
    assert process.returncode == 2

    process = run(cwd=editor_folder, input="a\né\n", encoding="cp1252")
    assert process.returncode == 2
    assert "Line 2 is not UTF-8" in process.stderr


def top_level_bindings(source):
    """Yields each name that a module binds, with what it is: an import's path, or else its line."""
    for statement in ast.parse(source).body:
        if isinstance(statement, ast.Import):
            for alias in statement.names:
                yield alias.asname or alias.name, alias.name
        elif isinstance(statement, ast.ImportFrom):
            for alias in statement.names:
                yield alias.asname or alias.name, f"{statement.module}.{alias.name}"
        elif isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            yield statement.name, statement.lineno
        elif isinstance(statement, ast.Assign):
            yield statement.targets[0].id, statement.lineno
        elif isinstance(statement, ast.AnnAssign):
            yield statement.target.id, statement.lineno


def test_the_bundled_modules_share_no_name_and_import_only_the_requirements():
    meanings = collections.defaultdict(set)
    packages = set()
    for name, meaning in top_level_bindings(bundling.standalone_program()):
        meanings[name].add(meaning)
        if isinstance(meaning, str):
            packages.add(meaning.split(".")[0])
    assert [name for name in meanings if len(meanings[name]) > 1] == []
    assert packages - sys.stdlib_module_names == {"numpy", "onnxruntime", "tokenizers"}


def test_a_moved_folder_is_imported_with_no_other_module_of_its_own(editor, tmp_path):
    export_and_load(editor, tmp_path / "first")
    folder = (tmp_path / "first").rename(tmp_path / "moved")
    lines = [
        "import json, sys, bison",
        "[generation] = bison.load().generate(['a b'])",
        "modules = [name for name in sys.modules if 'bison' in name]",
        "print(json.dumps([generation.text, modules]))",
    ]
    process = python("-c", "\n".join(lines), cwd=folder)
    text, modules = json.loads(process.stdout)
    assert text == editor.generate(["a b"])[0].text
    assert modules == ["bison"]


def test_the_command_checks_itself_and_keeps_no_wrong_export(
    trained, tmp_path, command, monkeypatch
):
    def export(model, name, *flags):
        output = tmp_path / name
        return command("export", "--model", model, "--format", "onnx", "--output", output, *flags)

    # 1. A model in its workdir is checked on dev.
    status, printed, _ = export(trained, "float32")
    assert status == 0
    results = json.loads((tmp_path / "float32/check.json").read_text())
    assert results["equal"] == 7
    assert results["original"] == results["exported"]
    assert printed.splitlines()[0] in (tmp_path / "float32/README.md").read_text()

    # 2. One that has left it is checked on made-up sources. The limit is so low that this model's
    # matrices reach it, and a column of scales does too.
    monkeypatch.setattr("bison_jax.exporting.graph._MIN_INT8_MATRIX_SIZE", 256)
    monkeypatch.setattr("bison_jax.exporting.graph._MIN_WIDTH_FOR_INTEGER_PRODUCT", 16)
    alone = shutil.copytree(trained / "model", tmp_path / "alone")
    status, printed, _ = export(alone, "int8", "--int8")
    assert status == 0
    assert "40 of 40 outputs on made-up" in printed
    int8_bytes = (tmp_path / "int8/model.onnx").stat().st_size
    float32_bytes = (tmp_path / "float32/model.onnx").stat().st_size
    assert int8_bytes < 0.7 * float32_bytes
    assert b"MatMulInteger" in (tmp_path / "int8/model.onnx").read_bytes()

    # 3. A graph that gives other chances, or other outputs, leaves no folder. Python shows that.
    monkeypatch.setattr("bison_jax.exporting.node.shutil.which", lambda program: None)
    (alone / "calibration.json").write_text(json.dumps({"slope": 1.0, "bias": 0.0}))
    with monkeypatch.context() as patch:
        patch.setitem(FUNCTION_RULES, "row_log_softmax", FUNCTION_RULES["row_softmax"])
        status, _, log = export(alone, "wrong")
    assert status == 1
    assert "40 of 40 outputs" in log and "p_correct differs" in log
    monkeypatch.setitem(FUNCTION_RULES, "gelu", FUNCTION_RULES["row_log_softmax"])
    status, _, log = export(trained, "wrong")
    assert status == 1
    assert "was not kept" in log
    assert not list(tmp_path.glob("wrong*"))


def test_another_model_is_refused_with_the_reason(tmp_path, command):
    model = ROOT / "tests/released/format_3"
    output = tmp_path / "export"
    status, _, log = command("export", "--model", model, "--format=onnx", "--output", output)
    assert status == 2
    assert "block layout" in log
    assert not output.exists()
