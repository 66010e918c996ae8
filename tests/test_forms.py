"""With forms, any text has codes that read back as itself, and a model can write them."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
import small_encoders
from hypothesis import example, given
from hypothesis import strategies as st
from support import CASES, MULTILINGUAL, TEXT, TINY

import bison_jax
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest, references
from bison_jax.text.codes import CAPITAL, GLUED, UPPER, form_of, token_of
from bison_jax.training.judging.scorer import dev_loss
from bison_jax.training.running import vocabulary
from bison_jax.training.running.preparing import starting_point

ROWS = [row for x in sorted(CASES.glob("text/*")) for row in pairs.read(str(x), ReadRequest())]
SOURCES = [row.source for row in ROWS]


def codec_of(name):
    config = bison_jax.Config()
    config.model.name, config.data.max_source_length = name, 32
    return starting_point(config).model.codec


@pytest.fixture(
    scope="module",
    params=[TINY, MULTILINGUAL, "distilbert/distilroberta-base", *small_encoders.FAMILIES],
)
def codec(request, tmp_path_factory):
    if request.param in small_encoders.FAMILIES:
        return codec_of(small_encoders.write_encoder(request.param, tmp_path_factory.mktemp("x")))
    return codec_of(request.param)


@given(texts=st.lists(TEXT, min_size=20, max_size=20))
@example(texts=[*references(ROWS), "x" * 300, "ΟΔΟΣ ǅ ß İı ﬁ ▁a Ġa ##s", " ", "  a \r\n"])
def test_any_text_comes_back_without_its_source(codec, texts):
    encoded = codec.source_tokens(texts)
    assert encoded == codec.encode_targets([""] * len(texts), texts)
    assert [codec.decode(codes, "") for codes in encoded] == texts
    tokens = {token_of(code) for codes in encoded for code in codes}
    assert not tokens & {*codec.banned, *codec.special}
    # Where the head has only bytes, they spell the same.
    cut = codec.with_vocabulary(codec.always_in_head)
    spelt = cut.encode_targets([""] * len(texts), texts)
    assert [cut.decode(codes, "") for codes in spelt] == texts
    assert not any(cut.unwritable([], codes) for codes in spelt)


@given(text=TEXT)
def test_tokens_are_located_in_the_text_in_order(codec, text):
    located = codec.located_tokens(text)
    assert [code for code, _, _ in located] == codec.source_tokens([text])[0]
    covered = {i for _, start, end in located for i in range(start, end)}
    assert {i for i, letter in enumerate(text) if letter != " "} <= covered <= {*range(len(text))}


def test_a_word_has_the_same_tokens_wherever_it_stands(codec):
    (alone,) = (list(map(token_of, codes)) for codes in codec.source_tokens(["Tanaka"]))
    for codes in codec.source_tokens(['"Tanaka",', "a\nTanaka", "a Tanaka."]):
        assert f"{alone}"[1:-1] in f"{list(map(token_of, codes))}"


def test_so_has_a_number(codec):
    alone, *others = (
        list(map(token_of, x)) for x in codec.source_tokens(["868", "€868", "x868kg"])
    )
    assert all(f"{alone}"[1:-1] in f"{tokens}" for tokens in others)


def test_case_and_spacing_are_forms_and_other_white_space_is_bytes():
    codec = codec_of(TINY)
    (codes,) = codec.source_tokens(["Go,\n  NOW iPhone"])
    assert codec.tokenizer.labels(codes) == ["go", ",", "[line]", "[space]", "now", "i", "phone"]
    assert list(map(form_of, codes)) == [CAPITAL, GLUED, GLUED, GLUED, UPPER, 0, GLUED + CAPITAL]


@pytest.mark.parametrize(
    ("name", "path", "columns"),
    [
        (TINY, "e2e/devset.csv", ("mr", "ref")),
        (MULTILINGUAL, "vilexnorm/dev.csv", ("original", "normalized")),
    ],
)
def test_real_text_takes_about_as_many_codes_as_plain_tokens(name, path, columns, real_data):
    texts = references(list(pairs.read(str(real_data / path), ReadRequest("dev", *columns))))
    codec = codec_of(name)
    encoded = codec.source_tokens(texts)
    assert [codec.decode(codes, "") for codes in encoded] == texts
    assert sum(map(len, encoded)) < 1.08 * sum(map(len, codec.tokenizer.encode(texts)))


@pytest.fixture(scope="module")
def by_heart(tmp_path_factory):
    config, folder = bison_jax.Config(), tmp_path_factory.mktemp("by_heart")
    (folder / "pairs.json").write_text(json.dumps([row._asdict() for row in ROWS]))
    config.model.name, config.model.layers, config.data.train = TINY, 1, folder / "pairs.json"
    config.data.eval_limit, config.train.steps, config.train.batch_size = 0, 150, len(ROWS)
    with pytest.MonkeyPatch.context() as patch:  # A whole head is slow. The rest is then in bytes.
        patch.setattr(vocabulary, "_LARGEST_GROWTH", 2**12)
        bison_jax.train_and_evaluate(config, folder / "run")
    return bison_jax.load(folder / "run")


@pytest.mark.parametrize("controls", [{}, {"drafts": 3}, {"beams": 3}, {"temperature": 0.05}])
def test_every_search_writes_what_was_learnt_by_heart(by_heart, controls):
    generations = by_heart.generate(SOURCES, **controls)
    assert [each.text for each in generations] == references(ROWS)
    assert all(each.finished and max(each.token_ids) < by_heart.codec.size for each in generations)
    scores = [each.score for each in by_heart.score(SOURCES, references(ROWS))]
    np.testing.assert_allclose(scores, [each.score for each in generations], atol=1e-3)


def test_the_score_counts_case_and_spacing(by_heart):
    right, *wrong = by_heart.score(["write two cells"] * 3, ["a\tb", "A\tb", "a\t b"])
    assert all(right.score > each.score + 1 > -100 for each in wrong)


def test_a_template_keeps_its_own_forms_and_ids_get_the_models(by_heart):
    (whole,) = by_heart.generate(["write two lines"])
    (filled,) = by_heart.generate(["write two lines"], template="Dear tenant,\nThe RENT _ _")
    assert filled.text.startswith("Dear tenant,\nThe RENT") and filled.order[-3:] == [-1, 0, 1]
    slots = [*whole.token_ids[:-1], None]
    assert by_heart.generate(["write two lines"], template=slots)[0].text == whole.text
    (logits,) = by_heart.logits(["write two lines"], [whole.token_ids])
    assert logits.argmax(axis=1).tolist() == whole.token_ids


def test_forms_are_sampled_too(by_heart):
    hot = by_heart.generate(["write two cells"], temperature=50, top_k=4, samples=16, max_length=1)
    assert len({each.text for each in hot}) > len({str(each.token_ids) for each in hot})


def test_an_id_past_the_tokenisers_is_never_written():
    codec = codec_of(TINY)
    padded = replace(codec, tokenizer=codec.tokenizer.with_marks(30528), size=30528 + 260)
    assert set(range(30522, 30528)) < set(padded.banned)


@pytest.mark.parametrize("family", ["modernbert", "electra"])
def test_one_stream_trains_on_what_its_cache_sees(family, tmp_path):
    config = bison_jax.Config()
    config.model.name = small_encoders.write_encoder(family, tmp_path)
    config.data.max_source_length = config.data.max_target_length = 24
    model, random = starting_point(config).model, np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: np.float32(random.normal(0, 0.3, x.shape)), model.network.shapes
    )
    rows = [Example("a B\nc c d", "A b\tc é d a b c a"), Example("d", "d, d")]
    params["head"]["bias"][list(model.codec.banned)] = -99  # as generation has them
    model = model.with_params(params)
    scored = model.score([row.source for row in rows], references(rows))
    mean = -sum(each.score for each in scored) / sum(len(each.tokens) + 1 for each in scored)
    assert dev_loss(model, config.placeholders, [rows])["loss"] == pytest.approx(mean, abs=1e-3)
