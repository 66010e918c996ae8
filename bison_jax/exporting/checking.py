"""Runs an exported folder beside the model that it was made from, and compares their outputs."""

import dataclasses
import runpy
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from jax import Array

from bison_jax.data.batches import Padded, pad
from bison_jax.data.examples import Group
from bison_jax.exporting.node import NodeError, NodeModel
from bison_jax.inference import documents
from bison_jax.inference.generation import Generation
from bison_jax.inference.model import Model
from bison_jax.method.passes import Query
from bison_jax.models.layers import Params
from bison_jax.text.codes import form_of, token_of

ExportedModel = Any  # the `Model` of the folder's own bison.py
Write = Callable[[str], list[int]]  # gives the codes that a program writes for one piece

_NEAR_TIE_MARGIN = 2e-3  # Rounding can make up such a difference in log-probability.
_MAX_CHANCE_GAP = 0.02  # as a mean, since a source on the threshold may be unfamiliar to only one
_MADE_UP_SOURCES = 40
_MAX_MADE_UP_WORDS = 8  # in a source
_MAX_MADE_UP_VOCABULARY = 5000  # the first tokens, which their words are drawn from
_MAX_SOURCES_IN_NODE = 100  # that it writes outputs for. It encodes them all.
# Both programs encode this too, since the dev sources may all be plain.
_VARIED_TEXT = "Hi, iPhone-USERS!\n  ΟΔΟΣ café 12 你好 🐝"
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
    generations = list(greedy.attempts(sources, greedy.decoder(), progress=True))
    originals = ["" if model.codec.output_fault(x.text) else x.text for x in generations]

    exported_generations = []
    seconds = []
    for source in sources:
        start = time.perf_counter()
        exported_generations += exported.generate([source])
        seconds.append(time.perf_counter() - start)
    outputs = [generation.text for generation in exported_generations]

    def write(piece: str) -> list[int]:
        [encoded] = model.codec.encode_sources([piece])
        return list(exported.write(encoded.ids[1:-1]).codes)  # It adds the special tokens itself.

    counts = _compare(greedy, sources, originals, outputs, None if is_int8 else write)
    try:
        node = NodeModel(folder)
        in_node = _measure_node(greedy, exported, node, sources, originals, is_int8)
    except NodeError as error:
        in_node = {"not_run": str(error)}

    folder_bytes = sum(file.stat().length for file in folder.iterdir())
    results: dict[str, Any] = {
        "weights": "int8" if is_int8 else "float32",
        "sources": "dev" if dev else "made-up",
        **counts,
        "chance_gap": _chance_gap(generations, exported_generations),
        "milliseconds": round(1000 * statistics.median(seconds), 2),
        "megabytes": round(folder_bytes / 1e6, 1),
        "node": in_node,
    }
    if dev:
        results["original"] = _dev_scores(model, originals, dev)
        results["exported"] = _dev_scores(model, outputs, dev)
    return results


def is_wrong(results: dict[str, Any]) -> bool:
    """Returns whether a program differs from the model by more than its weights explain."""
    in_node = results["node"]
    if in_node.get("other_codes"):
        return True
    has_differences = results["different"] or in_node.get("different")
    has_other_chances = results["chance_gap"] > _MAX_CHANCE_GAP
    return bool(has_differences or has_other_chances) and results["weights"] == "float32"


def as_text(results: dict[str, Any]) -> str:
    """Returns what `measure` gave as a few sentences."""
    lines = [
        _agreement(results, f"on {results['sources']} sources"),
        _node_agreement(results["node"]),
        f"One takes {results['milliseconds']:g} ms on one core, as the median. "
        f"The folder has {results['megabytes']:g} MB, with weights in {results['weights']}.",
    ]
    if results["chance_gap"]:
        gap = results["chance_gap"]
        lines.append(f"Where the outputs are equal, p_correct differs by {gap:g} on average.")
    if "original" in results and (results["near_ties"] or results["different"]):
        changes = [
            f"{name} {score} to {results['exported'][name]}"
            for name, score in results["original"].items()
        ]
        lines.append(f"On dev, that takes {', '.join(changes)}.")
    return "\n".join(lines)


def _agreement(counts: dict[str, Any], which: str) -> str:
    equal = counts["equal"]
    near_ties = counts["near_ties"]
    total = equal + near_ties + counts["different"]
    agreement = f"{equal:,} of {total:,} outputs {which} equal the model's greedy ones"
    if near_ties:
        agreement += f", and {near_ties} differ by a near tie"
    return f"{agreement}."


def _node_agreement(in_node: dict[str, Any]) -> str:
    if "not_run" in in_node:
        return f"bison.mjs was not checked, since {in_node['not_run']}."
    if in_node["other_codes"]:
        return f"Node gives {in_node['other_codes']:,} of the texts other codes than Python does."
    return _agreement(in_node, "in Node")


def _measure_node(
    model: Model,
    exported: ExportedModel,
    node: NodeModel,
    sources: list[str],
    originals: list[str],
    is_int8: bool,
) -> dict[str, Any]:
    texts = [*sources, _VARIED_TEXT]
    encoded = zip(node.encode(texts), map(exported.codec.encode, texts), strict=True)
    other_codes = sum(in_node != in_python for in_node, in_python in encoded)
    if other_codes:
        return {"other_codes": other_codes}
    sources = sources[:_MAX_SOURCES_IN_NODE]
    originals = originals[:_MAX_SOURCES_IN_NODE]
    outputs = node.generate(sources)
    counts = _compare(model, sources, originals, outputs, None if is_int8 else node.write)
    return {"other_codes": 0, **counts}


def _compare(
    model: Model, sources: list[str], originals: list[str], outputs: list[str], write: Write | None
) -> dict[str, int]:
    """Counts the outputs by how they differ. Without `write`, none counts as a near tie."""
    counts = {"equal": 0, "near_ties": 0, "different": 0}
    for source, original, output in zip(sources, originals, outputs, strict=True):
        if output == original:
            counts["equal"] += 1
        # One difference fails the export, so that the slow search for more ties can end.
        elif write and not counts["different"] and _is_near_tie(model, write, source):
            counts["near_ties"] += 1
        else:
            counts["different"] += 1
    return counts


def _chance_gap(originals: Sequence[Generation], exported: Sequence[Any]) -> float:
    """Returns the mean difference in `p_correct`, over the outputs that are equal and have one."""
    gaps = []
    for first, second in zip(originals, exported, strict=True):
        if first.text == second.text and None not in (first.p_correct, second.p_correct):
            gaps.append(abs(first.p_correct - second.p_correct))
    return round(statistics.fmean(gaps), 3) if gaps else 0.0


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


def _is_near_tie(model: Model, write: Write, source: str) -> bool:
    """Returns whether each piece that differs does so first where the model could hardly choose."""
    document = documents.read(model.codec, source, cut=None)
    originals = model.attempts(document.texts, model.decoder(), is_whole=True)
    end_token = model.codec.special.sep
    margins = []
    for text, piece, original in zip(document.texts, document.read, originals, strict=True):
        model_codes = [*original.codes, end_token]
        exported_codes = [*write(text), end_token]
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
