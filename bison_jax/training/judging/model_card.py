"""The card is the README.md of a saved model, for whoever it is handed to."""

import json
import os
import re
from collections.abc import Callable, Mapping

from bison_jax.runtime import VERSION
from bison_jax.scoring.tally import Scores
from bison_jax.settings import Settings
from bison_jax.text import fields
from bison_jax.training.judging import selection
from bison_jax.training.running.preparing import Prepared
from bison_jax.training.start import backbone_name

_SCORES = (
    "micro_accuracy",
    "macro_accuracy",
    "chrf",
    "sacrebleu",
    "bleu_4",
    "exact_match",
    "field_f1",
    "sari",
)
_USAGE = """\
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
_PRIVACY = """\
## What it holds of the training data

Read these before you share it. The licences of the encoder and of the data may apply to it too.

| file | holds |
|---|---|
| `spelling.json`, if it is there | words and word pairs in the targets of three or more sources |
| `vocabulary.json`, if it is there | tokens of the targets that come with three or more sources |
| `phrases.json`, if it is there | runs of tokens in the targets of three or more sources |
| `records.json`, if it is there | keys and labels of three or more sources; checksums of others |
| `guide.json`, if it is there | tokens that follow others in targets of three or more sources |
| `calibration.json` | the mean of the sources' states, and the main directions in which they vary |
| `bison.json` | the names of the columns, common keys of JSON targets, and any fixed answers |
| the weights | which tokens come with three or more sources, and any targets learnt by heart |
"""
_RARE_TOKENS_WARNING = (
    "\n**Without `train.freeze_rare`, as here, they show single rows' tokens too.**\n"
)
_ABOUT_LABEL = "What it is for:"
_EXAMPLE_LABEL = "A source to try:"
_DESCRIPTION = re.compile(rf"^({_ABOUT_LABEL}|{_EXAMPLE_LABEL})\n\n(    .*\n)+\n", re.MULTILINE)
_TITLE = re.compile(r"^# .*\n\n", re.MULTILINE)


def text(run: Prepared, step: int, results: dict[str, Scores]) -> str:
    """Returns the card of a run's model at this step, as Markdown."""
    origin, is_on_hub = _origin(run)
    lines = ["---", "library_name: bison_jax"]
    if is_on_hub:
        lines.append(f"base_model: {json.dumps(origin)}")
    lines += ["---", "", "# A text generator trained with bison_jax", "", "| | |", "|---|---|"]
    for name, value in _facts(run, step, origin).items():
        lines.append(f"| {name} | {value} |")
    lines.append("")
    for split in ("dev", "test"):
        if split in results:
            lines += _score_table(split, results[split])

    labels = run.model.codec.task.field_labels
    source = fields.as_text((label, "...") for label in labels) or "a source"
    lines.append(_USAGE.format(source=json.dumps(source)))
    privacy = _PRIVACY
    if not run.config.train.freeze_rare:
        privacy += _RARE_TOKENS_WARNING
    return with_description("\n".join([*lines, privacy]), run.model.settings)


def with_description(card: str, settings: Settings) -> str:
    """Returns the card with these settings' `about` and `example` under its title, and no other."""
    description = ""
    for label, words in ((_ABOUT_LABEL, settings.about), (_EXAMPLE_LABEL, settings.example)):
        if words:
            description += f"{label}\n\n{_as_code_block(words)}\n"
    card = _DESCRIPTION.sub("", card)
    title = _TITLE.search(card)
    place = title.end() if title else 0
    return card[:place] + description + card[place:]


def _origin(run: Prepared) -> tuple[str, bool]:
    """Returns the name of the model that the run started from, and whether it is on the hub."""
    name = run.config.train.init_from or backbone_name(run.config.model)
    looks_like_hub_name = re.fullmatch(r"[\w.-]+(/[\w.-]+)?", name)
    if looks_like_hub_name and not os.path.exists(name):
        return name, True
    return os.path.basename(os.path.normpath(name)), False  # The rest of a path is private.


def _facts(run: Prepared, step: int, origin: str) -> dict[str, str]:
    model = run.config.model
    data = run.config.data
    train = run.config.train
    kind = model.kind if model.pretrained else f"{model.kind}, from random weights"
    training = f"{step:,} steps of {train.batch_size}, at a rate of {train.learning_rate:g}"
    if model.lora_rank:
        training += f", with LoRA of rank {model.lora_rank}, merged"
    limits = f"sources of {data.max_source_length} tokens, outputs of {data.max_target_length}"
    origin_title = "trained on from" if train.init_from else "encoder"
    rows = f"{len(run.splits['train'].sources):,} pairs"
    if run.model_labelled:
        rows += f". {on_teachers(run.model_labelled, _as_code)}"
    return {
        "task": run.model.codec.task.title,
        origin_title: _as_code(origin),
        "kind": kind,
        "training data": rows,
        "training": training,
        "limits": limits,
        "written by": f"bison_jax {VERSION}",
    }


def on_teachers(counts: Mapping[str, int], as_name: Callable[[str], str] = str) -> str:
    """Says how many rows are model-labelled, and by which models."""
    parts = [f"{count:,} by {as_name(name)}" for name, count in counts.items()]
    return (
        f"{sum(counts.values()):,} of its run's rows are model-labelled: {', '.join(parts)}. On "
        "those, a score means agreement with that model."
    )


def _score_table(split: str, scores: Scores) -> list[str]:
    names = [name for name in _SCORES if name in scores]
    rows = {"this model": scores}
    for key, title in selection.BASELINES.items():
        if key in scores:
            rows[title] = scores[key]

    lines = [f"## Scores on {scores['examples']:,} {split} examples, from 0 to 100", ""]
    if "folds" in scores:
        lines += ["They are of models that each lacked those rows. This one has learnt all.", ""]
    seen = scores.get("in_training")
    if seen:
        lines += [f"{seen:,} examples are training rows, and count only if all are.", ""]
    lines.append(f"| | {' | '.join(names)} |")
    lines.append("|---" * (1 + len(names)) + "|")
    for title, row in rows.items():
        cells = [f"{row[name]:.1f}" for name in names]
        lines.append(f"| {title} | {' | '.join(cells)} |")
    return [*lines, ""]


def _as_code(text: str) -> str:
    """Puts a user's text in a table's cell, so that nothing in it is markup."""
    plain = re.sub(r"[`|\s]+", " ", text)
    return f"`{plain}`"


def _as_code_block(text: str) -> str:
    """Indents a user's text, so that nothing in it is markup, and no line of it ends the block."""
    return "".join(f"    {line}\n" for line in text.splitlines())
