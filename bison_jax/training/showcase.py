"""A few of a finished run's held-out answers, shown as they were uncovered."""

import textwrap
from typing import Any

from bison_jax.config import Config
from bison_jax.data import files
from bison_jax.tasks import TASKS
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.training import workdir as workdirs

_PLACEHOLDER = "_"


def showcase(config: Config, workdir: str) -> str:
    """The first `decode.show` examples with distinct references, right or wrong."""
    folder = workdirs.resolve(workdir)
    paths = (folder / f"{split}_predictions.jsonl" for split in ("test", "dev"))
    path = next((path for path in paths if path.exists()), None)
    if path is None:
        return "No held-out example was scored, so there is none to show."
    distinct: dict[str, dict[str, Any]] = {}
    for _, record in files.json_lines(str(path)):
        distinct.setdefault(record["references"][0], record)
    tokenizer = Tokenizer(folder / "model")
    lines = [f"\nHeld-out answers ({TASKS[config.data.task].title}), step by step:"]
    for reference, record in list(distinct.items())[: config.decode.show]:
        source = textwrap.wrap(record["source"], 68)
        lines += ["", "source     " + "\n           ".join(source)]
        drafts = uncovering(tokenizer.pieces(record["token_ids"]), record["order"])
        lines += [f"  step {step:<3} {draft}" for step, draft in drafts.items()]
        lines += [f"output     {record['output']}", f"reference  {reference}"]
    return "\n".join(lines)


def uncovering(pieces: list[str], order: list[int]) -> dict[int, str]:
    """The output's slots after each step that uncovered one of them."""
    return {
        step: " ".join(
            piece if uncovered <= step else _PLACEHOLDER
            for piece, uncovered in zip(pieces, order, strict=True)
        )
        for step in sorted(set(order))
    }
