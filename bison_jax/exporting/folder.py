"""Writes the exported folder, and keeps it only if it does what the model does."""

import dataclasses
import json
import logging
from importlib import resources
from typing import Any

from etils import epath

from bison_jax.codec import RecordCodec
from bison_jax.errors import RunError, UserError
from bison_jax.exporting import bundling, characters, checking, greedy
from bison_jax.formats import CARD_FILE
from bison_jax.inference import documents
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import SavedModel
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.stream import StreamLayout
from bison_jax.runtime import new_folder, storage
from bison_jax.training.judging import model_card
from bison_jax.training.running import arithmetic

_log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_COPIED_FILES = (
    "exporting/portable/requirements.txt",
    "exporting/portable/bison.mjs",
    "exporting/portable/package.json",
    "exporting/portable/index.html",
    "exporting/portable/page.mjs",
    "exporting/portable/worker.mjs",
    "exporting/portable/changes.mjs",
    "web/common.mjs",
    "web/common.css",
)
_MAX_ONNX_BYTES = 2**31
_MAX_NARROW_WIDTH = 256  # The products of such a model are too small to share out.

_USAGE_SECTION = """\
## How to use it

| in | run in this folder |
|---|---|
| Python 3.10+ | `pip install -r requirements.txt`, and then `python bison.py < sources.txt` |
| Node 20+ | `npm install`, and then `node bison.mjs < sources.txt` |
| a browser | `npm install`, and then `python -m http.server -b 127.0.0.1`, or any static server |

In a program, `bison.load(folder).generate(sources)` gives objects with `text`, `finished`,
`truncated`, `p_correct`, `unfamiliar`, `error` and, for a record, `value` and `p_fields`. It
writes greedily, one source at a time. In JavaScript:

```js
import { load } from "./model/bison.mjs";

const model = await load();
const [generation] = await model.generate(["a source"]);
```

That works in Node, in a page or a worker, and under Vite and webpack 5. esbuild copies no files,
so serve this folder whole and give its address, as in `load("/model")`.

"""
_TRAINING_DATA_SECTION = """\
## What it holds of the training data

`settings.json` has the names of the columns, and the characters, phrases, keys and labels that come
with three or more sources. Of rarer keys it has short checksums. It has the mean of the sources'
states, and the main directions in which those vary. The weights show which tokens are common, and
may write targets that they learnt by heart.
The licences of the encoder and of the data may apply too.
"""


def export(saved: SavedModel, folder: epath.Path, is_int8: bool) -> dict[str, Any]:
    """Writes and checks the folder, and returns what the check measured."""
    _require_exportable(saved.without_weights(), is_int8)
    float32_settings = dataclasses.replace(saved.settings, dtype="float32")
    model = saved._replace(settings=float32_settings).load()
    with new_folder.making(folder) as partial:
        partial.mkdir()
        write(model, partial, is_int8)
        _log.info("Checking the export against the model.")
        dev = saved.dev_examples()[0]
        results = checking.measure(model, partial, dev, is_int8)
        if checking.is_wrong(results):
            raise RunError(f"The export is wrong, and was not kept. {checking.as_text(results)}")
        storage.write_json(partial / "check.json", results)
        storage.write_text(partial / CARD_FILE, _readme(saved, results))
    return results


def write(model: Model, folder: epath.Path, is_int8: bool = False) -> None:
    """Writes the files that run the model into a folder that exists. It checks nothing."""
    graph = greedy.as_onnx(model, is_int8)
    (folder / "model.onnx").write_bytes(graph.SerializeToString())

    tokenizer_json, tokenizer_settings = model.codec.tokenizer.portable()
    storage.write_text(folder / "tokenizer.json", tokenizer_json)
    storage.write_text(folder / "settings.json", json.dumps(_settings(model) | tokenizer_settings))

    (folder / "bison.py").write_bytes(bundling.standalone_program().encode())
    for path in _COPIED_FILES:
        file = resources.files("bison_jax") / path
        (folder / file.name).write_bytes(file.read_bytes())


def _require_exportable(model: Model, is_int8: bool) -> None:
    reason = _reason_to_refuse(model)
    if reason:
        raise UserError(
            f"This model cannot be exported to ONNX, since it {reason}. One that "
            "`bison-jax train FILE` makes can."
        )
    bytes_per_weight = 1 if is_int8 else 4
    if arithmetic.weight_count(model.network) * bytes_per_weight >= _MAX_ONNX_BYTES:
        raise UserError("An ONNX file holds 2 GB, and this model has more. Try --int8.")


def _reason_to_refuse(model: Model) -> str | None:
    if model.settings.kind != "bison":
        return f"is a baseline, of the kind {model.settings.kind}"
    if LAYOUTS[model.settings.layout] is not StreamLayout:  # The graph is made of its steps.
        return f"has the {model.settings.layout} layout, and not one stream"
    if not model.codec.has_forms:
        return "spells by rules or marks, and not by forms"
    if model.codec.answers:
        return "has a head for model.decisions"
    if model.codec.task.field_labels:
        return "reads its source in labelled fields"
    return None


def _settings(model: Model) -> dict[str, Any]:
    """Returns what bison.py and bison.mjs need to know of the model."""
    codec = model.codec
    statistics = codec.statistics
    tokenizer = codec.tokenizer
    dropped_side = "start" if codec.keeps_source_end else "end"
    return {
        "format_version": FORMAT_VERSION,
        "start": codec.special.cls,
        "end": codec.special.sep,
        "source_tokens": documents.max_piece_tokens(codec),
        "slots": model.settings.max_target_length,
        "cut": dropped_side if model.settings.cuts_sources else None,
        "is_narrow": model.network.config.width <= _MAX_NARROW_WIDTH,
        "reads_blanks": statistics.reads_blanks,
        "is_editing": statistics.split_above > 0,
        "splitting": documents.splitting_of(codec)._asdict(),
        "caution": documents.caution_of(codec)._asdict(),
        "json_keys": codec.json_keys,
        "records": codec.schema.as_json() if isinstance(codec, RecordCodec) else None,
        "confidence": model.confidence.as_json(),
        "in_letters": model.settings.letters,
        "barred": [*codec.special, tokenizer.unknown],
        "first_byte": tokenizer.first_mark,
        "first_phrase": tokenizer.first_phrase,
        "phrases": [list(phrase) for phrase in tokenizer.phrases],
        "patterns": characters.patterns(),
        "about": model.settings.about,
        "example": model.settings.example,
        "source_columns": model.settings.source_columns,
        "target_column": model.settings.target_column,
    }


def _readme(saved: SavedModel, results: dict[str, Any]) -> str:
    """Returns a README that begins as the model's own does, with the training and the scores."""
    path = saved.folder / CARD_FILE
    card = path.read_bytes().decode() if path.exists() else "# A text generator\n\n"
    card = model_card.with_description(card, saved.settings)
    beginning, _, _ = card.partition("\n## How to use it")  # An owner's words never start a line.
    check_section = f"## What the export measured\n\n{checking.as_text(results)}\n\n"
    return beginning + "\n" + _USAGE_SECTION + check_section + _TRAINING_DATA_SECTION
