"""Records as people have them in their files, and their scores."""

import csv
import io
import json

import openpyxl
import pyarrow.parquet
import pytest
from support import CASES
from test_files import parquet, read

from bison_jax import UserError
from bison_jax.commands.output_table import table_for
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.scoring import records

JSON = CASES / "json"
ADDRESSES = """Address;Street;City;ZIP
1 Elm St Varn 0042;1 Elm St;Varn;0042
Oskel 7;;Oskel;7
9 Oak Rd, Timbry;9 Oak Rd;Timbry; 
2 Ash St Varn 11;2 Ash St;Varn;11
"""  # noqa: W291


def targets_of(name, **request):
    return [row.target for row in pairs.read(str(JSON / name), ReadRequest(**request))]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def test_a_json_value_is_a_record_with_its_numbers_as_written(tmp_path):
    wanted = '{"room": "hall", "people": 2, "rate": 1.5, "extras": []}'
    assert targets_of("object_target.jsonl")[0] == wanted
    assert json.loads(targets_of("entities.jsonl")[0])[1] == {"type": "LOC", "text": "Paris"}
    text = '{"source": "a", "target": []}\n{"source": "b", "target": [{"n": 1.50, "t": "1.50"}]}'
    assert [x.target for x in read(tmp_path, "a.jsonl", text)] == [
        "[]",
        '[{"n": 1.50, "t": "1.50"}]',
    ]
    content = parquet([{"source": "a", "target": {"n": 2.5, "to": ["é"]}}])
    assert read(tmp_path, "a.parquet", content) == [Example("a", '{"n": 2.5, "to": ["é"]}')]


def test_an_object_as_the_source_is_its_keys_and_values(tmp_path):
    source = {"name": "Aromi", "food": ["Thai", 2], "near": None, "at": {"city": "Varn"}}
    (row,) = read(tmp_path, "a.jsonl", lines({"source": source, "target": "b"}))
    assert row.source == "name: Aromi; food: Thai, 2; at: (city: Varn)"


def test_columns_are_fields_and_an_empty_cell_is_an_absent_one(tmp_path):
    request = {"source": "address", "target": "street,city,zip"}
    rows = read(tmp_path, "a.csv", ADDRESSES, has_fields=True, **request)
    assert [json.loads(row.target) for row in rows[:3]] == [
        {"street": "1 Elm St", "city": "Varn", "zip": "0042"},
        {"city": "Oskel", "zip": "7"},
        {"street": "9 Oak Rd", "city": "Timbry"},
    ]
    with pytest.raises(UserError, match="--fields street,city,zip"):
        read(tmp_path, "a.csv", ADDRESSES, **request)
    assert len(read(tmp_path, "a.csv", ADDRESSES, lists="references", **request)) == 12
    with pytest.raises(UserError, match=r"no column 'town'.* --fields"):
        read(tmp_path, "a.csv", ADDRESSES, has_fields=True, source="address", target="city,town")


def test_spaces_around_a_fields_cell_are_no_part_of_its_value(tmp_path):
    request = {"has_fields": True, "target": "city,zip"}
    (row,) = read(tmp_path, "a.csv", "source,city,zip\nVarn 042, Varn , 042\n", **request)
    assert json.loads(row[1]) == {"city": "Varn", "zip": "042"}


def test_columns_that_share_their_words_are_references(tmp_path):
    rows = [{"source": "s", "ann": f"a cat {n}", "bo": f"one cat {n}"} for n in range(3)]
    assert len(read(tmp_path, "a.jsonl", lines(*rows), target="ann,bo")) == 6


def test_tags_are_refused_until_the_user_says_what_they_are(command):
    flags = ["--task", "pairs", "--source", "tokens", "--target", "tags", "--json"]
    files = ["--gold", JSON / "list_target/gold.jsonl"]
    files += ["--predictions", JSON / "list_target/predictions.txt"]
    status, _, log = command("evaluate", *flags, *files)
    assert status == 2 and "--lists answer" in log
    for lists, exact_match in (("answer", 0), ("references", 100)):
        _, printed, _ = command("evaluate", *flags, *files, "--lists", lists)
        assert json.loads(printed)["exact_match"] == exact_match


CALL = {"name": "dim", "arguments": {"level": 10}}


@pytest.mark.parametrize(
    "answer",
    [
        {"role": "assistant", "content": "Sure.", "function_call": CALL},
        {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": '{"level": 10}'}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "name": "dim", "input": {"level": 10}}],
        },
        {"role": "model", "parts": [{"functionCall": {"name": "dim", "args": {"level": 10}}}]},
    ],
)
def test_a_tool_call_is_the_answer_even_if_its_result_is_talked_of(answer, tmp_path):
    after = [{"role": "tool", "content": "ok"}, {"role": "assistant", "content": "Done."}]
    chat = {"messages": [{"role": "user", "content": "Dim it."}, answer, *after]}
    assert read(tmp_path, "a.jsonl", lines(chat)) == [
        Example("Dim it.", json.dumps(CALL), chat="last")
    ]


def test_calls_and_refusals_are_read_together_and_a_broken_call_is_refused(tmp_path):
    assert len([target for target in targets_of("tool_calls.jsonl") if target]) == 11
    broken = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": "{"}}]}
    with pytest.raises(UserError, match="line 1, message 2: the arguments"):
        read(tmp_path, "a.jsonl", lines([{"role": "user", "content": "a"}, broken]))


@pytest.mark.parametrize(
    ("folder", "name", "exact_match"),
    [("json_scores", "predictions.jsonl", 75), ("json_lines", "predictions.txt", 100)],
)
def test_evaluate_compares_parsed_records(folder, name, exact_match, command):
    files = ["--gold", JSON / folder / "gold.jsonl", "--predictions", JSON / folder / name]
    scores = json.loads(command("evaluate", "--task", "pairs", *files, "--json")[1])
    assert (scores["exact_match"], scores["valid_json"]) == (exact_match, 100)
    assert min(scores["fields"].values()) == exact_match


def test_only_equal_json_is_equal():
    assert records.is_equal('{"b":[2.0],"a":"\\u00e9"}', ["x", '{"a": "e\u0301", "b": [2]}'])
    for other in ("[true, 2]", '["1", 2]', "[2, 1]", "[1, 2, null]", "[1, 2"):
        assert not records.is_equal(other, ["[1, 2]"])


def test_the_scores_say_which_fields_go_wrong_and_what_they_are_taken_for():
    outputs = ['{"town": "Varn", "n": 1}', '{"city": "Oskel", "n": 3, "x": null}', "{"]
    golds = [['{"city": "Varn", "n": 1}'], ['{"city": "Oskel", "n": 2}'], ['{"n": 5}']]
    assert records.scores(outputs, golds) == {"valid_json": 66.67, "field_f1": 44.44}
    details = records.details(outputs, golds)
    assert details["fields"] == {"city": 50, "n": 33.33, "town": 0, "x": 0}
    assert list(map(records.as_words, details["mistakes"])) == [
        "once, 'city' is taken for 'town'.",
        "once, 'n' has another value.",
        "once, 'n' is missing.",
    ]
    assert records.scores(["a"], [["a"]]) == {}


def table_bytes(ending):
    table = table_for(f"out{ending}")
    table.fields = ["zip", "n"]
    about = {"p_correct": 0.5, "unfamiliar": False, "finished": True, "truncated": False}
    written = '{"zip": "0042", "n": 1.50, "=to": ["é"]}'
    table.add(Example("", cells={"zip": "=A1"}), about | {"output": written, "value": {}})
    table.add(Example("", cells={"zip": "+49 30"}), about | {"output": None, "error": "Too long."})
    return io.BytesIO(table.to_bytes())


HEADER = ["zip", "zip (model)", "n", "=to", "p_correct", "unfamiliar", "error"]


def test_a_workbook_keeps_text_as_text():
    header, first, second = openpyxl.load_workbook(table_bytes(".xlsx")).active.rows
    assert [cell.value for cell in header] == HEADER
    assert [cell.value for cell in first[:5]] == ["=A1", "0042", 1.5, '["é"]', 0.5]
    assert header[3].data_type == first[0].data_type == first[1].data_type == "s"
    assert second[6].value == "Too long."


@pytest.mark.parametrize(("ending", "delimiter"), [(".csv", ","), (".TSV", "\t")])
def test_a_csv_file_has_no_cell_that_a_spreadsheet_would_run(ending, delimiter):
    text = io.TextIOWrapper(table_bytes(ending), "utf-8-sig")
    header, first, second = csv.reader(text, delimiter=delimiter)
    assert (header[3], first) == ("'=to", ["'=A1", "0042", "1.50", '["é"]', "0.5", "false", ""])
    assert second == ["+49 30", "", "", "", "0.5", "false", "Too long."]


def test_a_parquet_file_has_types_and_any_other_ending_is_refused():
    first, _ = pyarrow.parquet.read_table(table_bytes(".parquet")).to_pylist()
    assert first == dict(zip(HEADER, ["=A1", "0042", 1.5, '["é"]', 0.5, False, None], strict=True))
    with pytest.raises(UserError, match=r"must end in \.jsonl"):
        table_for("out.xls")
