"""Speed and BLEU of the models that `benchmarks.comparison` has trained, from texts to texts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks import comparison, isolation
from benchmarks.workload import Writing, Written
from bison_jax.runtime.imports import needed, optional
from bison_jax.scoring.bleu import token_tally

_BATCHED, _SINGLE = 192, 36  # sources at scale 1
# `comparison` has timed PyTorch's batches, and drafts are off in a large batch anyway.
_ONLY_SINGLE = ("PyTorch", "ONNX", "bison_jax, no drafts", "bison_jax, hindsight")


class Row(NamedTuple):
    model: str
    runtime: str
    bleu: float | None  # of the batched outputs
    batched: float | None  # outputs a second
    single: float


def table(workdir: Path, scale: float, repeats: int) -> Iterator[str]:
    measured: dict[str, list[Row]] = {}
    for name in comparison.DATA_SETS:
        if not (file := workdir / name / comparison.DEV_FILE).exists():
            continue
        dev = _spread(json.loads(file.read_text()), round(_BATCHED * scale))
        sources, golds = map(list, zip(*dev, strict=True))
        few = _spread(sorted(sources, key=len), round(_SINGLE * scale))
        speeds = f"outputs/s, {len(sources)} batched | outputs/s, {len(few)} one by one"
        yield f"\n| {name} | run by | BLEU | {speeds} |\n|---|---|---|---|---|"
        for model, folder in longest_trained(workdir / name).items():
            longest = _longest_output(folder, golds)
            for runtime, (function, *how) in _runtimes(folder).items():
                job = Writing(folder, few, 1, longest, repeats)
                single: Written = isolation.run(function, job, *how)
                row = Row(model, runtime, None, None, single.per_second)
                if runtime not in _ONLY_SINGLE:
                    job = job._replace(sources=sources, batch_size=None)
                    outputs, speed = isolation.run(function, job, *how)
                    bleu = token_tally(outputs, golds).scores()["bleu_4"]
                    row = row._replace(bleu=bleu, batched=speed)
                measured.setdefault(name, []).append(row)
                figures = ("" if x is None else f"{x:.1f}" for x in row[2:])
                yield f"| {' | '.join([model, runtime, *figures])} |"
    if measured and optional("matplotlib", "The chart"):
        chart(measured).savefig(workdir / "quality_and_speed.png", dpi=110)
        yield f"\nThe chart is in {workdir / 'quality_and_speed.png'}."


def chart(measured: dict[str, list[Row]]) -> Any:
    figure = needed("matplotlib.figure", "The chart").Figure(
        (4.8 * len(measured), 4.2), layout="constrained"
    )
    for number, (name, rows) in enumerate(measured.items(), 1):
        axes = figure.add_subplot(1, len(measured), number, title=name, xscale="log")
        for row in rows:
            if row.batched is not None:
                label = row.model if row.runtime == "bison_jax" else f"{row.model}, {row.runtime}"
                (line,) = axes.plot([row.single, row.batched], 2 * [row.bleu], "-o", label=label)
                axes.plot(row.single, row.bleu, "o", color=line.get_color(), markerfacecolor="w")
        axes.set(xlabel="outputs a second: ○ at batch 1, ● batched", ylabel="dev BLEU")
        axes.margins(0.1)
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return figure


def _spread(rows: list[Any], count: int) -> list[Any]:
    count = min(max(count, 1), len(rows))
    return [rows[len(rows) * (2 * i + 1) // (2 * count)] for i in range(count)]


def longest_trained(folder: Path) -> dict[str, Path]:
    """For each peer, and for each size of ours."""
    models = [file.parent for file in folder.glob("*-minutes/config.json")]
    models.sort(key=lambda model: float(model.name.split("-minutes")[0].rpartition("-")[2]))
    return dict(sorted((_title(model), model) for model in models))


def _title(model: Path) -> str:
    config = json.loads((model / "config.json").read_text())
    if not (model / "bison.json").exists():
        return {"t5": "T5-small", "gpt2": "GPT-2"}[config["model_type"]]
    return f"BiSon, {config['num_hidden_layers']} layers of {config['hidden_size']}"


def _longest_output(model: Path, golds: list[list[str]]) -> int:
    """Room for any right output, so that a peer's looping one costs it little."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    return 1 + max(map(len, tokenizer([text for each in golds for text in each]).input_ids))


def _runtimes(model: Path) -> dict[str, tuple[Any, ...]]:
    if (model / "bison.json").exists():
        return {
            "bison_jax": ("ours.write", None),
            "bison_jax, no drafts": ("ours.write", 0),
            "bison_jax, hindsight": ("ours.write_with_hindsight",),
        } | ({"ONNX": ("exported.write",)} if optional("onnx", "Timing the export") else {})
    converted = {f"CTranslate2 {kind}": ("ctranslate.write", kind) for kind in ("float32", "int8")}
    if not optional("torch", "Timing T5 and GPT-2"):
        return {}
    has_converter = optional("ctranslate2", "Timing under CTranslate2")
    return {"PyTorch": ("fine_tuning.write",)} | (converted if has_converter else {})
