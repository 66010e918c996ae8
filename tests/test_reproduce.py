import json
import re

import pytest
from test_readers import entry

import bison_jax
from bison_jax.data.examples import Example
from bison_jax.paper import cost, markdown, runs, study, tables
from bison_jax.paper.runs import SCALES, Run


def test_the_papers_scale_has_its_runs_seeds_and_settings():
    needs = study._measures_by_run(tables.all_tables(SCALES["paper"]))
    # For each data set: three seeds of BiSon, of GPT-2 and from random weights, and three others.
    assert len({run.name for run in needs}) == 2 * 12 + (7 + 9 - 1)
    assert runs.config_of(Run("dd"), SCALES["paper"], []) == bison_jax.get_config("dd")
    config = runs.config_of(Run("sharc", "random", 2), SCALES["paper"], [])
    assert (config.model.pretrained, config.train.epochs, config.train.seed) == (False, 40, 2)


def test_an_override_reaches_the_runs_that_it_names():
    flags = [("dd_gpt2.train.steps", "3"), ("config.train.steps", "1"), ("dd.train.steps", "2")]
    flags.append(("config.model.name", "my/bert"))
    chosen = (Run("sharc"), Run("dd"), Run("dd", "gpt2"))
    configs = [runs.config_of(run, SCALES["cpu"], flags) for run in chosen]
    assert [config.train.steps for config in configs] == [1, 2, 3]
    assert [config.model.name for config in configs] == [
        "my/bert",
        "my/bert",
        "distilbert/distilgpt2",
    ]


def test_the_cost_counts_the_block_layouts_clean_copy(paper_config):
    paper_config.train.steps, paper_config.train.batch_size = 1, 1
    for layout, slots in (("full", 5), ("block", 10)):
        paper_config.model.layout, paper_config.model.block_size = layout, 1
        # The layers have 15,008 weights, and the head 32 for each of 26 tokens.
        expected = 6 * (15_008 * (4 + slots) + 32 * 26 * 3)
        assert cost.of(paper_config, [Example("a b", "c")]).operations == expected


def test_a_half_done_table_shows_mean_spread_and_the_quoted_figure():
    def measured(run, measure):
        if measure == "test" and run.seed < 2:
            return {"micro_accuracy": 60.0 + 2 * run.seed}
        return None

    table = next(table for table in tables.all_tables(SCALES["paper"]) if table.number == "4")
    text = markdown.render("Title", [table], measured)
    assert "| BiSon (2 of 3 seeds) | 61.0 ± 1.4 *(64.9)* | · *(68.8)* |" in text
    assert "| past only | · *(64.3)* |" in text
    assert "quoted from the paper" in text


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--tables=8", "no table '8'"),
        ("--shark.train.steps=1", "Did you mean sharc"),
        ("--dd.train.step=1", "train.steps"),
    ],
)
def test_a_mistake_is_explained_before_anything_runs(command, tmp_path, flag, message):
    status, _, errors = command("reproduce", "--workdir", tmp_path, "--scale", "smoke", flag)
    assert (status, message in errors, list(tmp_path.iterdir())) == (2, True, [])


@pytest.mark.slow
def test_the_smoke_scale_fills_every_table_and_resumes(
    backbone, small_gpt2, command, tmp_path, monkeypatch
):
    (tmp_path / "sharc").mkdir()
    for name in ("train", "dev", "test"):
        entries = [entry(n, snippet=f"a {name} {n}") for n in range(20)]
        (tmp_path / f"sharc/sharc_{name}.json").write_text(json.dumps(entries))
    monkeypatch.setenv("BISON_DATA_DIR", str(tmp_path))
    words = [
        "reproduce",
        "--workdir",
        tmp_path / "runs",
        "--scale",
        "smoke",
        "--sharc.data.task=sharc",
    ]
    words += [f"--config.model.name={backbone}", f"--gpt2.model.name={small_gpt2}"]

    status, output, errors = command(*words, "--tables", "4", "--data", "dd")
    assert (status, errors.index("TFLOP") < errors.index("Training")) == (0, True)
    assert "| ·" not in output
    assert "| ·" in command(*words, "--print")[1]
    status, output, errors = command(*words)
    assert (status, errors.count("Training 2 steps")) == (0, 12)
    assert output == (tmp_path / "runs/tables.md").read_text()
    assert re.findall(r"## (?:Table )?(\w+)", output) == [*"12344556677", "Sweep"]
    # Only a novel part can be empty.
    assert not re.search(r"\| · .*\|.*\|", output)
    answers = json.loads((tmp_path / "runs/sharc_test_predictions.json").read_text())
    assert [answer["utterance_id"] for answer in answers] == [f"u{n}" for n in range(20)]

    status, _, errors = command(*words, "--config.train.steps=3")
    assert (status, "train.steps was 2 and is now 3" in errors) == (2, True)
