"""Writes the closing report of a run on pairs. It fits a screen, and answers "does it work?"."""

import difflib
import os
import re
import shlex
import textwrap
from collections.abc import Iterator
from typing import Any

from sacrebleu.metrics import CHRF

from bison_jax.formats import predictions_file
from bison_jax.runtime.log import printable
from bison_jax.runtime.storage import read_json, read_json_lines
from bison_jax.scoring import records
from bison_jax.scoring.overlap import is_exact
from bison_jax.scoring.tally import Scores, interval_of_a_share
from bison_jax.training import updating
from bison_jax.training.judging import model_card, selection
from bison_jax.training.running.history import History
from bison_jax.training.workdir import place_of

_LINE_WIDTH = 100
_TITLE_WIDTH = 36
_CELL_WIDTH = 13
_MAX_PARAGRAPH_CHARACTERS = 2000
_MISTAKES_SHOWN = 4

_ENOUGH_EPOCHS = 20
_LAYERS_OF_A_LARGE_ENCODER = 12
_NEARLY_PERFECT_EXACT_MATCH = 99
_BASELINE_TITLES = {"lookup": "the nearest training answer", "copy": "the source unchanged"}

_WORST_OUTPUTS_SHOWN = 3
_MAX_COMPARED_CHARACTERS = 5000
_CONTEXT_WORDS = 3  # These are shown on either side of a difference.
_MAX_UNSHORTENED_WORDS = 4 * _CONTEXT_WORDS
# Matches a word or a run of punctuation with the spaces before it, or the spaces at the end.
_WORD = re.compile(r"\s*(?:\w+|[^\w\s]+)|\s+")


def text(workdir: str | os.PathLike[str], results: dict[str, Scores]) -> str:
    """Returns the report on a finished run. It is about the test set, or else about dev."""
    folder = place_of(workdir).path
    quoted_workdir = shlex.quote(os.fspath(workdir))
    usage = f"To use it: bison-jax generate --model {quoted_workdir} --text 'a source'"
    if "test" not in results and "dev" not in results:
        return f"No rows were held out, so there is no telling whether it works.\n{usage}"

    split = "test" if "test" in results else "dev"
    scores = results[split]
    predictions = read_json_lines(folder / predictions_file(split))
    history = History(read_json_lines(folder / "metrics.jsonl"))
    run = read_json(folder / "config.json")
    score_names = shown_scores(scores, run.get("selection"))
    main_score = score_names[0]
    cure = _cure(run, history)
    teachers = run.get("model_labelled")

    lines = [
        "",
        *_score_table(split, scores, score_names),
        *_changes_from_parent(results, main_score),
        *_wrap(" ".join(_sentences_on_trust(scores, main_score, split))),
        *(_wrap(model_card.on_teachers(teachers)) if teachers else ()),
        *_mistakes_in_fields(scores),
        *_worst_outputs(predictions),
        "",
        *_advice(scores, main_score, cure, os.fspath(workdir)),
        usage,
    ]
    return "\n".join(printable(line) for line in lines)


def shown_scores(scores: Scores, selected: str | None) -> list[str]:
    """Returns the names of the scores to show. The one that picked the model comes first."""
    if "field_f1" in scores:
        names = ["exact_match", "field_f1", "valid_json"]
    else:
        names = ["exact_match", "chrf"]
    # A baseline has no loss, and no score of a user's.
    if selected and selected in scores.get("copy", {}):
        names.insert(0, selected)
    return list(dict.fromkeys(names))


def difference(reference: str, output: str) -> str:
    """Compares two texts word by word, without the middle of long stretches that agree.

    The reference "a red cat" and the output "a big cat" give "a[- red-]{+ big+} cat".
    """
    reference_words = _WORD.findall(reference[:_MAX_COMPARED_CHARACTERS])
    output_words = _WORD.findall(output[:_MAX_COMPARED_CHARACTERS])
    matcher = difflib.SequenceMatcher(None, reference_words, output_words, autojunk=False)

    parts = []
    for edit, reference_start, reference_end, output_start, output_end in matcher.get_opcodes():
        expected = reference_words[reference_start:reference_end]
        written = output_words[output_start:output_end]
        if edit == "equal":
            parts.append(_shortened(expected))
            continue
        if expected:
            parts.append("[-" + "".join(expected) + "-]")
        if written:
            parts.append("{+" + "".join(written) + "+}")
    return "".join(parts)


def _shortened(words: list[str]) -> str:
    if len(words) > _MAX_UNSHORTENED_WORDS:
        words = [*words[:_CONTEXT_WORDS], " ...", *words[-_CONTEXT_WORDS:]]
    return "".join(words)


def _score_table(split: str, scores: Scores, names: list[str]) -> Iterator[str]:
    """Yields a header, a line for the model, and one for each baseline."""
    scores_by_title = {"this model": scores}
    for baseline, title in _BASELINE_TITLES.items():
        if baseline in scores:
            scores_by_title[title] = scores[baseline]

    kind = "held-out" if "folds" in scores else split
    yield _table_line(f"On {scores['examples']:,} {kind} examples, of 100:", names)
    for title, row_scores in scores_by_title.items():
        yield _table_line(f"  {title}", [f"{row_scores[name]:.1f}" for name in names])


def _table_line(title: str, cells: list[str]) -> str:
    return title.ljust(_TITLE_WIDTH) + "".join(cell.rjust(_CELL_WIDTH) for cell in cells)


def _changes_from_parent(results: dict[str, Scores], main_score: str) -> Iterator[str]:
    """Yields how the score has changed on the parent's dev examples, and on the new ones."""
    old_before, old_after = selection.old_dev_scores(results)
    yield from _change("old", old_before, old_after, main_score)

    new_before = results.get("parent_dev", {})
    new_after = results.get("dev", {})
    if "old" in new_after:  # An update's dev set has both old and new examples.
        new_before = new_before.get("new", {})
        new_after = new_after.get("new", {})
    yield from _change("new", new_before, new_after, main_score)


def _change(age: str, before: Scores, after: Scores, main_score: str) -> Iterator[str]:
    """Yields a sentence on the main score, or else on chrF, if both models have that score."""
    for name in (main_score, "chrf"):
        if name in before and name in after:
            change = f"{before[name]:.1f} to {after[name]:.1f}"
            yield f"On {after['examples']:,} {age} dev examples, {name} went from {change}."
            return


def _sentences_on_trust(scores: Scores, main_score: str, split: str) -> Iterator[str]:
    interval = scores.get("intervals", {}).get(main_score)
    if main_score == "exact_match":  # A bootstrap would give 100 to 100 if all are right.
        interval = interval_of_a_share(scores[main_score], scores["examples"])
    if interval:
        low, high = interval
        yield f"On more such rows, {main_score} would likely lie between {low:.0f} and {high:.0f}."
    if "folds" in scores:
        yield "These outputs are by models that lacked their rows. The one kept has learnt all."

    accepted = scores.get("accepted")
    if not accepted:
        yield "No share of the outputs is exactly right 95 times in 100, so read each before use."
    else:
        yield (
            f"Accept the outputs whose p_correct is at least {accepted['threshold']:g}: that is "
            f"{accepted['share']:.0f}% of {'these' if 'folds' in scores else split}, and "
            f"{accepted['precision']:.0f}% of them are exactly right."
        )


def _mistakes_in_fields(scores: Scores) -> Iterator[str]:
    mistakes = scores.get("mistakes")
    if mistakes:
        yield ""
        yield "The fields that go wrong most often:"
        for mistake in mistakes[:_MISTAKES_SHOWN]:
            yield from _wrap(records.as_words(mistake), label="- ", max_lines=1)


def _worst_outputs(predictions: list[dict[str, Any]]) -> Iterator[str]:
    """Yields the lines that show the wrong outputs with the lowest chrF."""
    wrong = [row for row in predictions if not is_exact(row["output"] or "", row["references"])]
    if not wrong:
        return
    chrf = CHRF()
    wrong.sort(key=lambda row: chrf.sentence_score(row["output"] or "", row["references"]).score)

    yield ""
    yield "The worst outputs, with [-what is missing-] and {+what is too much+}:"
    for row in wrong[:_WORST_OUTPUTS_SHOWN]:
        outcome = row.get("error") or difference(row["references"][0], row["output"])
        yield from _wrap(row["source"], label="- source  ", max_lines=1)
        yield from _wrap(outcome, label="  output  ", max_lines=2)


def _cure(run: dict[str, Any], history: History) -> str:
    """Says whether more rows or more minutes would help. `run` is the workdir's config.json."""
    dev_losses = [record["dev_loss"] for record in history.scorings("dev") if "dev_loss" in record]
    has_overfitted = bool(dev_losses) and dev_losses[-1] > min(dev_losses)
    if not has_overfitted and run.get("planned_epochs", 0) < _ENOUGH_EPOCHS:
        return "train anew with more --minutes, since it was still learning"
    if (
        "model.layers" in run.get("from_data", ())
        and run["model"]["layers"] < _LAYERS_OF_A_LARGE_ENCODER
    ):
        return "add rows, or give it more --minutes, which would go to a larger encoder"
    return "add rows. More minutes would not help, since it has learnt what these can teach"


def _advice(scores: Scores, main_score: str, cure: str, workdir: str) -> list[str]:
    """Returns the lines on what the user should try next."""
    if scores["exact_match"] >= _NEARLY_PERFECT_EXACT_MATCH:
        return ["Next, try it on sources that are unlike those of your file."]

    baselines = [scores[baseline] for baseline in _BASELINE_TITLES if baseline in scores]
    if any(baseline[main_score] >= scores[main_score] for baseline in baselines):
        return _wrap(
            f"It does not beat the trivial methods. If the sources tell the targets, {cure}."
        )
    flags = shlex.join(["--update", workdir, "--workdir", updating.next_workdir(workdir)])
    return [
        *_wrap(f"To do better, {cure}. Or correct wrong outputs, and teach it those:"),
        f"  bison-jax train corrections.csv {flags}",  # not wrapped, so that it can be pasted
    ]


def _wrap(paragraph: str, label: str = "", max_lines: int | None = None) -> list[str]:
    """Breaks a paragraph into lines, which are indented to stand beside the label."""
    return textwrap.wrap(
        printable(paragraph[:_MAX_PARAGRAPH_CHARACTERS]),
        _LINE_WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        max_lines=max_lines,
        placeholder=" ...",
        break_on_hyphens=False,
    )
