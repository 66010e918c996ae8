"""This measures the steps, time and BLEU of `confidence` at a few thresholds, for one model."""

import argparse
import functools

import bison_jax
from benchmarks.ours import measure
from bison_jax.data.examples import ReadRequest
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Job, Output
from bison_jax.tasks import TASKS

STRATEGIES = ("left_to_right", "confidence@0.9", "confidence@0.7", "confidence@0.5")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.confidence", description=__doc__)
    parser.add_argument("model", help="a workdir or model folder")
    parser.add_argument("gold", help="a file with the model's columns")
    arguments = parser.parse_args()
    model = bison_jax.load(arguments.model)
    settings = model.settings
    task = TASKS[settings.task]
    request = ReadRequest("dev", settings.source_column)
    request = request.with_targets(settings.target_column, settings.fields, settings.lists)
    groups = task.group(list(task.read(arguments.gold, request)))
    texts = [group[0].source for group in groups]
    jobs = [Job(source.ids) for source in model.codec.encode_sources(texts)]

    def work(decoder: Decoder) -> list[Output]:
        return [output for (output,) in decoder.decode(jobs)]

    print("| strategy | steps per example | ms per example | `bleu_4` |\n|---|---|---|---|")
    for strategy in STRATEGIES:
        run = functools.partial(work, model.decoder(strategy))
        result = measure(run, run, 1, len(texts))
        outputs = [model.codec.decode(*pair) for pair in zip(result.outputs, texts, strict=True)]
        milliseconds = 1000 * result.seconds
        bleu = task.score(outputs, groups)["bleu_4"]
        row = f"| `{strategy}` | {result.steps:.1f} | {milliseconds:.1f} | {bleu:.2f} |"
        print(row, flush=True)


if __name__ == "__main__":
    main()
