"""The forms in which people have their pairs."""

import datetime
import gzip
import json

import openpyxl
import pytest
from support import CASES
from test_files import parquet, read

from bison_jax import UserError
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest

EXPECTED = json.loads((CASES / "files/expected.json").read_bytes())
BOTH = [Example("a", "b"), Example("c", "d")]


@pytest.mark.parametrize("name", EXPECTED)
def test_each_kind_of_file_gives_its_pairs_and_its_sources(name):
    case, path = EXPECTED[name], str(CASES / "files" / name)
    source, target = case.get("source", "source"), case.get("target", "target")
    rows = list(pairs.read(path, ReadRequest(source=source, target=target)))
    assert [[row.source, row.target] for row in rows] == case["pairs"]
    sources = [row.source for row in pairs.read(path, ReadRequest(source=source, target=None))]
    assert sources == list(dict.fromkeys(row.source for row in rows))


@pytest.mark.parametrize("name", ["no_header.tsv", "three_columns.txt"])
@pytest.mark.parametrize("target", ["target", None])
def test_columns_without_names_are_asked_for_by_number(name, target):
    with pytest.raises(UserError, match="columns' numbers"):
        list(pairs.read(str(CASES / "files" / name), ReadRequest(target=target)))


def test_a_header_that_is_read_as_a_pair_is_shown(caplog):
    caplog.set_level("INFO")
    list(pairs.read(str(CASES / "files/other_header.txt"), ReadRequest()))
    assert "its first example is 'question', 'answer'" in caplog.text


@pytest.mark.parametrize("first", ["", "Where is it\n"])
def test_a_line_of_prose_is_no_header(first, tmp_path):
    text = first + "Source, please\nThanks, that helps\n"
    for name, header in (("a.txt", ""), ("a.csv", "source\n")):
        examples = read(tmp_path, name, header + text, target=None)
        assert [row.source for row in examples] == text.splitlines()
    rows = read(tmp_path, "a.txt", "Quelle\tZiel\nSource\tTarget\nc\td\n")
    assert [row.source for row in rows] == ["Quelle", "Source", "c"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "x,a,b\ny,c,d\n"),
        ("a.csv", '"x, y";a;b\n\nz;c;d\n'),
        ("a.tsv", "x, y\ta\tb\nz, w\tc\td"),
        ("a.csv", "x|a|b\ny|c|d\n"),
        ("a.txt", "x\ta\tb\ny\tc\td\n"),
        ("a.json", '[["x", "a", "b"], ["y", "c", "d"]]'),
        ("a.jsonl", '{"n": 1, "q": "a", "r": "b"}\n{"n": 1, "r": "d", "q": "c"}'),
        ("a.parquet", parquet([{"n": 1, "q": "a", "r": "b"}, {"n": 1, "q": "c", "r": "d"}])),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_columns_have_numbers_in_every_format(name, content, tmp_path):
    assert read(tmp_path, name, content, source="2", target="3") == BOTH
    with pytest.raises(UserError, match="no column '4'"):
        read(tmp_path, name, content, source="2", target="4")


def test_numbers_leave_out_only_a_header_that_is_plainly_one(tmp_path):
    numbers = {"source": "1", "target": "2"}
    assert read(tmp_path, "a.csv", "Source,Target\na,b\nc,d", **numbers) == BOTH
    assert read(tmp_path, "a.csv", "0,1,2\nx,a,b\ny,c,d", **numbers) == BOTH
    assert len(read(tmp_path, "a.csv", "a,b\n1,2\nc,d", **numbers)) == 3


@pytest.mark.parametrize(
    "table",
    [
        {"source": {"x": "a", "y": "c"}, "target": {"y": "d", "x": "b"}},
        {"Source": ["a", "c"], "target": ["b", "d"]},
        {"columns": ["source", "target"], "index": [0, 1], "data": [["a", "b"], ["c", "d"]]},
        {"schema": {}, "data": [{"source": "a", "target": "b"}, {"source": "c", "target": "d"}]},
    ],
)
def test_json_may_be_a_table_as_pandas_saves_it(table, tmp_path):
    assert read(tmp_path, "a.json", json.dumps(table)) == BOTH


def test_chats_and_nested_fields_may_be_in_parquet(tmp_path):
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    content = parquet([{"conversations": turns, "t": {"en": "c", "fr": "d"}}])
    assert read(tmp_path, "a.parquet", content) == [Example("a", "b", chat="last")]
    assert read(tmp_path, "a.parquet", content, source="t.en", target="t.fr") == BOTH[1:]


def test_a_chat_that_ends_in_a_question_is_all_source(tmp_path):
    parts = [{"type": "text", "text": "c"}]
    turns = zip(("user", "assistant", "user"), ("a", "b", parts), strict=True)
    line = json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    assert read(tmp_path, "a.jsonl", line, target=None) == [Example("c", chat="last")]
    assert read(tmp_path, "a.jsonl", line, target=None, chat="all")[0].source == "a b c"
    assert read(tmp_path, "a.jsonl", line) == [Example("a", "b", chat="last")]


def test_parallel_files_keep_their_lines_together(tmp_path):
    (tmp_path / "a.v2.fr.gz").write_bytes(gzip.compress(b"b\r\n\r\nd\r\n\r\n"))
    languages, expected = {"source": "en", "target": "fr"}, [BOTH[0], Example("x\ty", ""), BOTH[1]]
    assert read(tmp_path, "a.v2.en", "a\nx\ty\nc", **languages) == expected
    assert list(pairs.read(str(tmp_path / "a.v2"), ReadRequest(**languages))) == expected
    with pytest.raises(UserError, match=r"a.v2.fr.gz has a line 3, but .*a.v2.en ends"):
        read(tmp_path, "a.v2.en", "a\nc\n", **languages)
    with pytest.raises(UserError, match=r"Cannot open .*a.v2.de"):
        read(tmp_path, "a.v2.en", "a\n", source="en", target="de")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\r\n"])
def test_a_lone_cr_is_text_in_a_table_too(ending, tmp_path):
    text = ending.join(["source,target", "a\rb,c", 'd,"e\rf"', ""])
    assert read(tmp_path, "a.csv", text) == [Example("a\rb", "c"), Example("d", "e\rf")]


def test_quotes_in_a_tsv_file_mean_the_same_in_all_rows(tmp_path):
    quoted, filler = 'source\ttarget\n"Closed"\tb\n', "c\td\n" * 500
    assert read(tmp_path, "a.tsv", quoted + filler)[0].source == "Closed"
    assert read(tmp_path, "a.tsv", quoted + filler + 'a 5" pipe\tf')[0].source == '"Closed"'


def test_tabbed_text_without_a_header_may_be_a_spreadsheets_or_a_scripts(tmp_path):
    wanted = [Example('Say "hi"', "a, b"), Example('"No," she said', "c")]
    assert read(tmp_path, "a.txt", '"Say ""hi"""\t"a, b"\n"""No,"" she said"\tc\n') == wanted
    assert read(tmp_path, "a.txt", 'Say "hi"\ta, b\n"No," she said\tc\n') == wanted


def test_a_long_cell_is_trusted_in_prose_or_where_all_cells_are_quoted(tmp_path):
    assert len(read(tmp_path, "a.csv", 'source,target\na,"Hello\nYes, I do"\n')) == 1
    assert len(read(tmp_path, "a.csv", 'source,target\n"d","f()\ng(x,y)"\n')) == 1


def test_a_workbook_is_read_from_the_sheet_that_has_the_columns(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    first, second = ['a "b",\nc', datetime.date(2026, 1, 2)], [0.1 + 0.2]
    for row in (["Our pairs"], [], ["Source", "Target"], first, [], second):
        sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    rows = list(pairs.read(str(tmp_path / "a.xlsx"), ReadRequest()))
    assert rows == [Example(first[0], "2026-01-02"), Example("0.3", "")]
