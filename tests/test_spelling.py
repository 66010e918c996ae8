"""The rules of spelling make the tokens of the real uncased vocabulary readable."""

import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st

from bison_jax.codec.spelled import SpelledCodec
from bison_jax.codec.spelled.detokenize import detokenize
from bison_jax.codec.spelled.spelling import Spelling
from bison_jax.data import pairs
from bison_jax.data.examples import Example, ReadRequest
from bison_jax.models import hub
from bison_jax.text import fit
from bison_jax.text.privacy import MIN_SOURCES_TO_SAVE
from bison_jax.text.tokenizer import Tokenizer, basic_tokens


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(hub.local_folder("google/bert_uncased_L-2_H-128_A-2", with_weights=False))


def learn_spelling(tokenizer, rows):
    codec = SpelledCodec(None, tokenizer, positions=512, size=tokenizer.size)
    return codec.fit(rows).spelling


def round_trip(tokenizer, text, source="", taught=()):
    """Encodes and decodes a text, with the spelling of the `taught` sources and targets."""
    rows = [Example(*pair) for pair in taught] * MIN_SOURCES_TO_SAVE
    spelling = learn_spelling(tokenizer, rows) if rows else Spelling()
    (ids,) = tokenizer.encode([text])
    return detokenize(tokenizer, ids, spelling, source)


def test_names_and_spacing_come_from_the_source_and_capitals_from_the_targets(tokenizer):
    text = "It's near Café Rouge, £20-25."
    source = "near[Café Rouge], price[£20-25]"
    assert round_trip(tokenizer, text, source, [("", "Go on. Then stop.")]) == text
    assert round_trip(tokenizer, text) == "it's near cafe rouge, £20-25."


def test_the_targets_teach_spellings_in_their_context(tokenizer):
    taught = [
        ("", "Meet at The Mill by the river , with an iPhone e.g. mine ."),
        ("", "See the sea ."),
    ]
    text = "An iPhone , e.g. mine at The Mill by the sea ."
    assert round_trip(tokenizer, text, taught=taught) == text


def test_no_word_is_saved_that_fewer_than_three_targets_hold(tokenizer):
    secret = "My card 4929123456781234, yes 4929123456781234. Mail Quorvex@post.example"
    rows = [Example("", text) for text in (secret, secret, "My card is lost.")]
    saved = str(learn_spelling(tokenizer, rows)).lower()
    assert "card" in saved
    assert "4929" not in saved
    assert "quorvex" not in saved


def test_a_source_is_not_copied_where_the_targets_never_do(tokenizer):
    taught = [("WE SELL BEES", "they sell bees")]
    assert round_trip(tokenizer, "sell honey", "WE SELL HONEY", taught) == "sell honey"


def test_the_capital_of_a_sources_sentence_is_copied_only_for_names(tokenizer):
    taught = [("", "Do please call.")]
    text = "Ask Zoë to please call."
    assert round_trip(tokenizer, text, "Please help. Zoë knows.", taught) == text


@given(text=st.text("aé B1.,-'\"£$ß中!", max_size=20), source=st.text("aÉ b.-", max_size=10))
def test_restoring_never_changes_the_tokens_that_are_scored(tokenizer, text, source):
    restored = round_trip(tokenizer, text, source, [(source, "A.b - 1 £ 1"), ("", text)])
    assert basic_tokens([restored]) == basic_tokens([text])


def test_e2e_references_come_back_readable(tokenizer, real_data):
    request = ReadRequest(source="mr", target="ref")
    train = list(pairs.read(str(real_data / "e2e/trainset.csv"), request))
    dev = list(pairs.read(str(real_data / "e2e/devset.csv"), request))
    spelling = learn_spelling(tokenizer, train)
    golds = [row.target for row in dev]
    restored = [
        detokenize(tokenizer, ids, spelling, row.source)
        for ids, row in zip(tokenizer.encode(golds), dev, strict=True)
    ]
    exact_count = sum(text == gold for text, gold in zip(restored, golds, strict=True))
    score = sacrebleu.corpus_bleu(restored, [golds]).score
    print(f"restored exactly: {exact_count / len(golds):.1%}; sacrebleu {score:.1f}")
    assert score >= 90
    assert not fit.complaint(tokenizer, golds)


@pytest.mark.parametrize(
    ("text", "fault", "better"),
    [
        (
            "Die Bücher gehören meiner Schwester, und sie möchte sie zurück.",
            "lose accents",
            "/xlm-roberta",
        ),
        ("Wir fahren morgen mit dem Zug nach Hause.", "a word takes", "/xlm-roberta"),
        ("so good 🐝 🍯", "unknown", "/roberta-base"),
    ],
)
def test_text_that_does_not_survive_names_a_better_backbone(tokenizer, text, fault, better):
    complaint = fit.complaint(tokenizer, [text])
    assert fault in complaint
    assert better in complaint
