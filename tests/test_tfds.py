"""TensorFlow Datasets, from builders that make their data here. No socket may be opened."""

import socket
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from support import write_table

import bison_jax
from bison_jax import UserError, formats
from bison_jax.data.examples import Example
from bison_jax.tasks import load_splits


class LocalMail(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        text = tfds.features.Text()
        features = {"mail": {"subject": text, "body": text}, "reply": text, "id": text}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(20), "validation": self._generate_examples(4)}

    def _generate_examples(self, count):
        for number in range(count):
            mail = {"subject": "a", "body": "é" + " b" * number}
            yield number, {"mail": mail, "reply": "c", "id": str(number)}


class LabelledMail(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        kind = tfds.features.ClassLabel(names=["ham", "spam"])
        features = {"body": tfds.features.Text(), "judged": {"kind": kind}, "mood": np.int64}
        features["kinds"] = tfds.features.Sequence(kind)
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        kinds = {"train": [0, 1, -1], "validation": [1], "test": [-1]}
        return {split: self._generate_examples(each) for split, each in kinds.items()}

    def _generate_examples(self, kinds):
        for kind in kinds:
            yield str(kind), {"body": "a", "judged": {"kind": kind}, "mood": kind, "kinds": [0, 1]}


class ZippedMail(LocalMail):
    archive = None

    def _split_generators(self, dl_manager):
        assert (dl_manager.extract(self.archive) / "a.txt").exists()
        return super()._split_generators(dl_manager)


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setattr("tensorflow_datasets.core.utils.gcs_utils._is_gcs_disabled", True)
    for owner, name in ((socket.socket, "connect"), (socket, "getaddrinfo")):
        monkeypatch.setattr(owner, name, lambda *arguments: pytest.fail("reached for the network"))


@pytest.fixture
def config(config):
    data = config.data
    data.task, data.name, data.source, data.target = "tfds", "local_mail", "mail/body", "reply"
    data.train = data.dev = data.test = None
    return config


def test_a_builders_splits_and_fields_train_a_model(config, tmp_path):
    config.data.source, config.train.steps = "mail/subject,mail/body", 2
    data = load_splits(config.data)
    assert {split: len(rows) for split, rows in data.items()} == {"train": 20, "dev": 4}
    assert Example("a é b", "c", "1") in data["train"]
    assert bison_jax.train_and_evaluate(config, tmp_path / "run")["dev"]["examples"] == 4
    assert "tensorflow" not in sys.modules

    config.data.name = tmp_path / "tfds/local_mail/1.0.0"
    config.data.train, config.data.test = "train[:75%]", "train[75%:]"
    assert load_splits(config.data)["test"] == data["train"][15:]


def test_the_class_minus_one_is_no_target_and_an_earlier_run_keeps_its_rows(config):
    def targets(began_in_format=formats.VERSION):
        splits = load_splits(config.data, formats.row_rules(began_in_format))
        return {split: sorted(row.target for row in rows) for split, rows in splits.items()}

    config.data.name, config.data.source = "labelled_mail", "body"
    config.data.target, numbers = "mood", {"train": ["-1", "0", "1"], "dev": ["1"], "test": ["-1"]}
    assert targets() == numbers
    config.data.target = "judged/kind"
    assert targets() == {"train": ["0", "1"], "dev": ["1"]}
    assert targets(3) == numbers
    config.data.test = "test"
    assert targets()["test"] == [""]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("name", None, "data.name is not set"),
        ("dev", "development", "did not give local_mail: .*development"),
        ("source", "body", "no column 'body'. Found: .*'mail/body'"),
    ],
)
def test_a_wrong_name_is_explained(config, key, value, message):
    setattr(config.data, key, value)
    with pytest.raises(UserError, match=message):
        load_splits(config.data)


def test_a_set_that_was_prepared_for_tensorflow_names_the_cure(config, tmp_path):
    load_splits(config.data)
    config.data.name = tmp_path / "tfds/local_mail/1.0.0"
    info = config.data.name + "/dataset_info.json"
    Path(info).write_text(Path(info).read_text().replace("parquet", "tfrecord"))
    with pytest.raises(UserError, match=r"prepared as TFRecord.*TFDS_DATA_DIR"):
        load_splits(config.data)


def test_a_set_that_comes_as_an_archive_names_the_extra(config, tmp_path):
    config.data.name, ZippedMail.archive = "zipped_mail", tmp_path / "mail.zip"
    with zipfile.ZipFile(ZippedMail.archive, "w") as archive:
        archive.writestr("a.txt", "a")
    with pytest.raises(UserError, match="its tensorflow extra"):
        load_splits(config.data)


def test_the_shipped_config_fits_the_catalogues_builder(tmp_path, monkeypatch):
    file = write_table(tmp_path / "a.csv", [("mr", "ref"), ("name[Hive], food[honey]", "Sweet.")])
    monkeypatch.setattr(
        tfds.download.DownloadManager,
        "download_and_extract",
        lambda _, urls: dict.fromkeys(urls, file),
    )
    data = load_splits(bison_jax.get_config("e2e_cleaned").data)
    assert list(data.values()) == 3 * [[Example("name Hive food honey", "Sweet.")]]
