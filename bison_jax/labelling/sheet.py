"""Lays a model's answers out for a person to correct. data/label_files.py reads them back."""

from collections.abc import Sequence
from typing import Any

from bison_jax.data import columns, label_files
from bison_jax.data.sheets import Marked
from bison_jax.inference.generation import Generation
from bison_jax.records.outline import outline_of
from bison_jax.records.values import parse_record

_DOUBTFUL_BELOW = 0.8
_CHANCE_DIGITS = 2


def table(
    generations: Sequence[Generation],
    known_targets: Sequence[str],
    keys: Sequence[str],  # of the model's records, in their order
    has_key_order: bool,  # Otherwise its records have their keys in the order of the source.
) -> tuple[list[str], list[list[Any]]]:
    """Returns the header and the rows."""
    outputs = [generation.text for generation in generations]
    types = _field_types([text for text in [*known_targets, *outputs] if text], keys)
    answer_columns = [label_files.column_name(key, words) for key, words in types.items()]
    notes = {} if has_key_order or not types else {label_files.KEY_ORDER: "as in the source"}
    header = [
        columns.CHECKED,
        label_files.SOURCE,
        *(answer_columns or [label_files.TARGET]),
        label_files.DOUBTFUL,
        "p_correct",
        *notes,
    ]

    rows = []
    for generation in generations:
        cells = _field_cells(generation, types) if types else _text_cell(generation)
        chance = generation.p_correct
        rounded = None if chance is None else round(chance, _CHANCE_DIGITS)
        doubts = _doubts(generation, cells)
        rows.append(["", generation.source, *cells.values(), doubts, rounded, *notes.values()])
    return header, rows


def _field_types(targets: Sequence[str], keys: Sequence[str]) -> dict[str, list[str]]:
    """Returns the words for each field's types, or nothing if the answer needs a single column."""
    records = [parse_record(target) for target in targets]
    if not records or not all(isinstance(record, dict) for record in records):
        return {}
    properties = outline_of(records)["properties"]
    types = {}
    for key in dict.fromkeys([*keys, *properties]):
        names = properties.get(key, {"type": ["string"]})["type"]
        types[key] = [word for name, word in label_files.TYPE_WORDS.items() if name in names]
        if all(key in record for record in records) and any(x[key] == "" for x in records):
            types[key].append(label_files.EMPTY)
    # A header is read without regard to case and to spaces.
    names_read = {columns.normalize_name(key) for key in types if key and key == key.strip()}
    return types if len(names_read) == len(types) else {}


def _text_cell(generation: Generation) -> dict[str, str]:
    is_doubtful = _is_doubtful(generation.p_correct)
    return {label_files.TARGET: Marked(generation.text) if is_doubtful else generation.text}


def _field_cells(generation: Generation, types: dict[str, list[str]]) -> dict[str, str]:
    record = parse_record(generation.text) or {}
    chances = generation.p_fields or {}
    cells = dict.fromkeys(types, "")
    for key, value in record.items():
        text = label_files.cell_text(value, types[key])
        is_doubtful = _is_doubtful(chances.get(key, generation.p_correct))
        cells[key] = Marked(text) if is_doubtful else text
    return cells


def _doubts(generation: Generation, cells: dict[str, str]) -> str:
    """Names the marked cells, since only a workbook can colour them."""
    if generation.error:
        return "all: the model has no answer"
    if generation.unfamiliar:
        return "all: the source is unfamiliar"
    marked = [name for name, cell in cells.items() if isinstance(cell, Marked)]
    if not marked and _is_doubtful(generation.p_correct):
        return "a field may be missing"
    return ", ".join(marked)


def _is_doubtful(chance: float | None) -> bool:
    return chance is not None and chance < _DOUBTFUL_BELOW
