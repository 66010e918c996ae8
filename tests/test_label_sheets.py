"""`label` chooses texts, and its sheet goes back into training."""

import csv
import json

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write_table

import bison_jax
from bison_jax.commands import output_table
from bison_jax.data import columns, pairs
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError
from bison_jax.inference.generation import Generation
from bison_jax.labelling import choosing, sheet
from bison_jax.training import updating

TEXTS = st.sampled_from(["a", "007", "1.50", "true", "=A1", "[x]", '"q"', "é\nb", "null", "a, b"])
VALUES = TEXTS | st.sampled_from([3, 2.5, True, None, [], ["a", "b"], {"c": 1}])
RECORDS = st.dictionaries(st.sampled_from(["a", "source", "b (list)"]), VALUES, min_size=1)


def answered(source, output, **fields):
    return Generation(source, output, [], [], truncated=False, **fields)


def table_of(*generations, has_key_order=True):
    header, rows = sheet.table(generations, [], [], has_key_order)
    return [header, *(["x", *row[1:]] for row in rows)]


def read(path, **request):
    return [(row.source, row.target) for row in pairs.read(str(path), ReadRequest(**request))]


@pytest.mark.parametrize("ending", [".csv", ".xlsx"])
@given(st.lists(RECORDS, min_size=1, max_size=3))
def test_a_sheet_that_is_checked_reads_back_as_the_models_answers(
    tmp_path_factory, ending, records
):
    header, *rows = table_of(*(answered("=1+1", json.dumps(record)) for record in records))
    path = tmp_path_factory.getbasetemp() / f"sheet{ending}"
    path.write_bytes(output_table.to_bytes(ending, header, rows))

    def without_nulls(record):  # A blank cell cannot tell null from an absent key.
        return {key: value for key, value in record.items() if value is not None}

    read_back = [(source, without_nulls(json.loads(target))) for source, target in read(path)]
    assert read_back == [("=1+1", without_nulls(record)) for record in records]


@pytest.mark.parametrize(
    "request_", [{}, {"source": "2", "target": "1"}, {"target": "city,zip", "has_fields": True}]
)
def test_only_checked_rows_are_labels_whatever_the_models_columns(tmp_path, request_):
    header, *rows = table_of(*(answered(x, x.upper()) for x in "abc"))
    rows[0][0], rows[0][2], rows[1][0], rows[2][0] = " X", "mended", "", "TRUE"
    titled = [["To do"], [*header, "my notes"], *([*row, "note"] for row in rows)]
    path = write_table(tmp_path / "todo.csv", titled, delimiter=";")
    assert read(path, **request_) == [("a", "mended"), ("c", "C")]


@pytest.mark.parametrize(
    ("column", "text", "message"),
    [
        (0, "", "No row of .* is checked"),
        (0, "maybe", "line 2: .* Put an x there"),
        (2, "12,5", r"line 2, column 'n \(number\)': '12,5' is no number"),
        (3, '["a", b]', "is no list"),
    ],
)
def test_a_cell_that_is_unclear_is_refused(tmp_path, column, text, message):
    header, row = table_of(answered("a", '{"n": 1, "names": ["a"]}'))
    row[column] = text
    with pytest.raises(UserError, match=message):
        read(write_table(tmp_path / "todo.csv", [header, row]))


def test_keys_follow_the_source_where_the_models_do(tmp_path):
    first = answered("from A to B", '{"kind": "trip", "from": "A", "to": "B"}')
    second = answered("to A from B", '{"kind": "trip", "to": "A", "from": "B"}')
    path = write_table(tmp_path / "todo.csv", table_of(first, second, has_key_order=False))
    assert read(path) == [(each.source, each.text) for each in (first, second)]


def test_the_doubtful_cells_are_marked(tmp_path):
    chances = {"p_correct": 0.4, "p_fields": {"a": 0.95, "b": 0.5}}
    header, row = table_of(answered("s", '{"a": "x", "b": "y"}', **chances))
    (tmp_path / "todo.xlsx").write_bytes(output_table.to_bytes(".xlsx", header, [row]))
    cells = openpyxl.load_workbook(tmp_path / "todo.xlsx").active[2]
    assert [cell.value for cell in cells] == ["x", "s", "x", "y", "b", 0.4]
    assert [cell.value for cell in cells if cell.fill.fill_type] == ["y"]


def test_the_choice_spreads_over_wordings_that_are_doubtful_common_and_not_yet_labelled():
    known, common, less_common, rare, sure = [1, 2], [3, 4], [5, 6], [7, 8], [9, 10]
    texts = [known] * 4 + [common] * 4 + [less_common] * 3 + [rare] + [sure] * 4
    doubts = np.array([0.9] * 12 + [0.05] * 4)
    picked = choosing.most_useful(doubts, texts, [known] * 5, 3)
    assert [texts[index] for index in picked] == [common, less_common, common]
    assert len(set(choosing.most_useful(doubts, texts, [], 99))) == len(texts)


def test_texts_that_share_nothing_go_by_their_doubt_and_a_huge_one_gains_nothing_by_its_size():
    texts = [[token] for token in range(40)] + [list(range(100, 400))]
    doubts = np.linspace(0.7, 0.3, len(texts))
    assert choosing.most_useful(doubts, texts, [], 3) == [0, 1, 2]


def test_the_sheet_of_a_workdir_goes_into_its_update(trained, tmp_path, command):
    known = updating.splits_of(bison_jax.get_config(trained))
    labelled = [rows[0].source.upper() for rows in known.values()]
    texts = [("source",), *([text] for text in [*labelled, "e f", "E  f", "g h", "i j", "k l"])]
    words = ["label", "--model", trained, "--input", write_table(tmp_path / "texts.csv", texts)]
    words += ["--output", tmp_path / "todo.csv", "--count", 20]
    assert command(*words)[0] == 0
    header, *rows = csv.reader((tmp_path / "todo.csv").read_text("utf-8-sig").splitlines())
    assert header[:3] == [columns.CHECKED, "source", "target"]
    assert sorted(row[1] for row in rows) == ["e f", "g h", "i j", "k l"]

    rows[1][0], rows[1][2] = "x", "mended"
    config = updating.config_for(str(trained))
    config.data.train = write_table(tmp_path / "todo.csv", [header, *rows])
    new = [row for row in updating.splits_of(config)["train"] if row.is_new]
    assert [(row.source, row.target) for row in new] == [(rows[1][1], "mended")]
    status, _, log = command(*words)
    assert status == 2 and "somebody's work" in log
