"""An update trains on exactly the rows that its parent had, and on every correction."""

import json
import shlex
import shutil
import unicodedata
from pathlib import Path

import pytest
from etils import epath
from support import ROOT, write_table

from bison_jax import UserError, formats
from bison_jax.config import DataConfig, with_values
from bison_jax.data.examples import Example
from bison_jax.tasks import load_splits
from bison_jax.tasks.splits import fingerprint, split_by_hash
from bison_jax.training import corrections, updating
from bison_jax.training.judging import report
from bison_jax.training.running.history import History
from bison_jax.training.workdir import kept_rows

ROWS = [Example(f"café number {n}\nplease", f"old {n}") for n in range(200)]
OLD = split_by_hash(ROWS)
HELD_OUT = OLD["dev"] + OLD["test"]


def write_rows(path, pairs):
    lines = [json.dumps({"source": source, "target": target}) for source, target, *_ in pairs]
    Path(path).write_text("\n".join(lines))
    return str(path)


def pairs_of(rows):
    return sorted((row.source, row.target) for row in rows)


@pytest.fixture
def merge(tmp_path):
    def merged(pairs, old=OLD, rules=formats.ROW_RULES, **keys):
        data = DataConfig(train=write_rows(tmp_path / "new.jsonl", pairs), **keys)
        return corrections.added_to(old, data, rules)

    return merged


@pytest.mark.parametrize("keeps_target", [False, True])
def test_corrections_of_held_out_rows_are_trained_on_and_not_scored(merge, keeps_target):
    fixes = [(row.source, row.target if keeps_target else "new") for row in HELD_OUT[1:-1]]
    merged = merge(fixes)
    assert pairs_of(merged["train"]) == sorted(fixes + pairs_of(OLD["train"]))
    assert merged["dev"] + merged["test"] == [HELD_OUT[0], HELD_OUT[-1]]


@pytest.mark.parametrize("row", [OLD["train"][0], OLD["dev"][0]])
@pytest.mark.parametrize(
    "paste",
    [
        lambda text: f" {text} ",
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", " ").replace(" ", "\u00a0\t"),
        lambda text: unicodedata.normalize("NFD", text),
    ],
)
def test_a_correction_that_was_pasted_replaces_its_row(merge, row, paste):
    merged = merge([(paste(row.source), "new")])
    targets = [each.target for rows in merged.values() for each in rows]
    assert (merged["train"][0].target, row.target in targets, len(targets)) == ("new", False, 200)


def test_a_source_in_another_case_is_trained_on_and_replaces_nothing(merge):
    merged = merge([(OLD["dev"][0].source.upper(), "new"), ("other", "new")])
    assert (len(merged["train"]), merged["dev"]) == (len(OLD["train"]) + 2, OLD["dev"])


def test_the_other_references_of_a_corrected_source_follow_it_into_training(merge):
    old = {"train": ROWS, "dev": [Example("a", "one"), Example("a", "two"), Example("b", "b")]}
    merged = merge([("a ", "three")], old)
    assert pairs_of(merged["train"]) == [
        ("a", "one"),
        ("a", "two"),
        ("a ", "three"),
        *pairs_of(ROWS),
    ]
    assert pairs_of(merged["dev"]) == [("b", "b")]


def test_new_sources_are_held_out_as_in_any_run(merge):
    added = [Example(f"other {n}", "new", is_new=True) for n in range(100)]
    merged = merge(added)
    assert merged == {split: rows + OLD[split] for split, rows in split_by_hash(added).items()}


def test_a_few_new_sources_are_all_trained_on(merge):
    added = [Example(f"other {n}", "new", is_new=True) for n in range(29)]
    assert split_by_hash(added)["dev"]
    assert merge(added) == OLD | {"train": added + OLD["train"]}


def test_the_old_file_with_some_edits_keeps_its_held_out_rows(merge):
    wrong = OLD["dev"][0]
    merged = merge([row._replace(target="new") if row == wrong else row for row in ROWS])
    assert merged["train"] == [wrong._replace(target="new", is_new=True), *OLD["train"]]
    assert (merged["dev"], merged["test"]) == (OLD["dev"][1:], OLD["test"])


def test_a_dev_file_takes_no_old_row_out_of_training(merge, tmp_path):
    dev = write_rows(tmp_path / "dev.jsonl", [OLD["train"][0], OLD["dev"][0]])
    merged = merge([("other", "new")], dev=dev)
    assert merged["train"][1:] == OLD["train"]
    assert pairs_of(merged["dev"]) == pairs_of([OLD["train"][0], *OLD["dev"]])


def test_an_update_that_began_in_format_4_has_the_rows_that_it_had_then(merge):
    held, pasted, equal = OLD["dev"][0].source, OLD["train"][0].source + " ", OLD["train"][1].source
    merged = merge([(held, "x"), (pasted, "y"), (equal, "z")], rules=formats.row_rules(4))
    train = [Example(pasted, "y"), Example(equal, "z"), OLD["train"][0], *OLD["train"][2:]]
    dev = [Example(held, "x"), *OLD["dev"][1:]]
    assert fingerprint(merged) == fingerprint(OLD | {"train": train, "dev": dev})


def test_kept_rows_come_back_whole_or_not_at_all(tmp_path):
    folder = epath.Path(tmp_path)
    odd = Example("a\r\n\u2028中", "", id={"n": [1]}, is_new=True, chat="all")
    kept_rows.write(folder, OLD | {"test": [odd]})
    assert (kept_rows.is_whole(folder), kept_rows.read(folder)) == (True, OLD | {"test": [odd]})
    content = (folder / kept_rows.FILE).read_bytes()
    for length in (0, 1, len(content) // 2, len(content) - 1):
        (folder / kept_rows.FILE).write_bytes(content[:length])
        assert (kept_rows.is_whole(folder), kept_rows.read(folder)) == (False, {})


def change_run(workdir, section, **values):
    path = Path(workdir, "config.json")
    saved = json.loads(path.read_text())
    saved[section] |= values
    path.write_text(json.dumps(saved))


def update_of(parent):
    config = updating.config_for(str(parent))
    return with_values(config, {"data.train": write_rows("new.jsonl", [("k k k", "l")])})


@pytest.fixture
def parent(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(trained, tmp_path / "runs/a")


def test_an_update_has_its_parents_rows_whatever_became_of_the_files(parent, config):
    had = load_splits(config.data)
    change_run(parent, "data", train=write_rows("reused.jsonl", [("a", "b")]), dev="gone.csv")
    change_run(parent, "train", update="runs/a")  # It has taken the place of its own parent.
    found = updating.splits_of(update_of("runs/a"))
    assert found["train"][1:] == had["train"]
    assert (found["dev"], found["test"]) == (had["dev"], had["test"])
    assert not list((parent / "model").glob("*rows*"))


def test_a_run_resumes_on_its_kept_rows_unless_other_files_are_named(parent, config):
    change_run(parent, "data", train=write_rows("reused.jsonl", [("a", "b")]))
    saved, workdir = updating.configs.of_run("runs/a"), epath.Path(parent)
    assert updating.splits_for(workdir, saved, True) == load_splits(config.data)
    assert updating.splits_for(workdir, saved, False)["train"] == [Example("a", "b")]
    saved.data.train = write_rows("other.jsonl", [("c", "d")])
    assert updating.splits_for(workdir, saved, True)["train"] == [Example("c", "d")]


def test_an_update_inherits_what_the_model_is_for(parent):
    change_run(parent, "data", about="Doubles.", example="a b")
    assert (update_of(parent).data.about, update_of(parent).data.example) == ("Doubles.", "a b")


def test_an_update_into_its_parent_is_refused_with_a_workdir_that_is_free(parent, command):
    Path("link").symlink_to("runs")
    file = write_rows("a.jsonl", [("k", "l")])
    status, _, error = command("train", file, "--update", "runs/a/", "--workdir", "link/a")
    assert (status, error.endswith("Add --workdir runs/a-update-1\n")) == (2, True)


def test_the_reports_command_for_an_update_names_a_new_workdir_each_time():
    workdir, named = "my runs/corrections", []
    for _ in range(2):
        words = shlex.split(report._advice({"exact_match": 0}, "chrf", History(), workdir)[-1])
        assert words[3:6] == ["--update", workdir, "--workdir"]
        workdir = words[6]
        named.append(workdir)
    assert named == ["my runs/corrections-update-1", "my runs/corrections-update-2"]


def test_a_file_name_that_is_used_each_week_gives_a_new_workdir_each_week():
    workdirs = ["runs/pairs"]
    for _ in range(3):
        workdirs.append(updating.apart_from(workdirs[-1], "runs/fixes"))
    assert workdirs[1:] == ["runs/fixes", "runs/fixes-update-1", "runs/fixes-update-2"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """A workdir of format 4, which began in another folder than the current one."""
    workdir = tmp_path / "then/run"
    workdir.mkdir(parents=True)
    for name in ("records.csv", "records_dev.csv"):
        shutil.copy(ROOT / "tests/released" / name, workdir.parent)
    saved = json.loads((ROOT / "tests/released/format_4/stopped/config.json").read_text())
    (workdir / "config.json").write_text(json.dumps(saved | {"directory": str(workdir.parent)}))
    monkeypatch.chdir(tmp_path)
    return workdir


def test_an_older_parents_files_are_found_where_it_began_and_checked(released):
    other = write_table(Path("records.csv"), [("source", "target"), ("a", "b")])
    row_count = len((released.parent / "records.csv").read_text().splitlines()) - 1
    assert len(updating.splits_of(update_of(released))["train"]) == row_count + 1
    shutil.copy(other, released.parent)
    with pytest.raises(
        UserError, match=r"then/records\.csv.* are not those that it had.*init_from"
    ):
        updating.splits_of(update_of(released))


def test_an_older_update_that_took_its_parents_place_is_refused(released):
    change_run(released, "train", update=str(released))
    with pytest.raises(UserError, match=r"is no longer at .*init_from"):
        updating.splits_of(update_of(released))
