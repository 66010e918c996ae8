"""What `generate` and `evaluate` write, also for outputs that fail, and when they write it."""

import json
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest
from etils import epath

import bison_jax
from bison_jax.commands import output_file
from bison_jax.data.examples import Example
from bison_jax.formats import predictions_file
from bison_jax.inference import planning
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.generation import Generation, json_lines_with_references, to_row
from bison_jax.inference.jobs import Output
from bison_jax.inference.saved_model import SavedModel
from bison_jax.training.workdir import spreadsheet

GROUPS = [[Example("a", "x")], [Example("b", "y")]]
FINE = Generation("a", "x", [1], [0], False, score=-1.0)
FAILED = Generation("b", "", [], [], False, finished=False, error="It is too long.")


def cells(path):
    return list(openpyxl.load_workbook(path).active.values)


def test_a_failed_output_has_no_score():
    assert FAILED.score is None
    assert replace(FINE, error="It is no JSON.").score is None
    row = to_row(replace(FAILED, sample=1), {"beams": 2, "best": 2}, log_probs=False)
    assert (row["output"], row["score"], row["sample"]) == (None, None, 1)


def test_a_failed_output_is_an_empty_cell_beside_its_error(tmp_path, command):
    predictions = tmp_path / predictions_file("dev")
    predictions.write_text(json_lines_with_references([FINE, FAILED], GROUPS))
    spreadsheet.write(epath.Path(tmp_path), ["dev"])
    assert cells(tmp_path / "outputs.xlsx") == [
        ("source", "references", "output", "error"),
        ("a", "x", "x", None),
        ("b", "y", None, "It is too long."),
    ]

    (tmp_path / "gold.csv").write_text("source,target\na,x\nb,y\n")
    files = ["--gold", tmp_path / "gold.csv", "--predictions", predictions]
    assert command("evaluate", "--task=pairs", *files, "--rows", tmp_path / "rows.xlsx")[0] == 0
    header, *rows = cells(tmp_path / "rows.xlsx")
    output, error = header.index("output"), header.index("error")
    assert [(row[output], row[error]) for row in rows] == [(None, "It is too long."), ("x", None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.txt", "café"), ("a.txt", '{"output": "café"}'), ("a.jsonl", '{"output": "café"}')],
)
def test_predictions_are_utf8_whatever_the_gold_is_in(name, text, tmp_path, command):
    (tmp_path / "gold.csv").write_text("source,target\nà,café\n", encoding="cp1252")
    words = ["evaluate", "--task=pairs", "--gold", tmp_path / "gold.csv", "--encoding=cp1252"]
    words += ["--predictions", tmp_path / name, "--json"]
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert json.loads(command(*words)[1])["exact_match"] == 100

    (tmp_path / name).write_text(text, encoding="cp1252")
    status, _, error = command(*words)
    assert status == 2
    assert f"{name} is not UTF-8. Save it as UTF-8" in error


def test_the_output_is_finished_where_a_held_lock_cannot_be_removed(tmp_path, monkeypatch):
    unlink = Path.unlink

    def unlink_as_on_windows(path, **options):
        if path.suffix == ".lock":
            raise PermissionError(13, "The file is being used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", unlink_as_on_windows)
    for text in ("first", "second"):
        with output_file.open_output(str(tmp_path / "out")) as destination:
            destination.rows.write(text)
        assert (tmp_path / "out").read_text() == text


@pytest.fixture
def json_model(trained):
    model = bison_jax.load(trained)
    statistics = replace(model.codec.statistics, json_keys=())
    return model.with_codec(replace(model.codec, statistics=statistics))


@pytest.fixture
def script_beams(json_model, monkeypatch):
    """Makes the model write these beams for any source. Ctrl-C comes in the round `stop_in`."""

    def script(*texts, stop_in=None):
        rounds = []

        def run_chunks(decoder, chunks):
            rounds.append(chunks)
            if len(rounds) == stop_in:
                raise KeyboardInterrupt
            beams = json_model.codec.source_tokens(texts[: decoder.request.controls.beams])
            outputs = [Output(ids, ids, ids, 1, -1.0, True) for ids in beams]
            return [outputs for chunk in chunks for _ in chunk.jobs]

        monkeypatch.setattr(Decoder, "run_chunks", run_chunks)
        return rounds

    return script


def test_a_failed_beam_ranks_last(json_model, script_beams):
    script_beams("[1]", "[", "[2]")
    found = json_model.generate(["a"], beams=3, best=3)
    assert [(each.text, each.score) for each in found] == [("[1]", -1), ("[2]", -1), ("", None)]


def test_json_reaches_the_file_round_by_round_and_resumes(
    trained, json_model, script_beams, tmp_path, command, monkeypatch
):
    monkeypatch.setattr(SavedModel, "load", lambda saved: json_model)
    (tmp_path / "in.txt").write_text("a\n" * 96)
    words = ["generate", "--model", trained, "--input", tmp_path / "in.txt", "--batch_size", 1]
    words += ["--output", tmp_path / "out"]

    script_beams("[", "[1]", stop_in=5)  # Each round of 32 is followed by its second try.
    assert command(*words)[0] == 130
    assert len((tmp_path / "out.partial").read_text().splitlines()) == 64

    rounds = script_beams("[", "[1]")
    assert command(*words)[0] == 0
    assert len(rounds) == 2
    lines = (tmp_path / "out").read_text().splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["[1]"] * 96


def test_sources_of_mixed_lengths_are_finished_nearly_in_order(json_model, monkeypatch):
    monkeypatch.setattr(planning.devices, "max_lanes", lambda: 2)
    plan = replace(json_model.decoder().plan, source_limit=512)
    lengths = plan.widths()[-4:] * 2048
    waiting = set(range(len(lengths)))
    for in_round in planning.rounds(plan.chunks(lengths), plan.lanes):
        waiting -= {index for chunk in in_round for index in chunk.members}
        finished_count = len(lengths) - len(waiting)
        written_count = min(waiting, default=len(lengths))
        assert finished_count - written_count < 2048
