"""What runs where only JAX's libraries, transformers and sacrebleu are installed."""

import json
import re
from importlib import metadata

from packaging.requirements import Requirement
from support import python, train_arguments

_IMAGE = ["jax", "flax", "optax", "orbax-checkpoint", "transformers", "sacrebleu", "jaxtyping"]


def canonical(name):
    return re.sub("[-_.]+", "-", name).lower()


def absent_modules():
    present, waiting = {"bison-jax"}, [(name, "") for name in _IMAGE]
    for name, extra in waiting:
        present.add(canonical(name))
        for each in map(Requirement, metadata.requires(name) or ()):
            if not each.marker or each.marker.evaluate({"extra": extra}):
                waiting += {(each.name, x) for x in ("", *each.extras)}.difference(waiting)
    owners = metadata.packages_distributions().items()
    return [module for module, names in owners if present.isdisjoint(map(canonical, names))]


def test_train_generate_and_the_benchmark_run_and_name_what_they_skip(config, tmp_path):
    config.train.steps, absent = 2, absent_modules()
    assert {"spacy", "tensorboardX", "matplotlib", "pyarrow"} <= set(absent)
    (tmp_path / "a.parquet").touch()
    generate = ["generate", "--model", str(tmp_path / "run")]
    commands = [
        ["train", *train_arguments(config, tmp_path / "run")],
        [*generate, "--text", "a b"],
        [*generate, "--input", str(tmp_path / "a.parquet")],
        ["serve", "--model", str(tmp_path / "run")],
    ]
    script = f"""
import sys
sys.modules.update(dict.fromkeys(set({absent}) - set(sys.modules)))
import benchmarks.__main__, benchmarks.ours, bison_jax.checking.report
from bison_jax import commands, tasks
statuses = [commands.main(words) for words in {commands}]
sharc = tasks.TASKS["sharc"]
print(statuses, sharc.selection, sharc.metrics(["Yes", "Are you?"], [["yes"], ["No"]]))
"""
    run = python("-c", script)
    scores = {"examples": 2, "micro_accuracy": 50.0, "macro_accuracy": 50.0}
    assert run.stdout.splitlines()[-1:] == [f"[0, 0, 2, 2] micro_accuracy {scores}"], run.stderr
    for package in ("tensorboardX", "openpyxl", "rapidfuzz", "pyarrow", "spacy"):
        assert run.stderr.count(f"pip install {package}") == 1
    assert "its serve extra" in run.stderr
    results = json.loads((tmp_path / "run/results.json").read_text())["test"]
    assert ("chrf" in results, "rouge_l" in results) == (True, False)
