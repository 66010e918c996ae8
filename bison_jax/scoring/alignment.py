"""Pairing predictions with gold examples, so that misaligned files are never scored in silence."""

import logging

from bison_jax.data.examples import Example, Group
from bison_jax.data.predictions import Prediction, PredictionFile
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)
_MISSING = "missing"  # what ShARC's official script scores in place of an absent answer


def align(
    file: PredictionFile,
    rows: list[Example],
    groups: list[Group],
    count: int,
    ids_suffice: bool = False,
) -> list[list[str]]:
    """The outputs for each of the first `count` groups of the gold `rows`.

    The file may have a prediction per row or per group, for all groups or for just those.
    """
    if file.by_id:
        return [[x] for x in _by_id(file, rows, [group[0] for group in groups[:count]])]
    # Rows are told apart by identity, since a file may hold equal ones.
    group_of = {id(row): number for number, group in enumerate(groups) for row in group}
    firsts = [group[0] for group in groups]
    layouts = [firsts, rows, firsts[:count], [row for row in rows if group_of[id(row)] < count]]
    counts = " or ".join(map(str, sorted({len(layout) for layout in layouts})))
    size = len(file.predictions)
    has_sources = all(prediction.source is not None for prediction in file.predictions)
    if has_sources:
        layouts += [firsts[:size], rows[:size]]  # as `generate --limit` writes them
    fitting = [layout for layout in layouts if len(layout) == size]
    if not fitting or not size:
        raise UserError(
            f"{file.path} has {size} predictions, but the gold file calls for {counts}. "
            "Give predictions for this gold file, or score its first examples with --limit."
        )
    faults = [_first_mismatch(file.predictions, layout, ids_suffice) for layout in fitting]
    if all(faults):
        raise UserError(f"{file.path}, {faults[0]}. Give predictions in the gold file's order.")
    layout = fitting[faults.index(None)]
    if not has_sources and size < len(groups) and layout != rows[:size]:
        raise UserError(
            f"{file.path} may cover the first {size} rows or the first {size} distinct sources. "
            "Give predictions for all of them, or the rows of `generate`, which name their source."
        )
    outputs: list[list[str]] = [[] for _ in groups]
    for prediction, row in zip(file.predictions, layout, strict=True):
        outputs[group_of[id(row)]].append(prediction.output)
    if (covered := sum(map(bool, outputs))) < count:
        raise UserError(
            f"{file.path} has {size} predictions, which cover {covered} of the {count} examples. "
            f"Generate the rest, or score these with --limit {covered}."
        )
    return outputs[:count]


def one_by_one(groups: list[Group], *files: list[list[str]]) -> tuple[list[Group], list[list[str]]]:
    """The examples to score, and each file's outputs. Where a source's differ, each one counts."""
    is_alike = all(len(set(texts)) == 1 for outputs in files for texts in outputs)
    counts = [1 if is_alike else len(group) for group in groups]

    def spread(outputs: list[list[str]]) -> list[str]:
        return [text for texts, n in zip(outputs, counts, strict=True) for text in (texts * n)[:n]]

    repeated = [group for group, n in zip(groups, counts, strict=True) for _ in range(n)]
    return repeated, list(map(spread, files))


def _first_mismatch(
    predictions: list[Prediction], rows: list[Example], ids_suffice: bool
) -> str | None:
    for prediction, row in zip(predictions, rows, strict=True):
        if None not in (prediction.id, row.id) and str(prediction.id) != str(row.id):
            return f"{prediction.place}: the id is {prediction.id!r}, not the gold {row.id!r}"
        is_known = ids_suffice and prediction.id is not None
        if not is_known and prediction.source not in (None, row.source):
            return f"{prediction.place}: the source is not the gold one, {row.source[:60]!r}"
    return None


def _by_id(file: PredictionFile, rows: list[Example], scored: list[Example]) -> list[str]:
    known = {row.id for row in rows if isinstance(row.id, str)}
    answers: dict[object, str] = {}
    for prediction in file.predictions:
        place = f"{file.path}, {prediction.place}: the id {prediction.id!r}"
        if prediction.id not in known:
            raise UserError(f"{place} is not in the gold file. Give predictions for that file.")
        if prediction.id in answers:
            raise UserError(f"{place} stands twice. Keep one answer.")
        answers[prediction.id] = prediction.output
    if missing := sum(row.id not in answers for row in scored):
        _log.warning("%s lacks %d ids; each is scored as %r.", file.path, missing, _MISSING)
    return [answers.get(row.id, _MISSING) for row in scored]
