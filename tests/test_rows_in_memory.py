"""What `fit` makes of the cells of a DataFrame, a Dataset or a list."""

import datasets
import numpy as np
import pandas
import pytest

from bison_jax.data import in_memory, json_files, pairs
from bison_jax.data.examples import ReadRequest

CLASSES = datasets.ClassLabel(names=["ham", "spam"])
WITH_A_GAP = pandas.DataFrame({"source": ["a", "b", "c"], "target": [7, None, 12]})


def examples(rows, **columns):
    request = ReadRequest(**columns)
    lines = in_memory.to_json_lines(rows, "pairs", request).splitlines()
    return list(pairs.to_examples(json_files.parse_lines(lines, "rows"), "rows", request))


def targets(rows, **columns):
    return [example.target for example in examples(rows, **columns)]


@pytest.mark.parametrize(
    "rows",
    [
        WITH_A_GAP,
        WITH_A_GAP.astype({"target": "category"}),
        WITH_A_GAP.to_dict("records"),
        WITH_A_GAP.to_numpy(),
        list(WITH_A_GAP.convert_dtypes().itertuples(index=False)),
        datasets.Dataset.from_pandas(WITH_A_GAP),
    ],
)
def test_whole_numbers_with_a_gap_stay_whole(rows):
    assert targets(rows) == ["7", "", "12"]


def test_they_stay_whole_when_the_gap_is_dropped_and_as_ids():
    frame = WITH_A_GAP.assign(id=[1, 2, None], features=0)
    assert targets(frame.dropna(subset="target")) == ["7", "12"]
    assert [example.id for example in examples(frame)] == [1, 2, None]


def test_other_numbers_stay_as_they_are_printed():
    assert targets(WITH_A_GAP.assign(target=np.float32([7, np.nan, 0.1]))) == ["7.0", "", "0.1"]
    assert targets(WITH_A_GAP.assign(target=[1e20, None, 1])) == ["1e+20", "", "1.0"]
    assert targets([("a", 7.0)]) == ["7.0"]


@pytest.mark.parametrize("form", [None, "numpy"])
def test_classes_have_their_names_in_lists_and_objects(form):
    features = {
        "source": datasets.Sequence(CLASSES),
        "target": datasets.Sequence(CLASSES),
        "inner": {"kind": CLASSES},
    }
    cells = {"source": [[1, -1, 0]], "target": [[0, 1]], "inner": [{"kind": 1}]}
    rows = datasets.Dataset.from_dict(cells, datasets.Features(features)).with_format(form)
    assert [row[:2] for row in examples(rows)] == [("spam ham", "ham"), ("spam ham", "spam")]
    assert targets(rows, target="inner.kind") == ["spam"]


def test_a_row_may_be_a_bare_chat():
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    assert [row[:2] for row in examples([chat])] == [("a", "b")]
