"""The named data sets, on made-up examples and on the real files."""

import gzip
import io
import json
import zipfile

import pytest
from support import write_table

from bison_jax import UserError, get_config
from bison_jax.config import DataConfig
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest, group_by_source
from bison_jax.tasks import dailydialog, load_splits, sharc
from bison_jax.tasks.sharc.dialogue import Dialogue


def entry(number=0, **changes):
    return {
        "utterance_id": f"u{number}",
        "question": "Q?",
        "snippet": "Rule.",
        "scenario": "Story.",
        "history": [
            {"follow_up_question": "One?", "follow_up_answer": "Yes"},
            {"followup_question": "Two?", "followup_answer": "No"},
        ],
        "evidence": [{"follow_up_question": "Secret?", "follow_up_answer": "Yes"}],
        "answer": "No",
    } | changes


def as_example(row):
    return sharc.to_dialogue(row, "").as_example(Dialogue.as_text)


def test_a_sharc_source_has_the_history_in_either_spelling_and_no_evidence():
    assert as_example(entry())[:3] == ("Q? Rule. Story. One? Yes Two? No", "No", "u0")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"a": 1}, "JSON list"),
        ([entry(), entry(snippet=None)], "entry 2: 'snippet' must be text"),
        ([entry(history=[{}])], "no key 'follow_up_question'"),
        (["text"], "expected a JSON object"),
    ],
)
def test_a_faulty_sharc_file_is_explained(tmp_path, entries, message):
    (tmp_path / "a.json").write_text(json.dumps(entries))
    with pytest.raises(UserError, match=message):
        list(sharc.read(str(tmp_path / "a.json"), ReadRequest()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_named_sets_read_alike_however_they_are_saved(tmp_path, encoding, pack):
    def read(reader, text):
        (tmp_path / "file").write_bytes(pack(text.replace("\n", "\r\n").encode(encoding)))
        return list(reader.read(str(tmp_path / "file"), ReadRequest(encoding=named)))

    named = encoding if encoding == "cp1252" else None
    assert read(dailydialog, "\nCafé ? __eou__ Sí __eou__\n\n") == [Example("Café ?", "Sí")]
    entries = [entry(1, answer="Café?"), entry(2)]
    expected = list(map(as_example, entries))
    lines = [json.dumps(row, ensure_ascii=False) for row in entries]
    for text in (
        f"[{','.join(lines)}]",
        "\n".join(lines),
        f'{{"a": {lines[0]},\n"b": {lines[1]}}}',
    ):
        assert read(sharc, text) == expected


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


def load(name, **settings):
    data = get_config(name).data
    for key, value in settings.items():
        setattr(data, key, value)
    return load_splits(data)


def test_sharc_holds_out_thirty_rules_and_tests_on_the_official_dev_file(tmp_path, monkeypatch):
    files = {
        "train": [entry(i, snippet=f"Rule {i // 2}.") for i in range(800)],
        "dev": [entry(1000)],
        "test": [entry(2000)],
    }
    members = {f"sharc1-official/json/sharc_{k}.json": json.dumps(v) for k, v in files.items()}
    (tmp_path / "sharc").mkdir()
    (tmp_path / "sharc/sharc1-official.zip").write_bytes(zipped(members))
    monkeypatch.setenv("BISON_DATA_DIR", str(tmp_path))
    data = load("sharc")
    train, dev = ({row.source for row in data[split]} for split in ("train", "dev"))
    assert (len(train), len(dev), train & dev) == (370, 30, set())
    assert [row.id for row in data["test"]] == ["u1000"]
    assert load("sharc") == data != load("sharc", seed=1)


def test_a_dev_set_that_is_the_test_set_draws_a_warning(tmp_path, caplog):
    file = write_table(tmp_path / "a.csv", [("source", "target"), ("a", "b")])
    other = write_table(tmp_path / "b.csv", [("source", "target"), ("", "c")])
    load("pairs", train=other, dev=file, test=file)
    assert caplog.messages == [
        "1 of the 1 train rows have an empty source.",
        "data.dev and data.test hold the same examples.",
    ]


def test_dailydialog_reads_alike_nested_zipped_and_extracted(tmp_path, monkeypatch):
    inner = {
        f"{name}.zip": zipped(
            {
                f"{name}/dialogues_act_{name}.txt": "1 2 1\n",
                f"{name}/dialogues_{name}.txt": f"Hi . __eou__ Who ? __eou__ {name} __eou__\n",
            }
        )
        for name in ("train", "validation", "test")
    }
    for form in ("nested", "zipped", "extracted"):
        folder = tmp_path / form / "dailydialog"
        folder.mkdir(parents=True)
        if form == "nested":
            (folder / "all.zip").write_bytes(zipped({f"x/{k}": v for k, v in inner.items()}))
        for name, content in inner.items():
            if form == "zipped":
                (folder / name).write_bytes(content)
            elif form == "extracted":
                zipfile.ZipFile(io.BytesIO(content)).extractall(folder)
        monkeypatch.setenv("BISON_DATA_DIR", str(folder.parent))
        names = {"train": "train", "dev": "validation", "test": "test"}
        assert load("dd") == {k: [Example("Hi . Who ?", name)] for k, name in names.items()}
    every_turn = load("dd", every_turn=True)
    assert every_turn["train"] == [Example("Hi .", "Who ?"), Example("Hi . Who ?", "train")]
    assert len(every_turn["test"]) == 1
    (only,) = dailydialog.read(str(tmp_path / "zipped/dailydialog/validation.zip"), ReadRequest())
    assert only.target == "validation"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"A __eou__ B __eou__\nplain text\n", "line 2: a dialogue needs two turns"),
        ("a.zip", b"not a zip", "Cannot read .*a.zip"),
        ("a.zip", zipped({"other.txt": ""}), "holds no dialogues_test.txt"),
    ],
    ids=["one turn", "damaged", "wrong archive"],
)
def test_a_faulty_dailydialog_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        list(dailydialog.read(str(tmp_path / name), ReadRequest()))


def test_the_demo_is_seeded_and_holds_out_whole_rules():
    data = load_splits(DataConfig(task="demo"))
    assert (
        data == load_splits(DataConfig(task="demo")) != load_splits(DataConfig(task="demo", seed=1))
    )
    rules = {
        split: {row.source.split("?")[1].split(".")[0] for row in rows}
        for split, rows in data.items()
    }
    assert len(rules["test"]) == 20
    assert not rules["train"] & (rules["dev"] | rules["test"])


def test_the_real_files_have_their_published_sizes(real_data):
    assert [len(rows) for rows in load("dd").values()] == [11118, 1000, 1000]
    assert len(load("dd", every_turn=True)["train"]) == 76053
    dev = list(sharc.read(sharc.locate("test"), ReadRequest()))
    assert (len(dev), sum(row.target == "Yes" for row in dev)) == (2270, 804)
    e2e = list(
        pairs.read(str(real_data / "e2e/devset.csv"), ReadRequest(source="mr", target="ref"))
    )
    assert (len(e2e), len(group_by_source(e2e))) == (4672, 547)
