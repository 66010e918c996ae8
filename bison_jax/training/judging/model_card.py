"""The README.md of a saved model, for whoever it is handed to."""

import json
import os
import re

from bison_jax.config import BERT_BASE
from bison_jax.runtime import VERSION
from bison_jax.scoring.tally import Scores
from bison_jax.text import fields
from bison_jax.training.judging import selection
from bison_jax.training.running.preparing import Prepared

FILE = "README.md"
_SCORES = ("micro_accuracy", "macro_accuracy", "chrf", "sacrebleu", "bleu_4", "exact_match", "sari")
_USE = """\
## How to use it

With bison_jax installed, and this folder as `model`:

```python
import bison_jax

model = bison_jax.load("model")
print(model.generate([{source}])[0].text)
```

**Do not generate with transformers.** It opens the weights of an encoder, but it does not decode
as bison_jax does: it knows nothing of placeholders, attention layouts, the pointer or spelling.
"""
_WORDS = """\
## What it holds of the training data

Read these before you share it. The licences of the encoder and of the data may apply to it too.

| file | holds |
|---|---|
| `spelling.json`, if it is there | words and word pairs that three or more targets hold |
| `vocabulary.json`, if it is there | tokens of the targets that three or more rows hold |
| `phrases.json`, if it is there | runs of tokens that three or more targets hold |
| `guide.json`, if it is there | tokens that followed others in three or more targets |
| `bison.json` | the names of the columns, common keys of JSON targets, and any fixed answers |
| the weights | which tokens three or more rows hold, and any targets learnt by heart |
"""
_RARE = "\n**Without `train.freeze_rare`, as here, they show single rows' tokens too.**\n"


def text(run: Prepared, step: int, results: dict[str, Scores]) -> str:
    config, task, rows = run.config, run.model.codec.task, len(run.splits["train"].sources)
    model, train, start = config.model, config.train, config.train.init_from or config.model.name
    start = run.model.network.usual_backbone if start == BERT_BASE else start
    is_on_hub = not os.path.exists(start) and bool(re.fullmatch(r"[\w.-]+(/[\w.-]+)?", start))
    name = start if is_on_hub else os.path.basename(os.path.normpath(start))  # A path is private.
    facts = {
        "task": task.title,
        "trained on from" if train.init_from else "encoder": _code(name),
        "kind": model.kind + ("" if model.pretrained else ", from random weights"),
        "training data": f"{rows:,} pairs",
        "training": f"{step:,} steps of {train.batch_size}, at a rate of {train.learning_rate:g}"
        + (f", with LoRA of rank {model.lora_rank}, merged" if model.lora_rank else ""),
        "limits": f"sources of {config.data.max_source_length} tokens, "
        f"outputs of {config.data.max_target_length}",
        "written by": f"bison_jax {VERSION}",
    }
    header = ["library_name: bison_jax"]
    if is_on_hub:
        header.append(f"base_model: {json.dumps(name)}")
    lines = ["---", *header, "---", "", "# A text generator trained with bison_jax", ""]
    lines += ["| | |", "|---|---|", *(f"| {key} | {value} |" for key, value in facts.items())]
    source = fields.as_text((label, "...") for label in task.field_labels)
    use = _USE.format(source=json.dumps(source or "a source"))
    return "\n".join(
        [*lines, "", *_scores(results), use, _WORDS + ("" if train.freeze_rare else _RARE)]
    )


def _scores(results: dict[str, Scores]) -> list[str]:
    lines = []
    for split in filter(results.__contains__, ("dev", "test")):
        scores = results[split]
        names = [name for name in _SCORES if name in scores]
        rows = {"this model": scores}
        rows |= {title: scores[key] for key, title in selection.BASELINES.items() if key in scores}
        lines += [f"## Scores on {scores['examples']:,} {split} examples, from 0 to 100", ""]
        if seen := scores.get("in_training"):
            lines += [f"{seen:,} examples are training rows, and count only if all are.", ""]
        lines += [f"| | {' | '.join(names)} |", "|---" * (1 + len(names)) + "|"]
        for title, row in rows.items():
            lines += [f"| {title} | {' | '.join(f'{row[name]:.1f}' for name in names)} |"]
        lines += [""]
    return lines


def _code(name: str) -> str:
    """A user's text in a table's cell, where nothing in it is markup."""
    return "`{}`".format(re.sub(r"[`|\s]+", " ", name))
