"""Exports of annotation tools: paths into lists, rejected rows, and empty targets."""

import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from bison_jax.config import DataConfig
from bison_jax.data import pairs
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError
from bison_jax.tasks import load_splits

TEXT_PATH = "annotations.result.value.text"


@pytest.fixture
def read(tmp_path):
    def read_records(records, name="a.json", **request):
        if name.endswith(".parquet"):
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / name)
        else:
            (tmp_path / name).write_text(json.dumps(records))
        return [row[:2] for row in pairs.read(str(tmp_path / name), ReadRequest(**request))]

    return read_records


def annotation(was_cancelled=False, **fields):
    result = [{"from_name": name, "value": {"text": [text]}} for name, text in fields.items()]
    return {"was_cancelled": was_cancelled, "result": result}


def task(text, *annotations):
    return {"annotations": list(annotations), "drafts": [], "data": {"text": text, "a.b, c": 1}}


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_label_studios_export_is_read_without_what_was_cancelled(name, read):
    tasks = [
        task("a", annotation(True, fixed="wrong"), annotation(fixed="A"), annotation(fixed="A.")),
        task("b", annotation(True, fixed="wrong")),
        task("c"),
    ]
    expected = [("a", "A"), ("a", "A."), ("c", "")]
    assert read(tasks, name, source="data.text", target=TEXT_PATH) == expected
    last = "Annotations.-1.result.0.value.text"
    assert read(tasks, name, source="data.text", target=last) == expected[1:]


@pytest.mark.parametrize("wrong", ["target", "data.x", "annotations.result.x"])
def test_every_path_that_an_error_offers_works(wrong, read):
    tasks = [task("a", annotation(fixed="A", note="typo")), task("b")]
    with pytest.raises(UserError) as refusal:
        read(tasks, source="data.text", target=wrong)
    offered = re.findall("'(.*?)'", re.split("Found:|Its fields:", str(refusal.value))[1])
    assert len(offered) >= 2
    for path in offered:
        assert read(tasks, source="data.text", target=path)[0][1]


def test_two_fields_of_a_form_are_not_taken_for_references(read):
    tasks = [task("a", annotation(fixed="A", note="typo"))]
    with pytest.raises(UserError, match=r"entry 1: the fields 'fixed', 'note' .* fixed.value.text"):
        read(tasks, source="data.text", target=TEXT_PATH)
    path = "annotations.result.fixed.value.text"
    assert read(tasks, source="data.text", target=path) == [("a", "A")]


@pytest.mark.parametrize("name", ["a.json", "a.parquet"])
def test_rejected_rows_are_left_out_and_counted_but_still_get_an_output(name, read, caplog):
    answers = ("accept", "reject", "ignore")
    rows = [{"source": x, "target": "t", "answer": x, "_task_hash": 1} for x in answers]
    assert read(rows, name) == [("accept", "t")]
    assert "Left out 2 rows" in caplog.text
    assert len(read(rows, name, target=None)) == len(read(rows, name, target="answer")) == 3


def test_an_answer_with_the_weight_0_is_left_out(read):
    def chat(weight):
        answer = {"role": "assistant", "content": str(weight), "weight": weight}
        return {"messages": [{"role": "user", "content": "q"}, answer]}

    assert read([chat(0), chat(1)]) == [("q", "1")]


@pytest.mark.parametrize("verdict", [{"Status": "Rejected"}, {"q.responses.status": ["discarded"]}])
def test_a_verdict_that_may_mean_something_else_is_refused(verdict, read):
    with pytest.raises(UserError, match=r"entry 1: .*status' is .* delete such rows"):
        read([{"source": "a", "target": "b"} | verdict])


def test_a_repeated_name_among_the_columns_is_named(read):
    with pytest.raises(UserError, match="two columns are named 'source'"):
        read({"columns": ["source", "source", "target"], "data": [["a", "b", "c"]]})


def test_empty_targets_are_kept_on_request_and_then_held_out_too(tmp_path, caplog):
    lines = [f"text {n},{n if n % 2 else ' '}," for n in range(400)]
    (tmp_path / "a.csv").write_text("\n".join(["source,one,two", *lines]))
    data = DataConfig(train=str(tmp_path / "a.csv"), target="one,two")
    assert all(row.target for rows in load_splits(data).values() for row in rows)
    assert "--config.data.keep_empty_targets=true" in caplog.text
    data.keep_empty_targets = True
    for rows in load_splits(data).values():
        pairs_found = {(int(row.source.split()[1]), row.target) for row in rows}
        assert all(target == (str(n) if n % 2 else "") for n, target in pairs_found)
        assert "" in [target for _, target in pairs_found]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_code_page_is_not_forced_on_a_file_in_unicode(encoding, tmp_path):
    (tmp_path / "a.csv").write_text("source,target\ncafé,thé\n", encoding)
    (row,) = pairs.read(str(tmp_path / "a.csv"), ReadRequest(encoding="cp1252"))
    assert row[:2] == ("café", "thé")
