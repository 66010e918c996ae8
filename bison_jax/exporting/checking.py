"""Runs an exported folder beside the model that it was made from."""

import collections
import dataclasses
import runpy
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from bison_jax.data.batches import pad
from bison_jax.data.examples import Group
from bison_jax.inference import documents
from bison_jax.inference.model import Model
from bison_jax.method.passes import Query
from bison_jax.text.codes import form_of, token_of

_NEAR = 2e-3  # in log-probability, as rounding can make it
_MADE_UP, _MADE_UP_WORDS = 40, 8
_SCORES = ("exact_match", "sari", "chrf", "bleu_4")


def measure(
    model: Model, folder: epath.Path, dev: Sequence[Group], is_int8: bool
) -> dict[str, Any]:
    exported = runpy.run_path(str(folder / "bison.py"))["load"](folder, threads=1)
    sources = [group[0].source for group in dev] or _made_up(model)
    # The export has no beams to mend JSON with, so the model is to write without them too.
    statistics = dataclasses.replace(model.codec.statistics, json_keys=None)
    greedy = dataclasses.replace(
        model, codec=dataclasses.replace(model.codec, statistics=statistics)
    )
    originals = [x.text for x in greedy.attempts(sources, greedy.decoder(), progress=True)]
    originals = ["" if model.codec.fault(text) else text for text in originals]
    outputs, seconds, counts = [], [], collections.Counter[str]()
    for source, original in zip(sources, originals, strict=True):
        start = time.perf_counter()
        outputs.append(exported.generate([source])[0].text)
        seconds.append(time.perf_counter() - start)
        if outputs[-1] == original:
            counts["equal"] += 1
        else:
            is_tie = not is_int8 and _is_near_tie(greedy, exported, source)
            counts["near_ties" if is_tie else "different"] += 1
    found: dict[str, Any] = {
        "weights": "int8" if is_int8 else "float32",
        "sources": "dev" if dev else "made-up",
        **{name: counts[name] for name in ("equal", "near_ties", "different")},
        "milliseconds": round(1000 * statistics.median(seconds), 2),
        "megabytes": round(sum(file.stat().length for file in folder.iterdir()) / 1e6, 1),
    }
    for name, texts in {"original": originals, "exported": outputs}.items() if dev else ():
        scores = model.codec.task.score(texts, dev)
        found[name] = {key: scores[key] for key in _SCORES if key in scores}
    return found


def as_text(found: dict[str, Any]) -> str:
    count, ties = found["equal"] + found["near_ties"] + found["different"], found["near_ties"]
    changes = (
        f"{key} {x} to {found['exported'][key]}" for key, x in found.get("original", {}).items()
    )
    lines = [
        f"{found['equal']:,} of {count:,} outputs on {found['sources']} sources equal the model's "
        f"greedy ones" + (f", and {ties} differ by a near tie." if ties else "."),
        f"One takes {found['milliseconds']:g} ms on one core, as the median. "
        f"The folder has {found['megabytes']:g} MB, with weights in {found['weights']}.",
    ]
    if "original" in found and found["equal"] < count:
        lines.append(f"On dev, that takes {', '.join(changes)}.")
    return "\n".join(lines)


def _made_up(model: Model) -> list[str]:
    """Of the tokeniser's words."""
    tokenizer, random = model.codec.tokenizer, np.random.default_rng(0)
    spellings = (tokenizer.spelling(token) for token in range(min(tokenizer.size, 5000)))
    words = [word.decode() for word in spellings if word.isalpha()] or ["a"]
    return [" ".join(random.choice(words, 1 + n % _MADE_UP_WORDS)) for n in range(_MADE_UP)]


def _is_near_tie(model: Model, exported: Any, source: str) -> bool:
    """Whether each piece that differs does so first where the model itself could hardly choose."""
    document, gaps = documents.read(model.codec, source, cut=None), []
    originals = model.attempts(document.texts, model.decoder(), is_whole=True)
    for piece, original in zip(document.read, originals, strict=True):
        end = [model.codec.special.sep]
        ours, theirs = original.codes + end, exported.write(piece.ids[1:-1])[0] + end
        if ours != theirs:
            slot = next(i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b)
            gaps.append(_gap(model, piece.ids, ours[:slot], ours[slot], theirs[slot]))
    return bool(gaps) and max(gaps) < _NEAR


def _gap(model: Model, source: list[int], before: list[int], first: int, second: int) -> float:
    """Between two codes for the next slot: their tokens', or if those are the same their forms'."""
    slot_ids = np.array([[*before, model.codec.special.mask]])
    query = Query._make([slot_ids, np.ones_like(slot_ids, bool), np.array([[len(before)]])])

    def of(code: Any, params: Any, sources: Any, query: Query) -> Any:
        found = model.network.run_pass(params, sources, query, None).prediction
        assert found.forms
        if token_of(first) == token_of(second):
            return found.forms(token_of(code).reshape(1, 1))[0, 0, form_of(code)]
        return found.logits[0, 0].max(where=found.tokens[0] == token_of(code), initial=-np.inf)

    both = jax.jit(jax.vmap(of, (0, None, None, None)))
    values = both(np.array([first, second]), model.params, pad([source], 1, len(source)), query)
    return float(abs(values[0] - values[1]))
