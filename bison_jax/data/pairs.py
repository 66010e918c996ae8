"""Turns the records of a user's file, in any format, into examples."""

import itertools
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bison_jax.config import ChatParts
from bison_jax.data import chats, columns, files, label_files, nested, readers, targets, verdicts
from bison_jax.data.examples import Example, ReadRequest, Record, Records, Replay, Turn
from bison_jax.errors import UserError
from bison_jax.records.values import json_text

_log = logging.getLogger(__name__)

_RECORDS_THAT_NAME_COLUMNS = 1000  # The keys of these first records count as the file's columns.


class _Layout(NamedTuple):
    """Says in which columns, or at which paths, a file has its sources and its targets."""

    sources: list[str]
    targets: list[str]
    has_answers_in_chats: bool = False  # If so, the one source is a chat that ends in the target.
    has_chats: bool = False
    has_lists_as_answers: bool = False  # Otherwise a list in a target holds references.


class _Row(NamedTuple):
    place: str
    source: str | list[Turn]
    targets: list[str]
    id: object
    labelled_by: str | None = None
    cells: Record | None = None


def read(path: str, request: ReadRequest) -> Iterator[Example]:
    """Streams a file's examples. Cells are text as written: "NA" and "007" stay what they are."""
    return to_examples(readers.read(path, request), path, request)


def to_examples(records: Records, name: str, request: ReadRequest) -> Iterator[Example]:
    """Yields an example for each record, or one for each target where a record has several.

    `name` is what errors call the file.
    """
    head = list(itertools.islice(records, _RECORDS_THAT_NAME_COLUMNS))
    if not head:
        return
    keys = _column_names([record for _, record in head])
    is_label_sheet = columns.is_label_sheet(keys)
    if is_label_sheet or label_files.are_of_a_teacher(keys, request):
        request = label_files.as_plain_request(request)
    if is_label_sheet and request.target is not None:
        head = list(label_files.checked_records(itertools.chain(head, records), name))
    layout = _find_layout(head, name, request)
    if layout.targets and not request.has_fields:
        layout = _with_kind_of_targets(layout, [record for _, record in head], name, request)
    rows: Iterable[_Row] = _rows(itertools.chain(head, records), layout, name, request)
    reading = request.chat or "all"
    if layout.has_chats and (request.chat is None or request.split == "train"):
        rows = list(rows)
        reading = _choose_reading(rows, name, request)

    rows_with_several_targets = 0
    for row in rows:
        example = _without_target(row, reading)._replace(
            cells=row.cells, labelled_by=row.labelled_by
        )
        if request.target is None:
            yield example
            continue
        if len(row.targets) > 1:
            rows_with_several_targets += 1
        for target in row.targets or [""]:
            yield example._replace(target=target)

    if rows_with_several_targets:
        _log.info(
            "%d rows of %s have several targets, each a whole answer.",
            rows_with_several_targets,
            name,
        )


def _find_layout(head: list[tuple[str, Record]], name: str, request: ReadRequest) -> _Layout:
    """Finds the requested columns among the keys or paths of the first records, or else a chat."""
    records = [record for _, record in head]
    keys = _column_names(records)
    available = keys + _paths_found(head, keys, name, request)
    is_missing = bool(columns.missing(request, available))
    # Beside a chat, "source" says where it comes from, unless there is a "target" too.
    lacks_pairs = request.source == ReadRequest().source and columns.missing(ReadRequest(), keys)
    if (is_missing and not request.has_fields) or (request.target is None and lacks_pairs):
        for key in keys:
            if columns.normalize_name(key) in chats.COLUMNS and _holds_chats(records, key):
                return _Layout([key], [], has_answers_in_chats=True, has_chats=True)
    offered = nested.paths_to_texts(records) if is_missing else None
    columns.require(request, available, name, offered=offered)

    requested = columns.requested_names(request, available)
    source_count = columns.source_count(request, available)
    sources = requested[:source_count]
    has_chats = source_count == 1 and _holds_chats(records, sources[0])
    is_named_chat = has_chats and columns.normalize_name(sources[0]) in chats.COLUMNS
    has_answers_in_chats = is_named_chat and request.target is None
    return _Layout(sources, requested[source_count:], has_answers_in_chats, has_chats)


def _with_kind_of_targets(
    layout: _Layout, records: list[Record], name: str, request: ReadRequest
) -> _Layout:
    """Settles what lists mean, and refuses references that look like the parts of one answer."""

    def cells_of(column: str) -> list[object]:
        return [nested.value_at(record, column, name) for record in records]

    if request.lists or not request.rules.reads_records:
        return layout._replace(has_lists_as_answers=request.lists == "answer")
    cells = {column: cells_of(column) for column in layout.targets}
    if len(cells) > 1:
        targets.refuse_unlike_columns(cells, name)
    if any(targets.is_list_of_objects(cell) for column in cells.values() for cell in column):
        return layout._replace(has_lists_as_answers=True)
    if not layout.has_chats:
        column = layout.targets[0]
        targets.refuse_tags(cells_of(layout.sources[0]), cells[column], column, name)
    return layout


def _column_names(records: list[Record]) -> list[str]:
    """Returns the keys of all the records, with one spelling for each."""
    spellings = {}
    for record in records:
        for key in record:
            spellings[columns.normalize_name(key)] = key
    return list(spellings.values())


def _paths_found(
    head: list[tuple[str, Record]], keys: list[str], name: str, request: ReadRequest
) -> list[str]:
    """Returns the requested names that are no keys, but lead to something in one of the records."""
    whole_names = [request.source, request.target or ""]  # A path may have a comma in it.
    candidates = dict.fromkeys([*whole_names, *columns.requested_names(request)])
    normalized_keys = {columns.normalize_name(key) for key in keys}
    found = []
    for path in candidates:
        if columns.normalize_name(path) not in normalized_keys:
            values = (nested.value_at(record, path, f"{name}, {place}") for place, record in head)
            if any(value not in (nested.ABSENT, []) for value in values):
                found.append(path)
    return found


def _holds_chats(records: list[Record], column: str) -> bool:
    return any(chats.is_chat(nested.value_at(record, column, column)) for record in records)


def _rows(
    records: Iterable[tuple[str, Record]], layout: _Layout, name: str, request: ReadRequest
) -> Iterator[_Row]:
    """Reads each record's cells. Where targets are wanted, it leaves out the rejected records."""
    used_names = {columns.normalize_name(column) for column in layout.sources + layout.targets}
    skips_rejected = request.rules.skips_rejected and request.target is not None
    rejected_count = 0
    for place_in_file, record in records:
        place = f"{name}, {place_in_file}"
        cells: Record | None = _by_normalized_names(record, request, place)
        if cells and skips_rejected:
            cells = verdicts.accepted_part(cells, used_names, place)
        if cells is None:
            rejected_count += 1
            continue
        row = _row(cells, layout, request, place)
        labeller = cells.get(label_files.LABELLED_BY)
        if isinstance(labeller, str) and label_files.LABELLED_BY not in used_names:
            row = row._replace(labelled_by=files.checked_text(labeller, place).strip() or None)
        yield row._replace(cells=record) if request.keeps_cells else row
    if rejected_count:
        _log.warning("Left out %d rows of %s that are marked as rejected.", rejected_count, name)


def _by_normalized_names(record: Record, request: ReadRequest, place: str) -> Record:
    cells = {columns.normalize_name(key): value for key, value in record.items()}
    has_equal_names = len(cells) < len(record)
    if has_equal_names and not columns.missing(request, record):
        columns.require(request, record, place)  # It refuses them if they are among those needed.
    return cells


def _row(cells: Record, layout: _Layout, request: ReadRequest, place: str) -> _Row:
    row_id = _row_id(cells.get("id"), place)
    answers = _answers(cells, layout, request, place)
    messages = _cell(cells, layout.sources[0], place) if layout.has_chats else None
    if not chats.is_chat(messages):
        if layout.has_answers_in_chats and messages:
            raise UserError(
                f"{place}: {layout.sources[0]!r} must be a list of messages, each with a 'role' "
                "and a 'content'. Mend it."
            )
        texts = []
        for column in layout.sources:
            texts += _source_texts(_cell(cells, column, place), place, request)
        return _Row(place, nested.join_texts(texts), answers, row_id)

    turns = chats.read_turns(messages, place, request.rules)
    if layout.has_answers_in_chats:
        turns, answer = chats.split_off_answer(turns, needs_answer=request.target is not None)
        answers = [files.checked_text(answer, place)]
    for column in chats.SYSTEM_COLUMNS:
        if cells.get(column) and not request.rules.joins_whole_chats:
            turns.insert(0, Turn(chats.SYSTEM, chats.content_text(cells[column], place)))
    return _Row(place, turns, answers, row_id)


def _choose_reading(rows: list[_Row], name: str, request: ReadRequest) -> ChatParts | Replay:
    """Returns what of each chat is its source: what the request says, or else what differs."""
    all_turns = [row.source for row in rows if isinstance(row.source, list)]
    if request.rules.joins_whole_chats:
        return chats.parts_present(all_turns)
    reading = request.chat or chats.parts_that_differ(all_turns)
    if request.split == "train" and not callable(reading):
        chats.log_parts(all_turns, reading, name)
    return reading


def _without_target(row: _Row, reading: ChatParts | Replay) -> Example:
    if isinstance(row.source, str):
        return Example(files.checked_text(row.source, row.place), None, row.id)
    try:
        source = chats.source_of(row.source, reading)
    except UserError as error:
        raise UserError(f"{row.place}: {error}") from error
    parts = None if callable(reading) else reading
    return Example(files.checked_text(source, row.place), None, row.id, chat=parts)


def _value_under(cells: Record, column: str, place: str) -> Any:
    name = columns.normalize_name(column)
    return cells[name] if name in cells else nested.value_at(cells, column, place)


def _cell(cells: Record, column: str, place: str) -> Any:
    value = _value_under(cells, column, place)
    if value is nested.ABSENT:
        raise UserError(
            f"{place}: no {column!r}. It has {_paths_for_message(cells)}. Mend that "
            "key, or if the cell is meant to be empty, add it with the value null."
        )
    return value


def _answers(cells: Record, layout: _Layout, request: ReadRequest, place: str) -> list[str]:
    """Returns each of a row's references. One that is a JSON value becomes its text."""
    if request.has_fields:
        values = {column: _value_under(cells, column, place) for column in layout.targets}
        present = {column: x for column, x in values.items() if x is not nested.ABSENT}
        return [files.checked_text(targets.record_of_fields(present, place), place)]

    answers = []
    for column in layout.targets:
        value = _cell(cells, column, place)
        is_one_list = layout.has_lists_as_answers and isinstance(value, list)
        if is_one_list or isinstance(value, dict):
            answers.append(files.checked_text(json_text(value), place))
        elif not targets.is_list_of_objects(value):
            answers += _texts_in_cell(value, place, request)
        elif request.lists:
            answers += [files.checked_text(json_text(member), place) for member in value]
        else:
            raise UserError(
                f"{place}: {column!r} is a list of objects, unlike those of the first rows. If "
                "each list is one answer, add --lists answer."
            )
    return answers


def _source_texts(value: Any, place: str, request: ReadRequest) -> list[str]:
    if isinstance(value, dict) or targets.is_list_of_objects(value):
        return [nested.keys_and_values(value, place)]
    return _texts_in_cell(value, place, request)


def _texts_in_cell(value: Any, place: str, request: ReadRequest) -> list[str]:
    """Returns a cell's text, or one for each member where it is a list."""
    if chats.is_chat(value):
        return [turn.text for turn in chats.read_turns(value, place, request.rules)]
    if isinstance(value, list):
        return [chats.content_text(member, place, separator=" ") for member in value]
    return [nested.plain_text(value, place)]


def _paths_for_message(record: Record) -> str:
    return columns.list_for_message(nested.paths_to_texts([record]))


def _row_id(value: object, place: str) -> object:
    """Returns a row's id as a value that JSON can hold, or None if the cell is empty."""
    if not isinstance(value, (int, list, dict)):
        return nested.plain_text(value, place) or None
    text = files.checked_text(json.dumps(value, ensure_ascii=False, default=str), place)
    return json.loads(text, parse_constant=lambda constant: None)
