"""Records what a release saves and computes: python record.py RUN...

Run it in this folder, with that release on PYTHONPATH. What it writes is never written again.
"""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import bison_jax

STOPPED_AT = 50
SOURCES = ["a b c", "d c b a e", "e e a", "b", "c a d b"]
STRATEGIES = ["left_to_right", "right_to_left", "lowest_entropy", "one_step_greedy"]
_SHORT = {"model.name": "wordy_encoder", "train.steps": 120, "train.log_every": 10}
_SHORT |= {"train.eval_every": 40, "train.learning_rate": 1e-2}
_MARKS = _SHORT | {"data.train": "marks.csv", "data.dev": "marks_dev.csv"}
_RULES = _SHORT | {"data.train": "rules.json", "data.dev": "rules.json", "data.test": "rules.json"}
_RULES |= {"data.max_source_length": 30, "data.max_target_length": 6, "data.made_rows": 0}
_RECORDS = _SHORT | {"data.train": "records.csv", "data.dev": "records_dev.csv"}
# Its steps are planned from its minutes, and its held-out rows are drawn by their hash.
_LETTERS = {"model.name": "wordy_encoder", "data.train": "letters.csv", "train.minutes": 60}
_LETTERS |= {"train.log_every": 10, "train.learning_rate": 1e-2}
# The shipped config of a run, and what is changed in it.
COMMANDS = {
    "format_3_marks": ("pairs", _MARKS),
    "format_3_lora": ("pairs", _MARKS | {"model.lora_rank": 2, "train.freeze": "1"}),
    "format_3_decisions": ("sharc_best", _RULES),
    "format_4": ("pairs", _RECORDS),
    "format_4_minutes": ("pairs", _LETTERS),
}
# The settings of the others are in their workdirs.
RUNS = ["format_1", "format_2", "format_2_baseline", "format_2_pairs", "format_3", *COMMANDS]
MARKED = ["a B c", "d c b a e", "e Zoë a", "b", "c a 北 b"]
FIELDED = [
    f"question: i?\nrule: g h {word}{turn}"
    for word in "jk"
    for turn in ("", "\nyes: g h?", "\nno: g h?")
]


def sources(run):
    if run == "format_4_minutes":
        return ["abc", "dcbae", "eea", "b", "cAdb"]
    return FIELDED if "decisions" in run else MARKED if run in COMMANDS else SOURCES


def config_of(run):
    name, changes = COMMANDS[run]
    config = bison_jax.get_config(name)
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    return config


def losses(workdir):
    records = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def calls(run):
    """The keyword arguments of the calls to `generate` that are recorded."""
    greedy = [{"strategy": name} for name in STRATEGIES[: 1 if "baseline" in run else None]]
    # From format 4 on, a model that cannot look ahead refuses words after a blank.
    template = "c d _ _" if run.startswith("format_4") else "_ c d _"
    controlled = [{"temperature": 2.0, "seed": 3}, {"template": template}]
    if run in COMMANDS:
        return [{}, {"drafts": 0}, {"beams": 2}, {"min_length": 2}, *controlled]
    return greedy + ([] if run == "format_1" else controlled)


def outputs(model, run, call):
    return [[g.text, g.token_ids, g.order] for g in model.generate(sources(run), **call)]


def record(run):
    from bison_jax.training.running.trainer import Trainer

    bison_jax.train_and_evaluate(config_of(run), "unbroken")
    model = bison_jax.load(shutil.copytree("unbroken/model", f"{run}/model"))
    expected = {"losses": losses("unbroken")}
    expected["outputs"] = [outputs(model, run, call) for call in calls(run)]
    expected["scores"] = [each.score for each in model.generate(sources(run))]
    expected["p_correct"] = [each.p_correct for each in model.generate(sources(run))]
    Path(run, "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("unbroken")

    advance = Trainer.advance

    def advance_and_stop(trainer, *arguments):
        has_begun = Path(run, "stopped/config.json").exists()  # Before, the steps are only timed.
        if has_begun and trainer.step + 1 == STOPPED_AT:
            os.kill(os.getpid(), signal.SIGTERM)
        return advance(trainer, *arguments)

    Trainer.advance = advance_and_stop
    try:
        bison_jax.train_and_evaluate(config_of(run), f"{run}/stopped")
    except KeyboardInterrupt:
        Trainer.advance = advance


if __name__ == "__main__":
    for name in sys.argv[1:]:
        record(name)
