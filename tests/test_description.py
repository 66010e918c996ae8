"""`--about` and `--example` reach a model's settings and its card."""

import json
import shutil
from dataclasses import replace

from bison_jax.commands import train
from bison_jax.inference.saved_model import find_model
from bison_jax.training.judging.model_card import with_description

MARKDOWN = "```\n\n## How to use it\r<img src=x> [a](b)"


def test_the_card_shows_the_owners_words_as_text_and_only_the_latest(trained):
    card = (trained / "model/README.md").read_text()
    settings = find_model(trained).settings
    described = with_description(card, replace(settings, about=MARKDOWN, example="a b"))
    assert described.partition("with bison_jax\n\n")[2].partition("| | |")[0] == (
        "What it is for:\n\n    ```\n    \n    ## How to use it\n    <img src=x> [a](b)\n\n"
        "A source to try:\n\n    a b\n\n"
    )
    assert with_description(described, settings) == card


def test_train_takes_the_words_as_they_are(command, monkeypatch):
    configs = []
    monkeypatch.setattr(train, "run", lambda flags: configs.append(train._build_config(flags)))
    command("train", "--config", "demo", "--about", " ", "--example", "none")
    assert (configs[0].data.about, configs[0].data.example) == (None, "none")


def test_a_finished_run_refuses_new_words_and_its_export_takes_them(trained, command, tmp_path):
    workdir = shutil.copytree(trained, tmp_path / "run")
    status, _, error = command("train", "--workdir", workdir, "--about", "It reverses.")
    assert status == 2
    assert "`bison-jax export`" in error

    output = tmp_path / "model"
    command("export", "--workdir", workdir, "--output", output, "--about", "It reverses.")
    assert json.loads((output / "bison.json").read_text())["about"] == "It reverses."
    assert "    It reverses.\n" in (output / "README.md").read_text()
