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
_COMMON = {
    "model.name": "encoder",
    "model.dtype": "float32",
    "data.train": "train.csv",
    "data.dev": "dev.csv",
    "data.max_source_length": 12,
    "data.max_target_length": 5,
    "train.steps": 120,
    "train.batch_size": 8,
    "train.learning_rate": 1e-2,
    "train.log_every": 10,
}
_BLOCKS = {"model.layout": "block", "model.block_size": 2, "placeholders.suffix": 0.5}
_POINTER = {
    "model.block_size": 1,
    "model.pointer": True,
    "model.vocabulary": "targets",
    "placeholders.strategy": "auto",
}
RUNS = {
    "format_1": _COMMON | {"model.dropout": 0.0},  # That release drew its dropout otherwise.
    "format_2": _COMMON | _BLOCKS | {"placeholders.loss_on": "hidden"},
    "format_2_baseline": _COMMON | {"model.kind": "bert_decoder", "model.layers": 1},
    "format_3": _COMMON | _BLOCKS | _POINTER,
}
# The flags of `--config pairs` in the run "format_2_pairs".
EARLIER_PAIRS = {key: value for key, value in _COMMON.items() if key != "train.learning_rate"}
_SHORT = {"model.name": "wordy_encoder", "train.steps": 120, "train.log_every": 10}
_SHORT |= {"train.eval_every": 40, "train.learning_rate": 1e-2}
_MARKS = _SHORT | {"data.train": "marks.csv", "data.dev": "marks_dev.csv"}
_RULES = _SHORT | {"data.train": "rules.json", "data.dev": "rules.json", "data.test": "rules.json"}
_RULES |= {"data.max_source_length": 30, "data.max_target_length": 6, "data.made_rows": 0}
# A shipped config, and what is changed in it.
SHIPPED = {
    "format_2_pairs": ("pairs", EARLIER_PAIRS),
    "format_3_marks": ("pairs", _MARKS),
    "format_3_lora": ("pairs", _MARKS | {"model.lora_rank": 2, "train.freeze": "1"}),
    "format_3_decisions": ("sharc_best", _RULES),
}
MARKED = ["a B c", "d c b a e", "e Zoë a", "b", "c a 北 b"]
FIELDED = [
    f"question: i?\nrule: g h {word}{turn}"
    for word in "jk"
    for turn in ("", "\nyes: g h?", "\nno: g h?")
]


def sources(run):
    return FIELDED if "decisions" in run else MARKED if run[-5:] in ("marks", "_lora") else SOURCES


def config_of(run):
    config = bison_jax.Config() if run in RUNS else bison_jax.get_config(SHIPPED[run][0])
    for key, value in (RUNS.get(run) or SHIPPED[run][1]).items():
        section, name = key.split(".")
        setattr(getattr(config, section), name, value)
    return config


def losses(workdir):
    records = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    return [record["loss"] for record in records if "loss" in record]


def calls(run):
    """The keyword arguments of the calls to `generate` that are recorded."""
    greedy = [{"strategy": name} for name in STRATEGIES[: 1 if "baseline" in run else None]]
    controlled = [{"temperature": 2.0, "seed": 3}, {"template": "_ c d _"}]
    if run in SHIPPED and run != "format_2_pairs":
        return [{}, {"drafts": 0}, {"beams": 2}, {"min_length": 2}, *controlled]
    return greedy + ([] if run == "format_1" else controlled)


def outputs(model, run, call):
    return [[g.text, g.token_ids, g.order] for g in model.generate(sources(run), **call)]


def record(run):
    from bison_jax.training.trainer import Trainer

    bison_jax.train_and_evaluate(config_of(run), "unbroken")
    model = bison_jax.load(shutil.copytree("unbroken/model", f"{run}/model"))
    expected = {"losses": losses("unbroken")}
    expected["outputs"] = [outputs(model, run, call) for call in calls(run)]
    expected["scores"] = [each.score for each in model.generate(sources(run))]
    Path(run, "expected.json").write_text(json.dumps(expected) + "\n")
    shutil.rmtree("unbroken")

    advance = Trainer.advance

    def advance_and_stop(trainer, *arguments):
        if trainer.step + 1 == STOPPED_AT:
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
