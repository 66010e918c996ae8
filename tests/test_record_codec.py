"""A record becomes fields and comes back as it was. Nothing is trained."""

import json
import random

import pytest
from etils import epath
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import codec_for, empty_model, encoded, typed_paths
from support import TEXT

from bison_jax import UserError
from bison_jax.records import assembling
from bison_jax.records.schema import KEY, NUMBER, Entry

KEYS = st.sampled_from(["a", "b", "7", "", "é.x", '"', "a/b"]) | TEXT
SCALARS = st.none() | st.booleans() | st.integers() | TEXT | st.floats(-1e30, 1e30)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3)
)
RECORDS = st.lists(VALUES, max_size=3) | st.dictionaries(KEYS, VALUES, max_size=4)
STYLES = st.sampled_from(
    [
        {},
        {"ensure_ascii": False},
        {"separators": (",", ":")},
        {"indent": 2, "ensure_ascii": False},
        {"indent": "\t"},
    ]
)


def labels(codec, source, target):
    return " ".join(codec.tokenizer.labels(encoded(codec, source, target)))


@settings(max_examples=150)
@given(st.lists(RECORDS, min_size=1, max_size=3), STYLES, st.sampled_from([1, 3]), st.randoms())
def test_any_records_come_back_as_they_were_and_the_grammar_allows_them(
    records, style, copies, generator
):
    pairs = []
    for record in records * copies:  # With three copies the keys have tokens, and else are spelt.
        words = json.dumps(record, ensure_ascii=False).split('"')
        pairs.append((" ".join(generator.sample(words, len(words))), json.dumps(record, **style)))
    codec = codec_for(pairs)
    structure = codec.grammar.structure
    for source, target in pairs:
        codes = encoded(codec, source, target)
        assert codec.decode(codes, source) == target
        blocked = structure.blocked_at_first
        for index in [code - codec.field_tokens[0] for code in codes if code in codec.field_tokens]:
            assert not blocked[index]
            blocked = blocked & ~structure.frees[index] | structure.blocks[index]
        assert blocked[structure.is_required].all()


@settings(max_examples=100)
@given(st.lists(RECORDS, min_size=1, max_size=3), st.randoms())
def test_whatever_the_grammar_allows_has_only_the_keys_and_types_of_training(records, generator):
    codec = codec_for([("", record) for record in records * 3])
    structure = codec.grammar.structure
    blocked = structure.blocked_at_first
    entries = []
    while len(entries) < 12 and not blocked.all():
        index = generator.choice([index for index, x in enumerate(blocked) if not x])
        field = codec.schema.fields[index]
        entries.append(Entry(field, f"12345{len(entries)}" if field.kind == NUMBER else "x"))
        blocked = blocked & ~structure.frees[index] | structure.blocks[index]
    text = assembling.record_text(entries, codec.schema)
    assert typed_paths(json.loads(text)) <= set().union(*map(typed_paths, records))
    assert all(entry.text in text for entry in entries if entry.field.kind == NUMBER)


def test_a_number_keeps_its_spelling_and_a_slash_its_escape():
    targets = ['{"n": 1.50, "at": "a\\/b"}', '{"n": -0, "at": "c"}', '{"n": 2E+3, "at": "\\\\"}']
    codec = codec_for([("", target) for target in targets])
    assert [codec.decode(encoded(codec, "", target), "") for target in targets] == targets


def trip(number):
    name = ["ann", "bob", "eve"][number % 3]
    record = {"name": name, "kind": "trip", "seats": number, "note": None}
    return f"{number} seats for {name}", record


def test_fields_stand_as_in_the_source_with_labels_first_and_without_what_is_empty():
    codec = codec_for(map(trip, range(12)))
    assert labels(codec, *trip(7)) == '<kind="trip"> <seats:number> 7 <name> bob'
    assert codec.decode(encoded(codec, *trip(7)), "") == json.dumps(trip(7)[1])


def test_one_value_and_several_share_a_field_and_a_members_label_follows_its_text():
    rows = [("x y", {"to": "x"})] * 2 + [("x y", {"to": ["x", "y"]})]
    assert labels(codec_for(rows), *rows[2]) == "<to> x <to> y"
    row = ("ann", [{"type": "PER", "text": "ann"}])
    assert labels(codec_for([row] * 4), *row) == '<[]:object> <[].text> ann <[].type="PER">'


def test_a_rare_key_or_label_is_spelt_and_not_saved(tmp_path):
    source, record = trip(1)
    rare = (source, {"name": "bob", "kind": "zebra", "walrus": "x", "seats": 1, "note": None})
    codec = codec_for([*map(trip, range(12)), rare, rare])
    assert codec.decode(encoded(codec, *rare), "") == json.dumps(rare[1])
    codec.save(epath.Path(tmp_path))
    saved = (tmp_path / "records.json").read_text()
    assert "trip" in saved and "zebra" not in saved and "walrus" not in saved

    # A key that training never showed can be spelt too, but is then left out.
    assert json.loads(codec.decode(encoded(codec, source, record | {"seal": "x"}), "")) == record


def test_keys_that_come_from_the_sources_may_be_any():
    words = ["".join(random.Random(n).choices("abcdefgh", k=6)) for n in range(12)]
    codec = codec_for([(f"2 {word}", {word: 2}) for word in words])
    assert codec.decode(encoded(codec, "3 pears", {"pears": 3}), "") == '{"pears": 3}'
    assert [
        x.is_tagged
        for x, y in zip(codec.copying, codec.schema.fields, strict=True)
        if y.kind == KEY
    ] == [True]


def test_a_child_keeps_its_parents_tokens_but_need_not_write_its_keys():
    parent = codec_for(map(trip, range(12)))
    row = ("oslo", {"city": "oslo"})
    child = codec_for([row] * 3, parent)
    assert child.schema.fields[: len(parent.schema.fields)] == parent.schema.fields
    assert child.decode(encoded(child, *row), "") == '{"city": "oslo"}'
    assert child.grammar.structure.is_required.sum() == 1


def test_plain_text_can_be_written_only_where_several_rows_have_it():
    for count in (2, 3):
        codec = codec_for([*map(trip, range(12)), *[("hi", "I cannot.")] * count])
        assert codec.decode(encoded(codec, "hi", "I cannot."), "") == "I cannot."
        assert codec.grammar.structure.blocked_at_first[0] == (count == 2)


@pytest.mark.parametrize("text", ["{}", '{"schema": {}, "copying": []}', '{"copying": [7]}'])
def test_a_damaged_file_is_refused(text, tmp_path):
    (tmp_path / "records.json").write_text(text)
    with pytest.raises(UserError, match=r"records\.json is damaged"):
        empty_model().codec.restored(epath.Path(tmp_path))
