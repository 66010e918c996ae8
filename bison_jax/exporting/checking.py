"""Runs an exported folder beside the model that it was made from, and compares their outputs."""

import dataclasses
import runpy
import statistics
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax import Array

from bison_jax.data.batches import Padded, pad
from bison_jax.data.examples import Group
from bison_jax.inference import documents
from bison_jax.inference.model import Model
from bison_jax.method.passes import Query
from bison_jax.models.layers import Params
from bison_jax.text.codes import form_of, token_of

ExportedModel = Any  # the `Model` of the folder's own bison.py

_NEAR_TIE_MARGIN = 2e-3  # Rounding can make up such a difference in log-probability.
_MADE_UP_SOURCES = 40
_MAX_MADE_UP_WORDS = 8  # in a source
_MAX_MADE_UP_VOCABULARY = 5000  # the first tokens, which their words are drawn from
_REPORTED_SCORES = ("exact_match", "sari", "chrf", "bleu_4")


def measure(
    model: Model, folder: epath.Path, dev: Sequence[Group], is_int8: bool
) -> dict[str, Any]:
    """Returns what check.json records. Without dev rows, the sources are made up."""
    program = runpy.run_path(str(folder / "bison.py"))
    exported = program["load"](folder, threads=1)
    sources = [group[0].source for group in dev] or _made_up_sources(model)

    # The export has no beams to mend JSON with, so the model is to write without them too.
    greedy = _without_json_check(model)
    generations = greedy.attempts(sources, greedy.decoder(), progress=True)
    originals = ["" if model.codec.output_fault(x.text) else x.text for x in generations]

    outputs = []
    seconds = []
    counts = {"equal": 0, "near_ties": 0, "different": 0}
    for source, original in zip(sources, originals, strict=True):
        start = time.perf_counter()
        [generation] = exported.generate([source])
        seconds.append(time.perf_counter() - start)
        outputs.append(generation.text)
        if generation.text == original:
            counts["equal"] += 1
        elif not is_int8 and _is_near_tie(greedy, exported, source):
            counts["near_ties"] += 1
        else:
            counts["different"] += 1

    folder_bytes = sum(file.stat().length for file in folder.iterdir())
    results: dict[str, Any] = {
        "weights": "int8" if is_int8 else "float32",
        "sources": "dev" if dev else "made-up",
        **counts,
        "milliseconds": round(1000 * statistics.median(seconds), 2),
        "megabytes": round(folder_bytes / 1e6, 1),
    }
    if dev:
        results["original"] = _dev_scores(model, originals, dev)
        results["exported"] = _dev_scores(model, outputs, dev)
    return results


def as_text(results: dict[str, Any]) -> str:
    """Returns what `measure` gave as a few sentences."""
    equal = results["equal"]
    near_ties = results["near_ties"]
    total = equal + near_ties + results["different"]
    agreement = (
        f"{equal:,} of {total:,} outputs on {results['sources']} sources "
        "equal the model's greedy ones"
    )
    if near_ties:
        agreement += f", and {near_ties} differ by a near tie"
    lines = [
        f"{agreement}.",
        f"One takes {results['milliseconds']:g} ms on one core, as the median. "
        f"The folder has {results['megabytes']:g} MB, with weights in {results['weights']}.",
    ]
    if "original" in results and equal < total:
        changes = [
            f"{name} {score} to {results['exported'][name]}"
            for name, score in results["original"].items()
        ]
        lines.append(f"On dev, that takes {', '.join(changes)}.")
    return "\n".join(lines)


def _without_json_check(model: Model) -> Model:
    data_statistics = dataclasses.replace(model.codec.statistics, json_keys=None)
    codec = dataclasses.replace(model.codec, statistics=data_statistics)
    return dataclasses.replace(model, codec=codec)


def _dev_scores(model: Model, outputs: list[str], dev: Sequence[Group]) -> dict[str, Any]:
    scores = model.codec.task.score(outputs, dev)
    return {name: scores[name] for name in _REPORTED_SCORES if name in scores}


def _made_up_sources(model: Model) -> list[str]:
    """Returns sources of random words from the tokeniser's vocabulary."""
    tokenizer = model.codec.tokenizer
    tokens = range(min(tokenizer.size, _MAX_MADE_UP_VOCABULARY))
    spellings = [tokenizer.spelling(token) for token in tokens]
    words = [spelling.decode() for spelling in spellings if spelling.isalpha()] or ["a"]
    random = np.random.default_rng(0)
    lengths = [1 + index % _MAX_MADE_UP_WORDS for index in range(_MADE_UP_SOURCES)]
    return [" ".join(random.choice(words, length)) for length in lengths]


def _is_near_tie(model: Model, exported: ExportedModel, source: str) -> bool:
    """Returns whether each piece that differs does so first where the model could hardly choose."""
    document = documents.read(model.codec, source, cut=None)
    originals = model.attempts(document.texts, model.decoder(), is_whole=True)
    end_token = model.codec.special.sep
    margins = []
    for piece, original in zip(document.read, originals, strict=True):
        model_codes = [*original.codes, end_token]
        # The export adds the two special tokens itself.
        exported_codes = [*exported.write(piece.ids[1:-1]).codes, end_token]
        for slot, (first, second) in enumerate(zip(model_codes, exported_codes, strict=False)):
            if first != second:
                margins.append(_margin(model, piece.ids, model_codes[:slot], first, second))
                break
    return bool(margins) and max(margins) < _NEAR_TIE_MARGIN


def _margin(model: Model, source: list[int], prefix: list[int], first: int, second: int) -> float:
    """Returns how far apart the model's logits are for two codes in the slot after the prefix.

    They are the logits of the two tokens, or those of the forms if the tokens are the same.
    """
    slot_ids = np.array([[*prefix, model.codec.special.mask]])
    visible = np.ones_like(slot_ids, bool)
    last_slot = np.array([[len(prefix)]])
    query = Query._make([slot_ids, visible, last_slot])

    def logit_of(code: Array, params: Params, sources: Padded, query: Query) -> Array:
        prediction = model.network.run_pass(params, sources, query, None).prediction
        token = token_of(code)
        if token_of(first) == token_of(second):
            assert prediction.forms
            return prediction.forms(token.reshape(1, 1))[0, 0, form_of(code)]
        return prediction.logits[0, 0].max(where=prediction.tokens[0] == token, initial=-np.inf)

    logits_of = jax.jit(jax.vmap(logit_of, in_axes=(0, None, None, None)))
    sources = pad([source], 1, len(source))
    logits = logits_of(np.array([first, second]), model.params, sources, query)
    return float(abs(logits[0] - logits[1]))
