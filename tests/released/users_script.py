"""A user's program that uses every public name, config key and flag of the release of format 2.

It must run on every later release, changed only by the steps in CHANGELOG.md,
in a folder that holds the files beside it.
"""

import contextlib
import dataclasses
import importlib
import io
import json
import sys
from pathlib import Path

import bison_jax
from bison_jax import Config, Generation, Model, UserError, get_config, load, train_and_evaluate

BASE = {
    "model": {
        "name": "google-bert/bert-base-uncased", "pretrained": True, "kind": "bison",
        "layers": None, "layout": "full", "block_size": 8, "dtype": "auto", "dropout": None,
    },
    "data": {
        "task": "pairs", "name": None, "train": None, "dev": None, "test": None,
        "source": "source", "target": "target", "max_source_length": None,
        "max_target_length": None, "keep_source": "auto", "every_turn": False,
        "eval_limit": None, "seed": 0,
    },
    "placeholders": {
        "strategy": "gaussian", "mean": 0.5, "std": 0.6, "loss_on": "all", "suffix": 0.0,
    },
    "train": {
        "epochs": 10, "steps": None, "batch_size": 32, "learning_rate": 1e-4,
        "schedule": "linear", "seed": 0, "accumulation": None, "rematerialize": False,
        "init_from": None, "eval_every": None, "patience": None, "log_every": 20,
        "checkpoint_every": 1000, "checkpoint_minutes": 15.0, "drive_gigabytes": 8.0,
        "profile_steps": 0,
    },
    "decode": {"strategy": "left_to_right", "batch_size": None, "show": 0},
}  # fmt: skip
CONTROLS = {
    "temperature": 0.8, "top_k": 5, "top_p": 0.9, "seed": 1, "min_length": 1, "no_repeat_ngram": 2,
}  # fmt: skip
CONTROL_FLAGS = " ".join(f"--{name} {value}" for name, value in CONTROLS.items())


def command(line, status=0):
    """As `python -m bison_jax.NAME` runs it. Gives standard output."""
    name, *words = line.split()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert importlib.import_module(f"bison_jax.{name}").main(words) == status, line
    return output.getvalue()


def python_interface():
    assert isinstance(bison_jax.__version__, str)
    for name in ("dd", "dd_fast", "sharc", "sharc_fast", "pairs", "e2e_cleaned", "demo"):
        assert isinstance(get_config(name=name), Config)
    config = Config()
    for section, values in BASE.items():
        for name, value in values.items():  # the upgrade step: these were once the defaults
            setattr(getattr(config, section), name, value)
        assert values.items() <= dataclasses.asdict(getattr(config, section)).items()
    config.model.name, config.train.steps = Path("encoder"), 2
    config.data.train, config.data.dev, config.data.source = "train.csv", "dev.csv", ["source"]
    config.data.max_source_length, config.data.max_target_length = 12, 5
    results = train_and_evaluate(config=config, workdir=Path("run"))
    assert results == json.loads(Path("run/results.json").read_text())
    assert {"bleu_4", "precision_4", "sacrebleu", "chrf", "lookup", "novel"} <= set(results["dev"])

    model = load(model="format_2/model")
    assert isinstance(model, Model)
    options = {"strategy": "left_to_right", "batch_size": 1, "samples": 2, **CONTROLS}
    options["template"] = "_ c _"
    model.warm_up(most_sources=1, **options)
    first, second = model.generate(sources=["a b c"], progress=False, **options)
    assert list(model.stream(sources=iter(["a b c"]), progress=True, **options)) == [first, second]
    assert (first.tokens[1], first.order, first.truncated) == ("c", [0, -1, 1], False)
    assert (first.source, second.sample, len(first.log_probs)) == ("a b c", 1, 3)
    fields = ("source", "text", "token_ids", "order", "truncated", "tokens", "log_probs", "sample")
    assert Generation(*(getattr(first, name) for name in fields)) == first
    (at_once,) = model.generate(["a b c"], strategy=lambda log_probs, covered: covered)
    assert at_once.order == [0, 0]
    try:
        model.generate("a b c")
        raise AssertionError("A lone text was taken for a list.")
    except UserError:
        pass

    analysis = model.analyze(sources=["a b c"], layer=1)
    assert (analysis.table()["layer"], analysis.attention(example=1, head=2)["head"]) == (1, 2)
    assert analysis.generations[0].text == "B f"
    for figure in (analysis.head_bars(), analysis.heat_map(example=1, head=1), analysis.orders(1)):
        assert figure.axes


def commands():
    every_key = " ".join(
        f"--config.{section}.{key}={value}"
        for section, values in BASE.items()
        for key, value in values.items()
    )
    train = f"--config pairs {every_key} --config.model.name encoder --config.train.steps=2 "
    train += "--config.data.train=train.csv --config.data.dev=dev.csv "
    train += "--config.data.max_source_length=12 --config.data.max_target_length=5"
    assert "Expected time" in command(f"train {train} --dry_run")
    assert (
        json.loads(command(f"train {train} --workdir run"))["dev"]["examples"] == 5
    )  # One is in train.

    model, rows = "--model format_2/model", "--input dev.csv --task pairs --source source --limit 2"
    (row,) = command(f"generate {model} --text a --strategy confidence@0.7").splitlines()
    assert set(json.loads(row)) >= {"source", "output", "token_ids", "order", "truncated"}
    command(
        f"generate {model} {rows} --output out.jsonl --batch_size 1 --log_probs --samples 2 "
        f"--template _ {CONTROL_FLAGS}"
    )
    written = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [(row["sample"], len(row["log_probs"])) for row in written] == [(0, 1), (1, 1)] * 2

    evaluate = "evaluate --task pairs --gold dev.csv --source source --target target --limit 6"
    outputs = "run/dev_predictions.jsonl"
    assert "bleu_4" in command(f"{evaluate} --predictions {outputs}")
    rest = f"--train train.csv --compare {outputs} --strategy no_look_ahead --json"
    assert {"lookup", "difference"} <= set(json.loads(command(f"{evaluate} {model} {rest}")))

    command(f"analyze {model} {rows} --output seen --layer 1 --head 2 --examples 2 --format pdf")
    assert Path("seen/heat_map_2.pdf").exists()
    sys.stdin = io.StringIO("a b c\n/reset\n/quit\n")
    assert "model: " in command(f"chat {model} --show --strategy left_to_right {CONTROL_FLAGS}")

    study = "reproduce --workdir study --scale smoke --data dd"
    assert "Table 4" in command(f"{study} --tables 3,4 --print --dd.train.steps=3")
    listing = command(
        f"{study} --dry_run --tables 4 --config.model.name=encoder --dd.data.max_source_length=8"
    )
    assert "dd_bison_seed0" in listing
    # Compiling needs a TPU's compiler. A wrong key is met after the flags have been accepted.
    command("plan --config dd --accelerator v4-8 --config.no.such_key=1", status=2)


python_interface()
commands()
