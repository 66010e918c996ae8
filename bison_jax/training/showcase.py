"""A few of a finished run's held-out answers, shown as they were uncovered."""

import textwrap
from typing import Any

from bison_jax.blueprint import read_backbone
from bison_jax.config import Config
from bison_jax.data import json_files
from bison_jax.generation import printable, uncovering
from bison_jax.saved_model import find_model
from bison_jax.tasks import TASKS
from bison_jax.training import workdir as workdirs


def showcase(config: Config, workdir: str) -> str:
    """The first `decode.show` examples with distinct references, right or wrong."""
    folder = workdirs.resolve(workdir)
    paths = (folder / f"{split}_predictions.jsonl" for split in ("test", "dev"))
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        return "No held-out example was scored, so there is none to show."
    distinct: dict[str, dict[str, Any]] = {}
    for _, record in json_files.parse_lines(path.read_bytes().decode().split("\n"), str(path)):
        distinct.setdefault(record["references"][0], record)
    tokenizer = read_backbone(*find_model(str(folder))).tokenizer
    lines = ["", f"Held-out answers ({TASKS[config.data.task].title}), step by step:"]
    for reference, record in list(distinct.items())[: config.decode.show]:
        lines += [
            "",
            *textwrap.wrap(f"source     {record['source']}", 79, subsequent_indent=11 * " "),
        ]
        drafts = uncovering(tokenizer.labels(record["token_ids"]), record["order"])
        lines += [f"  step {step:<3} {draft}" for step, draft in drafts.items()]
        lines += [f"output     {record['output']}", f"reference  {reference}"]
    return "\n".join(map(printable, lines))
