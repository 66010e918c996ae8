"""Writes the exported folder, and keeps it only if it does what the model does."""

import dataclasses
import json
import logging
from importlib import resources
from typing import Any

from etils import epath

from bison_jax.errors import RunError, UserError
from bison_jax.exporting import checking, greedy
from bison_jax.inference import documents
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import SavedModel
from bison_jax.runtime import storage
from bison_jax.text import forms, pieces
from bison_jax.training.judging import model_card
from bison_jax.training.running import arithmetic

_log = logging.getLogger(__name__)
FORMAT_VERSION = 1
_PROGRAMS = ("bison.py", "requirements.txt", "bison.mjs", "package.json", "index.html")
_MOST_BYTES = 2**31  # of an ONNX file
_WIDEST_FOR_ONE_THREAD = 256  # The products of such a model are too small to share out.
_USE = """\
## How to use it

| in | run in this folder |
|---|---|
| Python | `pip install -r requirements.txt`, and then `python bison.py < sources.txt` |
| Node 20 or later | `npm install`, and then `node bison.mjs < sources.txt` |
| a browser | `npm install`, and then `python -m http.server -b 127.0.0.1`, or any static server |

In a program, `bison.load(folder).generate(sources)` gives objects with `text`, `finished`,
`p_correct` and `error`. It writes greedily, one source at a time.

"""
_HOLDS = """\
## What it holds of the training data

`settings.json` has the phrases and the keys of JSON that three or more targets hold. The weights
show which tokens three or more rows hold, and may write targets that they learnt by heart. The
licences of the encoder and of the data may apply too.
"""


def export(saved: SavedModel, folder: epath.Path, is_int8: bool) -> dict[str, Any]:
    """Gives what the check measured."""
    _require_exportable(saved.without_weights(), is_int8)
    model = saved._replace(settings=dataclasses.replace(saved.settings, dtype="float32")).load()
    folder.parent.mkdir(parents=True, exist_ok=True)
    with storage.replacing(folder) as partial:
        partial.mkdir()
        write(model, partial, is_int8)
        _log.info("Checking the export against the model.")
        found = checking.measure(model, partial, saved.dev_examples()[0], is_int8)
        if not is_int8 and found["different"]:
            raise RunError(f"The export is wrong, and was not kept. {checking.as_text(found)}")
        storage.write_json(partial / "check.json", found)
        storage.write_text(partial / model_card.FILE, _card(saved, found))
    return found


def write(model: Model, folder: epath.Path, is_int8: bool = False) -> None:
    (folder / "model.onnx").write_bytes(greedy.as_onnx(model, is_int8).SerializeToString())
    rules, spelling = model.codec.tokenizer.portable()
    storage.write_text(folder / "tokenizer.json", rules)
    storage.write_text(folder / "settings.json", json.dumps(_settings(model) | spelling))
    for name in _PROGRAMS:
        (folder / name).write_bytes((resources.files(__package__) / "portable" / name).read_bytes())


def _require_exportable(model: Model, is_int8: bool) -> None:
    settings, codec = model.settings, model.codec
    size = arithmetic.weight_count(model.network) * (1 if is_int8 else 4)
    reasons = {
        f"is a baseline, of the kind {settings.kind}": settings.kind != "bison",
        f"has the {settings.layout} layout, and not one stream": settings.layout != "stream",
        "spells by rules or marks, and not by forms": not codec.has_forms,
        "has a head for model.decisions": bool(codec.answers),
        "reads its source in labelled fields": bool(codec.task.field_labels),
    }
    if reason := next((reason for reason, is_so in reasons.items() if is_so), None):
        raise UserError(
            f"This model cannot be exported to ONNX, since it {reason}. One that "
            "`bison-jax train FILE` makes can."
        )
    if size >= _MOST_BYTES:
        raise UserError("An ONNX file holds 2 GB, and this model has more. Try --int8.")


def _settings(model: Model) -> dict[str, Any]:
    codec, settings = model.codec, model.settings
    statistics, tokenizer, room = codec.statistics, codec.tokenizer, settings.max_source_length - 2
    lost = "start" if codec.keeps_source_end else "end"
    return {
        "format_version": FORMAT_VERSION,
        "start": codec.special.cls,
        "end": codec.special.sep,
        "source_tokens": room,
        "slots": settings.max_target_length,
        "cut": lost if settings.cuts_sources else None,
        "threads": 1 if model.network.config.width <= _WIDEST_FOR_ONE_THREAD else 0,  # 0 is all
        "reads_blanks": statistics.reads_blanks,
        "is_editing": statistics.split_above > 0,
        "split_above": statistics.split_above,
        "piece_length": documents.piece_length(codec),
        "json_keys": statistics.json_keys,
        "calibration": model.calibration,
        "in_letters": settings.letters,
        "barred": [*codec.special, tokenizer.unknown],
        "first_byte": tokenizer.first_mark,
        "first_phrase": tokenizer.first_phrase,
        "phrases": list(map(list, tokenizer.phrases)),
        "unit": forms.UNIT.pattern,
        "break": pieces.BREAK.pattern,
        "abbreviation": pieces.ABBREVIATION.pattern,
    }


def _card(saved: SavedModel, found: dict[str, Any]) -> str:
    """It begins as the model's own does, with the training and the scores."""
    path = saved.folder / model_card.FILE
    own = path.read_bytes().decode() if path.exists() else "# A text generator\n\n"
    measured = f"## What the export measured\n\n{checking.as_text(found)}\n\n"
    return own.partition("## How to use it")[0] + _USE + measured + _HOLDS
