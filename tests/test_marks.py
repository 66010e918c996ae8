"""With the marks of format 3, any target has tokens that read back as itself."""

from dataclasses import replace

import pytest
import small_encoders
from hypothesis import example, given
from hypothesis import strategies as st
from support import CASES, MULTILINGUAL, TEXT, TINY

import bison_jax
from bison_jax.data import pairs
from bison_jax.data.examples import ReadRequest, references
from bison_jax.training.running.preparing import starting_point


def read_text_cases():
    rows = []
    for path in sorted(CASES.glob("text/*")):
        rows.extend(pairs.read(str(path), ReadRequest()))
    return rows


ROWS = read_text_cases()


def codec_of(name, rows, **settings):
    config = bison_jax.get_config("pairs")
    config.model = replace(config.model, name=str(name), **settings)
    config.data.marks = True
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
    for ids in encoded:
        assert set(ids).isdisjoint(codec.tokenizer.special)


def test_marks_stand_only_where_the_rules_would_guess_wrong():
    codec = codec_of(TINY, ROWS)
    text = "It costs more, at Café Rouge."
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
    rows = list(pairs.read(str(real_data / path), ReadRequest("dev", *columns)))
    codec = codec_of(name, rows[::10])
    sources = [row.source for row in rows]
    encoded = codec.encode_targets(sources, references(rows))
    decoded = [codec.decode(ids, source) for ids, source in zip(encoded, sources, strict=True)]
    assert decoded == references(rows)


@pytest.mark.parametrize("keep_end", [False, True])
def test_little_more_of_a_long_source_is_tokenised_than_is_kept(keep_end):
    codec = codec_of(TINY, ROWS)
    text = " ".join(map(str, range(30_000)))
    visible = slice(-512, None) if keep_end else slice(512)
    settings = replace(codec.settings, keep_source="end" if keep_end else "start")
    part = replace(codec, settings=settings).clipped(text)
    whole, clipped = codec.tokenizer.encode([text, part])
    assert clipped[visible] == whole[visible]
    assert len(part) < 10_000
