"""The closing report of a run on pairs. It fits a screen, and answers "does it work?"."""

import difflib
import os
import re
import shlex
import statistics
import textwrap
from collections.abc import Iterator
from typing import Any

from sacrebleu.metrics import CHRF

from bison_jax.formats import predictions_file
from bison_jax.runtime.log import printable
from bison_jax.runtime.storage import read_json_lines
from bison_jax.scoring.overlap import is_exact
from bison_jax.scoring.tally import Scores
from bison_jax.training.judging import selection
from bison_jax.training.workdir import place_of
from bison_jax.training.workdir.history import History

_WIDTH = 100
_SHORT = 30  # characters of a target
_WORST, _CONTEXT = 3, 3  # outputs; and words on either side of a difference
_FEW = 100  # examples
_TRIVIAL = {"lookup": "the nearest training answer", "copy": "the source unchanged"}


def text(workdir: str | os.PathLike[str], results: dict[str, Scores]) -> str:
    folder, name = place_of(workdir).path, shlex.quote(os.fspath(workdir))

    use = f"To use it: bison-jax generate --model {name} --text 'a source'"
    if not (split := next((x for x in ("test", "dev") if x in results), None)):
        return f"No rows were held out, so there is no telling whether it works.\n{use}"
    scores, outputs = results[split], read_json_lines(folder / predictions_file(split))
    names = suited_scores(scores, [row["references"][0] for row in outputs])
    lines = [*_table(split, scores, names), *_against_the_parent(results, names[0])]
    lines += _wrapped(*_trust(scores, split))
    lines += _worst(outputs)
    advice = _advice(scores, names[0], History(read_json_lines(folder / "metrics.jsonl")), name)
    return "\n".join(map(printable, ["", *lines, "", *_wrapped(advice), use]))


def suited_scores(scores: Scores, targets: list[str]) -> list[str]:
    """The one that suits the task comes first."""
    if "valid_json" in scores or statistics.median(map(len, targets)) <= _SHORT:
        return ["exact_match", "chrf"]
    return (
        ["sari", "exact_match", "chrf"]
        if "sari" in scores
        else ["sacrebleu", "chrf", "exact_match"]
    )


def _table(split: str, scores: Scores, names: list[str]) -> Iterator[str]:
    def row(title: str, cells: list[str]) -> str:
        return f"{title:<36}" + "".join(f"{cell:>13}" for cell in cells)

    yield row(f"On {scores['examples']:,} {split} examples, of 100:", names)
    trivial = {title: scores[key] for key, title in _TRIVIAL.items() if key in scores}
    for title, own in ({"this model": scores} | trivial).items():
        yield row(f"  {title}", [f"{own[name]:.1f}" for name in names])


def _against_the_parent(results: dict[str, Scores], name: str) -> Iterator[str]:
    before, after = (results.get(split, {}) for split in ("parent_dev", "dev"))
    if "old" in after:
        before, after = before.get("new", {}), after.get("new", {})
    for age, (first, last) in {
        "old": selection.on_old_dev(results),
        "new": (before, after),
    }.items():
        if shown := next((x for x in (name, "chrf") if x in first and x in last), None):
            change = f"{first[shown]:.1f} to {last[shown]:.1f}"
            yield f"On {last['examples']:,} {age} dev examples, {shown} went from {change}."


def _trust(scores: Scores, split: str) -> Iterator[str]:
    if scores["examples"] < _FEW:
        yield "So few examples give only a rough score."
    if fields := scores.get("fields"):
        weakest = min(fields, key=fields.get)
        yield (
            f"{scores['valid_json']:.0f}% are valid JSON, and the weakest field is "
            f"{weakest[:30]!r}, with {fields[weakest]:.0f}%."
        )
    if not (accepted := scores.get("accepted")):
        yield "No share of the outputs is exactly right 95 times in 100, so read each before use."
    elif accepted["threshold"] == 0:
        yield "At least 95% of the dev outputs are exactly right, so by dev all can be accepted."
    else:
        yield (
            f"Accept the outputs whose p_correct is at least {accepted['threshold']:g}: that is "
            f"{accepted['share']:.0f}% of {split}, and {accepted['precision']:.0f}% of them are "
            "exactly right."
        )


def _worst(rows: list[dict[str, Any]]) -> Iterator[str]:
    chrf, wrong = CHRF(), [x for x in rows if not is_exact(x["output"] or "", x["references"])]
    wrong.sort(key=lambda x: chrf.sentence_score(x["output"] or "", x["references"]).score)
    if wrong:
        yield from ("", "The worst outputs, with [-what is missing-] and {+what is too much+}:")
    for row in wrong[:_WORST]:
        yield from _wrapped(row["source"], label="- source  ", most=1)
        shown = row.get("error") or difference(row["references"][0], row["output"])
        yield from _wrapped(shown, label="  output  ", most=2)


def difference(wanted: str, output: str) -> str:
    """Word by word, without the middle of long stretches that agree."""
    ours, theirs = (
        re.findall(r"\s*(?:\w+|[^\w\s]+)|\s+", text[:5000]) for text in (wanted, output)
    )
    parts = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, ours, theirs, False).get_opcodes():
        if kind != "equal":
            parts += [f"[-{''.join(ours[a:b])}-]"] * (a < b) + [f"{{+{''.join(theirs[c:d])}+}}"] * (
                c < d
            )
        elif b - a > 4 * _CONTEXT:
            parts += [*ours[a : a + _CONTEXT], " ...", *ours[b - _CONTEXT : b]]
        else:
            parts += ours[a:b]
    return "".join(parts)


def _advice(scores: Scores, name: str, history: History, workdir: str) -> str:
    losses = [record["dev_loss"] for record in history.of("dev") if "dev_loss" in record]
    if scores["exact_match"] >= 99:
        return "Next, try it on sources that are unlike those of your file."
    cure = "train anew with more --minutes"
    if losses and losses[-1] > min(losses):
        cure = "add rows, since it had begun to learn these by heart"
    if any(scores[key][name] >= scores[name] for key in _TRIVIAL if key in scores):
        return f"It does not beat the trivial methods. If the sources tell the targets, {cure}."
    return (
        f"To do better, {cure}. Or correct wrong outputs, and teach it those: "
        f"bison-jax train corrections.csv --update {workdir}"
    )


def _wrapped(*texts: str, label: str = "", most: int | None = None) -> list[str]:
    text, indent = printable(" ".join(texts)[:2000]), len(label) * " "
    options: dict[str, Any] = {"max_lines": most, "placeholder": " ...", "break_on_hyphens": False}
    return textwrap.wrap(text, _WIDTH, initial_indent=label, subsequent_indent=indent, **options)
