"""Pairs predictions with gold examples, so that misaligned files are never scored in silence."""

import itertools
import logging

from bison_jax.data.examples import Example, Group
from bison_jax.data.predictions import PredictionEntry, PredictionFile
from bison_jax.errors import UserError

_log = logging.getLogger(__name__)

_MISSING_ANSWER = "missing"  # what ShARC's official script scores in place of an absent answer
_MAX_QUOTED_LENGTH = 60  # characters of a source, in an error


def align(
    file: PredictionFile,
    rows: list[Example],
    groups: list[Group],
    count: int,
    ids_suffice: bool = False,
) -> list[list[str]]:
    """Returns the outputs for each of the first `count` groups of the gold `rows`.

    The file may have a prediction per row or per group, for all groups or for just those. If
    `ids_suffice`, a prediction that has an id need not have its row's source.
    """
    if file.by_id:
        scored_rows = [group[0] for group in groups[:count]]
        return [[answer] for answer in _answers_by_id(file, rows, scored_rows)]

    # Rows are told apart by identity, since a file may hold equal ones.
    group_index = {id(row): index for index, group in enumerate(groups) for row in group}
    scored_rows = [row for row in rows if group_index[id(row)] < count]
    predicted_rows = _predicted_rows(file, rows, groups, scored_rows, count, ids_suffice)

    outputs: list[list[str]] = [[] for _ in groups]
    for prediction, row in zip(file.predictions, predicted_rows, strict=True):
        outputs[group_index[id(row)]].append(prediction.output)
    covered_count = sum(1 for group_outputs in outputs if group_outputs)
    if covered_count < count:
        raise UserError(
            f"{file.path} has {len(file.predictions)} predictions, which cover {covered_count} of "
            f"the {count} examples. Generate the rest, or score these with --limit {covered_count}."
        )
    return outputs[:count]


def examples_to_score(
    groups: list[Group], *files: list[list[str]]
) -> tuple[list[Group], list[list[str]]]:
    """Returns the examples to score, and for each file one output for each of those examples.

    Each of `files` is a result of `align`. As a rule a group is one example. But if any source has
    outputs that differ, each of them must count, so every group is scored once for each row.
    """
    all_outputs = itertools.chain.from_iterable(files)
    if all(len(set(group_outputs)) == 1 for group_outputs in all_outputs):
        repeats = [1] * len(groups)
    else:
        repeats = [len(group) for group in groups]

    examples = []
    for group, times in zip(groups, repeats, strict=True):
        examples += [group] * times

    outputs_by_file = []
    for file in files:
        outputs: list[str] = []
        for group_outputs, times in zip(file, repeats, strict=True):
            # A file with one output for the whole group repeats it for each row.
            outputs += itertools.islice(itertools.cycle(group_outputs), times)
        outputs_by_file.append(outputs)
    return examples, outputs_by_file


def _predicted_rows(
    file: PredictionFile,
    rows: list[Example],
    groups: list[Group],
    scored_rows: list[Example],
    count: int,
    ids_suffice: bool,
) -> list[Example]:
    """Returns the gold row of each prediction, and refuses a file for which that is unclear."""
    size = len(file.predictions)
    has_sources = all(prediction.source is not None for prediction in file.predictions)

    # 1. List the sequences of rows that a file may cover, and keep those of its size.
    first_rows = [group[0] for group in groups]
    candidates = [first_rows, rows, first_rows[:count], scored_rows]
    expected_sizes = sorted({len(candidate) for candidate in candidates})
    if has_sources:
        candidates += [first_rows[:size], rows[:size]]  # as `generate --limit` writes them
    candidates = [candidate for candidate in candidates if len(candidate) == size]
    if not candidates or size == 0:
        raise UserError(
            f"{file.path} has {size} predictions, but the gold file calls for "
            f"{' or '.join(map(str, expected_sizes))}. "
            "Give predictions for this gold file, or score its first examples with --limit."
        )

    # 2. Take the first whose ids and sources agree with the file's.
    mismatches = [
        _first_mismatch(file.predictions, candidate, ids_suffice) for candidate in candidates
    ]
    if None not in mismatches:
        raise UserError(f"{file.path}, {mismatches[0]}. Give predictions in the gold file's order.")
    predicted_rows = candidates[mismatches.index(None)]

    # 3. A short file without sources cannot show whether it has a line per row or per group.
    if not has_sources and size < len(groups) and predicted_rows != rows[:size]:
        raise UserError(
            f"{file.path} may cover the first {size} rows or the first {size} distinct sources. "
            "Give predictions for all of them, or the rows of `generate`, which name their source."
        )
    return predicted_rows


def _first_mismatch(
    predictions: list[PredictionEntry], rows: list[Example], ids_suffice: bool
) -> str | None:
    """Describes the first prediction whose id or source is not its row's, or returns None."""
    for prediction, row in zip(predictions, rows, strict=True):
        both_have_ids = prediction.id is not None and row.id is not None
        if both_have_ids and str(prediction.id) != str(row.id):
            return f"{prediction.place}: the id is {prediction.id!r}, not the gold {row.id!r}"
        if ids_suffice and prediction.id is not None:
            continue
        if prediction.source is not None and not _is_source_of(row, prediction.source):
            gold_source = row.source[:_MAX_QUOTED_LENGTH]
            return f"{prediction.place}: the source is not the gold one, {gold_source!r}"
    return None


def _is_source_of(row: Example, source: object) -> bool:
    """Of a chat, the model may have read more or less than the gold row has, but the same end."""
    if row.chat and isinstance(source, str):
        return source.endswith(row.source) or row.source.endswith(source)
    return source == row.source


def _answers_by_id(
    file: PredictionFile, rows: list[Example], scored_rows: list[Example]
) -> list[str]:
    """Returns the answer for each scored row. The file may answer any of the gold `rows`, once."""
    gold_ids = {row.id for row in rows if isinstance(row.id, str)}
    answers: dict[object, str] = {}
    for prediction in file.predictions:
        subject = f"{file.path}, {prediction.place}: the id {prediction.id!r}"
        if prediction.id not in gold_ids:
            raise UserError(f"{subject} is not in the gold file. Give predictions for that file.")
        if prediction.id in answers:
            raise UserError(f"{subject} stands twice. Keep one answer.")
        answers[prediction.id] = prediction.output
    missing_count = sum(row.id not in answers for row in scored_rows)
    if missing_count:
        _log.warning(
            "%s lacks %d ids; each is scored as %r.", file.path, missing_count, _MISSING_ANSWER
        )
    return [answers.get(row.id, _MISSING_ANSWER) for row in scored_rows]
