"""Times and scores the models that `benchmarks.comparison` has trained, from texts to texts."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import transformers

from benchmarks import comparison, isolation, markdown
from benchmarks.workload import WritingJob, WritingResult, spread_evenly
from bison_jax.runtime.imports import import_optional, import_required
from bison_jax.scoring.bleu import token_tally

# These two counts hold at scale 1.
_BATCHED_SOURCES = 192
_SINGLE_SOURCES = 36
_CHART_FILE = "quality_and_speed.png"
_PEER_TITLES = {"t5": "T5-small", "gpt2": "GPT-2"}  # by transformers' model type


class _Runtime(NamedTuple):
    """Describes one way to run a model."""

    title: str
    function: str  # for `isolation.run`
    arguments: tuple[Any, ...] = ()  # those that follow the job
    is_timed_in_batches: bool = True


class _Result(NamedTuple):
    model: str
    runtime: str
    bleu: float | None  # of the batched outputs
    batched_speed: float | None  # in outputs a second
    single_speed: float


def table(workdir: Path, scale: float, repeats: int) -> Iterator[str]:
    """Yields a table for each data set in the workdir, and then draws them all in a chart."""
    results: dict[str, list[_Result]] = {}
    for name in comparison.DATA_SETS:
        dev_file = workdir / name / comparison.DEV_FILE
        if not dev_file.exists():
            continue
        dev = _sample(json.loads(dev_file.read_text()), round(_BATCHED_SOURCES * scale))
        sources = [source for source, _ in dev]
        golds = [references for _, references in dev]
        single_sources = _sample(sorted(sources, key=len), round(_SINGLE_SOURCES * scale))

        batched_title = f"outputs/s, {len(sources)} batched"
        single_title = f"outputs/s, {len(single_sources)} one by one"
        yield "\n" + markdown.header(name, "run by", "BLEU", batched_title, single_title)
        for model, folder in longest_trained(workdir / name).items():
            max_output_tokens = _max_output_tokens(folder, golds)
            single_job = WritingJob(folder, single_sources, 1, max_output_tokens, repeats)
            batched_job = WritingJob(folder, sources, None, max_output_tokens, repeats)
            for runtime in _runtimes(folder):
                result = _measure(model, runtime, single_job, batched_job, golds)
                results.setdefault(name, []).append(result)
                yield _table_row(result)

    if results and import_optional("matplotlib", "The chart"):
        _draw_chart(results).savefig(workdir / _CHART_FILE, dpi=110)
        yield f"\nThe chart is in {workdir / _CHART_FILE}."


def longest_trained(folder: Path) -> dict[str, Path]:
    """Returns the model that trained longest for each peer and each size of ours, by its title."""
    models = [file.parent for file in folder.glob("*-minutes/config.json")]
    models.sort(key=_training_minutes)
    titled_models = sorted((_title(model), model) for model in models)
    return dict(titled_models)


def is_ours(model: Path) -> bool:
    return (model / "bison.json").exists()


def _training_minutes(model: Path) -> float:
    """Reads the minutes from a folder's name, such as "t5-small-5-minutes"."""
    return float(model.name.removesuffix("-minutes").rpartition("-")[2])


def _title(model: Path) -> str:
    config = json.loads((model / "config.json").read_text())
    if not is_ours(model):
        return _PEER_TITLES[config["model_type"]]
    return f"BiSon, {config['num_hidden_layers']} layers of {config['hidden_size']}"


def _sample(rows: list[Any], count: int) -> list[Any]:
    """Returns about so many rows from all over the list: at least one, and none twice."""
    return spread_evenly(rows, min(max(count, 1), len(rows)))


def _max_output_tokens(model: Path, golds: list[list[str]]) -> int:
    """Returns just enough room for any right output, so that a peer's loop costs it little."""
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(model)
    texts = []
    for references in golds:
        texts += references
    return 1 + max(len(ids) for ids in tokenizer(texts).input_ids)


def _runtimes(model: Path) -> list[_Runtime]:
    """Returns the ways to run this model that are installed."""
    if is_ours(model):
        # The argument is the number of drafts, which are off in a large batch anyway.
        runtimes = [
            _Runtime("bison_jax", "ours.write", (None,)),
            _Runtime("bison_jax, 7 drafts", "ours.write", (7,), is_timed_in_batches=False),
            _Runtime("bison_jax, no drafts", "ours.write", (0,), is_timed_in_batches=False),
            _Runtime(
                "bison_jax, hindsight", "ours.write_with_hindsight", is_timed_in_batches=False
            ),
        ]
        if import_optional("onnx", "Timing the export"):
            for title, is_int8 in (("ONNX", False), ("ONNX int8", True)):
                runtime = _Runtime(title, "exported.write", (is_int8,), is_timed_in_batches=False)
                runtimes.append(runtime)
        return runtimes

    if not import_optional("torch", "Timing T5 and GPT-2"):
        return []
    # `comparison` has already timed PyTorch's batches.
    runtimes = [_Runtime("PyTorch", "fine_tuning.write", is_timed_in_batches=False)]
    if import_optional("ctranslate2", "Timing under CTranslate2"):
        for dtype in ("float32", "int8"):
            runtimes.append(_Runtime(f"CTranslate2 {dtype}", "ctranslate.write", (dtype,)))
    return runtimes


def _measure(
    model: str,
    runtime: _Runtime,
    single_job: WritingJob,
    batched_job: WritingJob,
    golds: list[list[str]],
) -> _Result:
    single: WritingResult = isolation.run(runtime.function, single_job, *runtime.arguments)
    if not runtime.is_timed_in_batches:
        return _Result(model, runtime.title, None, None, single.per_second)
    batched: WritingResult = isolation.run(runtime.function, batched_job, *runtime.arguments)
    bleu = token_tally(batched.outputs, golds).scores()["bleu_4"]
    return _Result(model, runtime.title, bleu, batched.per_second, single.per_second)


def _table_row(result: _Result) -> str:
    figures = (result.bleu, result.batched_speed, result.single_speed)
    cells = ["" if figure is None else f"{figure:.1f}" for figure in figures]
    return markdown.row(result.model, result.runtime, *cells)


def _draw_chart(results: dict[str, list[_Result]]) -> Any:
    """Returns a figure of BLEU against speed, with a panel for each data set."""
    size = (4.8 * len(results), 4.2)
    figure = import_required("matplotlib.figure", "The chart").Figure(size, layout="constrained")
    for panel, (name, data_set_results) in enumerate(results.items(), start=1):
        axes = figure.add_subplot(1, len(results), panel, title=name, xscale="log")
        for result in data_set_results:
            if result.batched_speed is not None:
                _plot_result(axes, result)
        axes.set(xlabel="outputs a second: ○ at batch 1, ● batched", ylabel="dev BLEU")
        axes.margins(0.1)
        axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.2))
    return figure


def _plot_result(axes: Any, result: _Result) -> None:
    """Draws a line from a hollow dot at the single speed to a filled dot at the batched speed."""
    label = result.model
    if result.runtime != "bison_jax":
        label += f", {result.runtime}"
    speeds = [result.single_speed, result.batched_speed]
    (line,) = axes.plot(speeds, [result.bleu, result.bleu], "-o", label=label)
    axes.plot(result.single_speed, result.bleu, "o", color=line.get_color(), markerfacecolor="w")
