"""With data.exact_text, any target has tokens that read back as itself."""

import json
from dataclasses import replace

import pytest
import small_encoders
from hypothesis import example, given
from hypothesis import strategies as st
from support import CASES

import bison_jax
from bison_jax.data import pairs
from bison_jax.data.examples import Request, references
from bison_jax.training.preparing import starting_point

TINY = "google/bert_uncased_L-2_H-128_A-2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ROWS = [row for x in sorted(CASES.glob("text/*")) for row in pairs.read(str(x), Request())]
PARTS = [
    *"ab É é\t\n\r'\".-£中🐝\u200c\u0301\u00a0",
    "[SEP]",
    "<unk>",
    "</s>",
    "##s",
    "iPhone",
    "  ",
]
TEXT = st.text(max_size=20) | st.lists(st.sampled_from(PARTS), max_size=10).map("".join)


def codec_of(name, rows, **settings):
    config = bison_jax.get_config("pairs")
    config.model = replace(config.model, name=str(name), **settings)
    return starting_point(config).model.codec.fit(rows)


@pytest.fixture(scope="module", params=[TINY, "no pointer", MULTILINGUAL, *small_encoders.FAMILIES])
def codec(request, tmp_path_factory):
    if request.param in small_encoders.FAMILIES:
        folder = small_encoders.write_encoder(request.param, tmp_path_factory.mktemp("encoder"))
        return codec_of(folder, ROWS)
    if request.param == "no pointer":
        return codec_of(TINY, ROWS, pointer=False)
    return codec_of(request.param, ROWS)


@given(source=TEXT, targets=st.lists(TEXT, min_size=8, max_size=8))
@example(source="", targets=references(ROWS))
def test_any_text_comes_back(codec, source, targets):
    targets = [*targets, source, source + targets[0], targets[0] + source]
    encoded = codec.encode_targets([source] * len(targets), targets)
    assert [codec.decode(ids, source) for ids in encoded] == targets
    assert not {token for ids in encoded for token in ids} & set(codec.tokenizer.special)


def test_marks_stand_only_where_the_rules_would_guess_wrong():
    codec, text = codec_of(TINY, ROWS), "It costs more, at Café Rouge."
    assert codec.encode_targets(["near Café Rouge"], [text]) == codec.tokenizer.encode([text])
    labels = codec.tokenizer.labels(*codec.encode_targets([""], ["Go\nNOW"]))
    assert labels == ["go", "[line]", "[upper]", "now"]


@pytest.mark.parametrize(
    ("name", "path", "columns"),
    [
        (TINY, "e2e/devset.csv", ("mr", "ref")),
        (MULTILINGUAL, "vilexnorm/dev.csv", ("original", "normalized")),
    ],
)
def test_real_targets_come_back(name, path, columns, real_data):
    rows = list(pairs.read(str(real_data / path), Request("dev", *columns)))
    codec, sources = codec_of(name, rows[::10]), [row.source for row in rows]
    encoded = codec.encode_targets(sources, references(rows))
    assert list(map(codec.decode, encoded, sources)) == references(rows)


def test_a_model_writes_back_what_it_has_learnt_by_heart(tmp_path):
    config, file = bison_jax.get_config("pairs"), tmp_path / "pairs.json"
    file.write_text(json.dumps([row._asdict() for row in ROWS]))
    config.model.name, config.model.layers, config.data.train = TINY, 1, file
    config.data.eval_limit, config.train.steps, config.train.batch_size = 0, 150, len(ROWS)
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    generations = bison_jax.load(tmp_path / "run").generate([row.source for row in ROWS])
    assert [generation.text for generation in generations] == references(ROWS)


@pytest.mark.parametrize("keep_end", [False, True])
def test_little_more_of_a_long_source_is_tokenised_than_is_kept(keep_end):
    codec, text = codec_of(TINY, ROWS), " ".join(map(str, range(30_000)))
    kept = slice(-512, None) if keep_end else slice(512)
    part = codec.tokenizer.clipped(text, 512, keep_end)
    whole, clipped = codec.tokenizer.encode([text, part])
    assert clipped[kept] == whole[kept] and len(part) < 10_000
