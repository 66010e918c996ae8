"""A user's files: however they are saved they give the same examples, or a clear error."""

import csv
import gzip
import io
import json
import os

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bison_jax import UserError, get_config
from bison_jax.data import files, pairs, predictions
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.tasks import load_splits, splits

TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), max_size=12)
WESTERN = st.text("ab é£€,;|\"'\n", max_size=8) | st.sampled_from(["NA", "007", "1.50", "null"])


def rows_of(text):
    cell = text.filter(lambda cell: not {"\t", "\n"} <= set(cell))
    return st.lists(st.tuples(cell.map("x{}".format), cell), min_size=1, max_size=5)


def read(folder, name, content, **request):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(pairs.read(str(folder / name), ReadRequest(**request)))


def table(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue()


def parquet(records):
    content = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), content)
    return content.getvalue()


@given(rows=rows_of(TEXT), packed=st.booleans(), case=st.sampled_from([str.lower, str.upper]))
def test_any_text_survives_every_format(rows, packed, case, tmp_path):
    records = [{"source": source, "target": target} for source, target in rows]
    contents = {
        "csv": table([("source", "target"), *rows]).encode(),
        "tsv": table([("source", "target"), *rows], delimiter="\t").encode(),
        "json": json.dumps(records, ensure_ascii=False, indent=1).encode(),
        "jsonl": "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in records).encode(),
        "parquet": parquet(records),
    }
    for kind, content in contents.items():
        name = case(f"a.{kind}" + ".gz" * packed)
        examples = read(tmp_path, name, gzip.compress(content) if packed else content)
        assert examples == [Example(*row) for row in rows], kind


@given(
    rows=rows_of(WESTERN),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    delimiter=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from([[], [["Export, 2026"], []], [['A "title', ""]], [["source"]]]),
    header=st.sampled_from(
        [("source", "target"), (" Source ", "TARGET"), ("source", "target", "")]
    ),
    between=st.sampled_from([[], [[]], [["", ""]]]),
    name=st.sampled_from(["a.csv", "a.tsv", "a.txt"]),
)
def test_a_spreadsheets_file_reads_like_a_clean_one(
    rows, encoding, delimiter, ending, above, header, between, name, tmp_path
):
    lines = [*above, header, *(line for row in rows for line in (row, *between))]
    dialect = {"delimiter": delimiter, "lineterminator": "\n"}
    if any("\n" in cell and delimiter in cell for row in rows for cell in row):
        dialect["quoting"] = csv.QUOTE_ALL  # Else the cell may pass for rows with a stray quote.
    text = table(lines, **dialect).replace("\n", ending)
    named = encoding if encoding == "cp1252" else None
    assert read(tmp_path, name, text.encode(encoding), encoding=named) == [
        Example(*row) for row in rows
    ]


@given(content=st.binary(max_size=60) | TEXT.map("source,target\n{}".format).map(str.encode))
def test_any_bytes_give_examples_or_a_users_error(content, tmp_path):
    for name in ("a.csv", "a.json", "a.jsonl", "a.txt", "a.parquet", "a.csv.gz"):
        try:
            examples = read(tmp_path, name, b"\x1f\x8b" * name.endswith("gz") + content)
        except UserError as error:
            assert name in str(error)
        else:
            assert all(isinstance(example.source, str) for example in examples)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("rows", [0, 50_000])
def test_the_only_accent_may_be_a_files_last_letter(encoding, rows, tmp_path):
    text = "source,target\n" + "some words,other words\n" * rows + "a,café"
    assert read(tmp_path, "a.csv", text.encode(encoding))[-1] == Example("a", "café")


def test_json_may_be_keyed_by_id_wrapped_or_lines(tmp_path):
    row = '{"source": 1.50, "target": true}'
    assert read(tmp_path, "a.json", f'{{"007": {row}}}') == [Example("1.50", "true", "007")]
    assert read(tmp_path, "a.json", f'{{"data": [{row}]}}') == [Example("1.50", "true")]
    assert len(read(tmp_path, "a.json", f"{row}\n{row}\n")) == 2
    assert read(tmp_path, "a.json", '["a", "b"]', target=None) == [Example("a"), Example("b")]


def test_plain_lines_are_sources_or_tabbed_pairs(tmp_path):
    sources = read(tmp_path, "a.txt", 'one, "two\n\nsource\n', target=None)
    assert [example.source for example in sources] == ['one, "two', "", "source"]
    assert read(tmp_path, "a.txt", "a\tb\n\nc\td") == [Example("a", "b"), Example("c", "d")]
    assert read(tmp_path, "a.txt", "a\tb\n", target=None) == [Example("a")]


def test_a_lone_column_may_hold_commas(tmp_path):
    examples = read(tmp_path, "a.csv", 'Source\na, b; c\n"d, e"\n', target=None)
    assert examples == [Example("a, b; c"), Example("d, e")]


def test_the_source_may_be_several_columns(tmp_path):
    content = 'Body,ID,Subject,target,"a,b"\nsee you,7,Hi,x,whole\n,8,Bye,y,\n'
    expected = [Example("Hi see you", "x", "7"), Example("Bye", "y", "8")]
    assert read(tmp_path, "a.csv", content, source="subject, body") == expected
    assert read(tmp_path, "a.csv", content, source="a,b")[0].source == "whole"
    config = get_config("pairs")
    config.data.source = ["subject", "body"]
    assert config.data.source == "subject,body"


def test_parquet_cells_of_other_types_become_text(tmp_path):
    records = [{"source": 7, "target": float("nan"), "id": 1, "unused": [1]}]
    assert read(tmp_path, "a.parquet", parquet(records)) == [Example("7", "", 1)]


def test_whatever_is_skipped_is_said(tmp_path, caplog):
    caplog.set_level("INFO")
    read(tmp_path, "a.csv", "Title\nsource,target\n,\n\né,b\n")
    for said in (
        "1 lines above the header",
        "2 empty rows",
    ):
        assert said in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"mr,ref\na,b\n", "no column 'source'. Found: 'mr', 'ref'"),
        ("a.csv", b"Our data\nmr;ref\na,b;c\n", "line 2: no column 'source'. Found: 'mr', 'ref'"),
        ("a.csv", b"source,reply\na,b\n", "no column 'target'. Found: 'source', 'reply'"),
        ("a.csv", b"source,target\na,b\nc,d,e\n", "line 3: 3 cells"),
        ("a.csv", b'Title\nsource,target\n"a\na",b\nc,"d\ne,f\n', "line 5: a quote is never"),
        ("a.csv", b"source,target\na,b\nSource,Target\n", "line 3: the header is repeated"),
        ("a.csv", b"source,Source,target\n", "two columns are named 'source'"),
        ("a.csv", b"source,target\n\x81\x8d,b\n", "line 2: not valid utf-8"),
        ("a.csv.gz", gzip.compress(b"source,target\n")[:-9], "damaged gzip"),
        ("a.tsv", b'source\ttarget\n"a\tb\nc 5"\td\n', "line 2: a quoted cell runs on"),
        ("a.txt", b"a\tb\nc\n", "line 2: 1 cells, but the table has 2.*a tab between"),
        ("a.jsonl", b'{"source": "a", "target": "b"}\n{"source"\n', "line 2: not valid JSON"),
        ("a.jsonl", b'{"source": "\\ud83d", "target": "b"}', "not a whole Unicode character"),
        ("a.jsonl", b"[]", "one JSON object"),
        ("a.json", b'{"1": {}, "1": {}}', "'1' stands twice"),
        ("a.json", b"[" * 100_000, "Mend the file"),
        ("a.parquet", b"source,target", "not a whole Parquet file"),
        ("a.xls", b"", "Save it as one of .csv"),
        ("a.xlsx", b"source,target", "not a whole Excel workbook"),
        (
            "a.csv",
            b'source,target\n"It was,a\nb,c\nd 12",e\n',
            "line 2: a quoted cell runs on over 3",
        ),
        ("a.csv", b'source,target\na,"b\nc,a 12"\n', "line 2: a quoted cell runs on"),
        ("a.tsv", b"a\tb\nc\td\n", "give the columns' numbers"),
        ("a.json", b'{"source": ["a", "b"], "target": ["c"]}', "differ in length"),
        ("a.jsonl", b'{"source": "a", "target": "b", "id": ["\\ud83d"]}', "not a whole Unicode"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_explained(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content)


def test_what_is_beyond_the_limits_is_refused(tmp_path):
    field = "a" * (files.FIELD_LIMIT + 1)
    for name, content, message in (
        ("a.csv", f"source,target\n{field},b", "line 2: .*1,000,000"),
        ("a.jsonl", json.dumps({"source": field, "target": ""}), "the limit is 1,000,000"),
        ("a.txt", field * 10, "line 1: longer than the limit"),
    ):
        with pytest.raises(UserError, match=message):
            read(tmp_path, name, content)
    os.truncate(tmp_path / "a.csv", files.FILE_LIMIT + 1)  # It takes no room on the disk.
    with pytest.raises(UserError, match="limit of 8 GiB"):
        next(pairs.read(str(tmp_path / "a.csv"), ReadRequest()))
    (tmp_path / "a.gz").write_bytes(gzip.compress(field.encode()))
    with pytest.raises(UserError, match="larger than the limit"):
        files.open_text(str(tmp_path / "a.gz"), None, limit=100_000).__enter__()


def test_a_small_file_that_would_fill_the_memory_is_refused(tmp_path):
    with pytest.raises(UserError, match="200 times its size"):
        read(tmp_path, "a.json.gz", gzip.compress(b"{}," * 2**24))
    with pytest.raises(UserError, match="limit of 10,000,000 objects"):
        read(tmp_path, "a.json", b"[" + b"{}," * files.ENTRY_LIMIT + b"{}]")
    for content, message in (("\n" * 10_000_001, "10,000,000 lines"), ("a" * 5_000_000, "line 1")):
        (tmp_path / "a.txt").write_text(content)
        with pytest.raises(UserError, match=message):
            predictions.read(str(tmp_path / "a.txt"))


def test_a_row_is_never_held_out_later_as_its_file_grows(monkeypatch):
    monkeypatch.setattr(splits, "_HELD_OUT_LIMIT", 100)
    rows = [Example(f"Source {number // 2}", str(number)) for number in range(8000)]
    small, large = splits.split_by_hash(rows[:2000]), splits.split_by_hash(rows[::-1])
    assert sum(map(len, small.values())) == 2000
    assert 60 < len(small["dev"]) < 140
    assert len(large["dev"]) == len(large["test"]) == 200
    for side, other in ((a, b) for a in small for b in ("dev", "test") if a != b):
        assert not {row.source for row in small[side]} & {row.source for row in large[other]}
    shouted = splits.split_by_hash([row._replace(source=row.source.upper()) for row in rows[:2000]])
    assert [row.target for row in shouted["dev"]] == [row.target for row in small["dev"]]


def test_rows_are_held_out_only_where_no_file_is_given_for_that(tmp_path):
    rows = [("source", "target"), *((str(number), "a") for number in range(200))]
    (tmp_path / "a.csv").write_text(table(rows))
    data = get_config("pairs").data
    data.train = tmp_path / "a.csv"
    assert set(load_splits(data)) == {"train", "dev", "test"}
    data.dev = data.train
    assert [len(rows) for rows in load_splits(data).values()] == [200, 200]
