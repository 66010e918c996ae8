"""What is unclear in a file or a score is refused with its cure, and what is clear is right."""

import datetime
import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from support import CASES, write_table
from test_files import read

from bison_jax import UserError, commands
from bison_jax.data import cells, pairs
from bison_jax.data.examples import Example, ReadRequest


def unclear(name, **request):
    return [row[:2] for row in pairs.read(str(CASES / "unclear" / name), ReadRequest(**request))]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("stray_byte.csv", "line 4: not valid utf-8.*--encoding cp1252"),
        ("cp1251.csv", "line 2: not valid utf-8.*--encoding"),
        ("missing_key.jsonl", "line 2: no 'source'. It has 'sorce'"),
        ("rows_above.csv", "line 4: the header stands below"),
        ("stray_quote.csv", "line 3: a quoted cell runs on"),
        ("formula_unsaved.xlsx", "A2 holds a formula without its result"),
        ("errors.xlsx", "B2 holds the error #N/A"),
    ],
)
def test_what_would_lose_or_change_a_row_is_refused_with_its_place(name, message):
    with pytest.raises(UserError, match=message):
        unclear(name)


def test_what_is_clear_is_read(tmp_path):
    wanted = [("Где вокзал? 0", "Где вокзал?")]
    assert unclear("utf32.csv") == wanted
    assert unclear("cp1251.csv", encoding="cp1251")[0][1] == "Где находится вокзал?"
    assert unclear("merged.xlsx") == [("one source", f"t{n}") for n in (1, 2, 3)]
    assert unclear("hidden_sheet.xlsx")[0] != ("old", "old")
    assert read(tmp_path, "a.csv", "Our pairs, 2026\nsource,target\na,b") == [Example("a", "b")]
    assert read(tmp_path, "a.txt", "\ufeffa", target=None, encoding="utf-8") == [Example("a")]
    with pytest.raises(UserError, match="--encoding hex is unknown"):
        unclear("utf32.csv", encoding="hex")


def test_of_several_sheets_that_fit_one_must_be_named(tmp_path):
    book, path = openpyxl.Workbook(), str(tmp_path / "a.xlsx")
    for sheet in (book.active, book.create_sheet("New")):
        sheet.append(["source", "target", "unused"])
        sheet.append([sheet.title, 0.25, "#N/A"])
        sheet["B2"].number_format = "0%"
    book.save(path)
    with pytest.raises(UserError, match=r"'Sheet', 'New'.*--sheet"):
        list(pairs.read(path, ReadRequest()))
    assert list(pairs.read(path, ReadRequest(sheet="new"))) == [Example("New", "25%")]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (501, "00000", "00501"),
        (0.125, "0.00%", "12.50%"),
        (2.5, "0", "3"),
        (-1234.5, '#,##0.00" kg"', "-1,234.50 kg"),
        (-3, "$#,##0_);[Red]($#,##0)", "($3)"),
        (7, "[$€-407]\\ 0.00", "€ 7.00"),
        (5551234, "000\\-0000", "555-1234"),
        (datetime.datetime(2026, 3, 4, 15, 7), "d mmm yyyy h:mm AM/PM", "4 Mar 2026 3:07 PM"),
        (datetime.datetime(2026, 3, 4), "dd/mm/yy", "04/03/26"),
        ("a_x000B_b_x0041_", "General", "a\vb_x0041_"),
        (0.5, "# ?/?", None),
    ],
)
def test_a_cell_reads_as_the_sheet_shows_it(value, number_format, text):
    if text is None:
        with pytest.raises(cells.UnsupportedFormatError):
            cells.display_text(value, number_format)
    else:
        assert cells.display_text(value, number_format) == text


def test_parquet_may_be_a_folder_and_hold_nanoseconds(tmp_path):
    for number in (1, 0):
        times = pyarrow.array([number], pyarrow.timestamp("ns"))
        table = pyarrow.table({"source": times, "target": ["a"]})
        pyarrow.parquet.write_table(table, tmp_path / f"part-{number}.parquet")
    sources = [row.source for row in pairs.read(str(tmp_path), ReadRequest())]
    assert sources == [f"1970-01-01 00:00:00.00000000{number}" for number in (0, 1)]


def evaluate(command, gold, *more):
    predictions = CASES / "scores" / f"{gold.partition('.')[0]}.predictions.txt"
    words = ["--task", "pairs", "--gold", CASES / "scores" / gold, "--predictions", predictions]
    return command("evaluate", *words, "--json", *more)


@pytest.mark.parametrize(
    ("gold", "more", "name", "low", "high"),
    [
        ("blank_reference.jsonl", [], "sacrebleu", 32.47, 32.47),
        ("references", ["--source", "src", "--target", "ref0,ref1"], "sacrebleu", 100, 100),
        ("nfd_gold.jsonl", [], "chrf", 100, 100),
        ("nfd_gold.jsonl", [], "exact_match", 100, 100),
        ("thai.jsonl", [], "rouge_l", 85, 95),
        ("thai.jsonl", [], "bleu_4", 70, 95),
        ("same_source.csv", [], "exact_match", 66.67, 66.67),
    ],
)
def test_a_score_has_its_right_value(command, gold, more, name, low, high):
    status, output, error = evaluate(command, gold, *more)
    assert status == 0, error
    assert low <= json.loads(output)[name] <= high


def test_lists_in_cells_and_a_flag_given_twice_are_refused(command, capsys):
    status, _, error = evaluate(command, "list_in_cell.csv")
    assert (status, "look like lists" in error) == (2, True)
    with pytest.raises(SystemExit):
        evaluate(command, "references", "--target", "ref0", "--target=ref1")
    assert "--target is given twice" in capsys.readouterr().err


def test_the_encoding_is_a_flag_of_evaluate(tmp_path, capsys):
    write_table(tmp_path / "utf8.csv", [("source", "target"), ("a", "café")])
    (tmp_path / "a.csv").write_bytes((tmp_path / "utf8.csv").read_text().encode("cp1252"))
    (tmp_path / "a.jsonl").write_text('{"output": "café"}')
    files = ["--gold", str(tmp_path / "a.csv"), "--predictions", str(tmp_path / "a.jsonl")]
    assert commands.main(["evaluate", "--task=pairs", *files, "--json", "--encoding=cp1252"]) == 0
    assert json.loads(capsys.readouterr().out)["exact_match"] == 100
