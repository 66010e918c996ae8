"""Whatever its weights, a model of records writes only what its rules allow."""

import functools
import json
import math
import random

import jax
import numpy as np
import pytest
from recording import codec_for, empty_model, encoded, typed_paths
from test_export import export_and_load, run_in_node, with_random_weights

from bison_jax import UserError
from bison_jax.data.batches import pad
from bison_jax.method.heads.record_rules import penalties
from bison_jax.method.hints.field_in_hand import FieldInHand, tags_with_run
from bison_jax.text.codes import token_of


def bill(name, amount):
    return f"I am {name}, and paid ${amount}.", f'{{"name": "{name}", "paid": {amount}}}'


@functools.cache
def bills():
    return codec_for([bill("Ann Lee", "12.55"), bill("Bo", "7"), bill("Eve", "3.10")])


@functools.partial(jax.jit, static_argnums=0)
def walk(grammar, source, target):
    """Returns the penalty of each of the target's tokens, and the tags that each slot has."""
    hint = FieldInHand(grammar)

    def step(track, code):
        (penalty,) = penalties(grammar, track, source, token_of(code)[None])
        return hint.after(track, code, source), (penalty, tags_with_run(grammar, track))

    return jax.lax.scan(step, hint.start(source), target)[1]


def walked(source, codes, codec=None):
    codec = codec or bills()
    (source,) = codec.encode_sources([source])
    padded = jax.tree.map(lambda x: x[0], pad([source.ids], 1, 32))
    costs, tags = walk(codec.grammar, padded, pad([[*codes, codec.special.sep]], 1, 16).ids[0])
    tagged = [code for code, tag in zip(source.ids, tags[len(codes)], strict=False) if tag]
    return float(costs[: len(codes) + 1].sum()), codec.forms.decode(tagged)


@pytest.mark.parametrize(
    ("source", "name", "amount", "is_allowed"),
    [
        ("Ximena paid $1249.50.", "Ximena", "1249.50", True),
        ("Ximena paid $1249.50.", "Xi", "1249.50", False),
        ("Ximena paid $1249.50.", "Ximena", "1249", False),
        ("Ximena paid $1249.50.", "Ximena", "50", False),
        ("Ximena paid €1.249,50.", "Ximena", "1.249", False),
        ("García paid 7", "García", "7", True),
        ("García paid 7", "Garcí", "7", False),
        ("Zoë paid 7", "Zo", "7", False),
        ("🐝Zoë🐝 paid 7", "Zoë", "7", True),
        ("Ximena paid $548.54.", "Ximena", "54", False),
        ("Ximena paid $1249.50.", "Olga", "1249.50", False),
        ("Ann, or Lee, paid 7", "Ann Lee", "7", False),
        ("Ann 7 paid", "Ann 7", "7", False),
        ("Ann 7 paid 7", "Ann 7", "7", True),
        ("Bo paid 7.5 and 7", "Bo", "7", True),
    ],
)
def test_a_copied_value_is_a_run_of_whole_words_that_no_other_has(source, name, amount, is_allowed):
    penalty, _ = walked(source, encoded(bills(), source, bill(name, amount)[1]))
    assert penalty == 0 if is_allowed else penalty <= -100


@pytest.mark.parametrize(
    ("written", "amount", "is_allowed"),
    [
        ("95.60", "95.6", True),
        ("1.249,50", "1.24950", False),
        ("12,50", "12.50", False),
        ("2.300,00", "2.0", False),
    ],
)
def test_a_number_leaves_the_sources_only_where_training_did(written, amount, is_allowed):
    shortened = bill("Eve", "3.10")[0], bill("Eve", "3.1")[1]
    codec = codec_for([bill("Ann Lee", "12.55"), bill("Bo", "7"), shortened])
    source = bill("Bo", written)[0]
    penalty, _ = walked(source, encoded(codec, source, bill("Bo", amount)[1]), codec)
    assert penalty == 0 if is_allowed else penalty <= -100


def test_a_key_that_every_row_has_must_be_written():
    assert walked("Bo paid 7", encoded(bills(), "Bo paid 7", {"name": "Bo"}))[0] == -100


def test_the_tags_mark_the_whole_run_and_not_an_earlier_start_of_it():
    source = "Ann met Ann Lee, who paid 7.5 or 7"
    assert walked(source, encoded(bills(), source, bill("Ann Lee", "7")[1]))[1] == "Ann Lee 7"


def order(generator):
    words = generator.sample("abcdefghijk", 5)
    record = {
        "to": words[0] if generator.random() < 0.5 else words[:2],
        "sum": generator.choice([3, -1.5, 2e30]),
        "paid": generator.choice([True, False, None]),
        "items": [{"name": word, "kind": "é/"} for word in words[2 : generator.randint(2, 4)]],
        "more": generator.choice([{}, [], {"deep": [[words[4]], []]}]),
    }
    return " ".join(words), record


ORDERS = [order(random.Random(seed)) for seed in range(40)]
ORDERS.append(("a b", ORDERS[0][1] | {"l": "b"}))
SOURCES = [source for source, _ in ORDERS[:12]] + ["a", "é 12.5 ? l", "it's k"]


@pytest.fixture(scope="module")
def model(backbone):
    """Its weights are random, but for a bias that lets it end its texts."""
    untrained = empty_model(backbone)
    pairs = [(source, json.dumps(record, indent=1)) for source, record in ORDERS]
    codec = codec_for(pairs, untrained.codec)
    model = with_random_weights(untrained.with_codec(codec.with_vocabulary(codec.always_in_head)))
    params = jax.tree.map(np.array, model.params)
    params["head"]["bias"][list(codec.field_tokens)] += 5
    params["head"]["bias"][codec.special.sep] += 3
    params["tags"]["gates"] = jax.tree.map(lambda x: x / 10, params["tags"]["gates"])
    return model.with_params(params)


@pytest.mark.parametrize(
    "controls", [{}, {"temperature": 1.5, "samples": 20}, {"beams": 3, "best": 3}], ids=str
)
def test_every_search_writes_records_of_the_keys_and_types_of_training(model, controls):
    known = set().union(*(typed_paths(record) for _, record in ORDERS))
    generations = model.generate(SOURCES, **controls)
    assert len({each.text for each in generations}) >= 4
    assert any(each.finished for each in generations)
    for each in generations:
        assert each.value == json.loads(each.text)
        assert typed_paths(each.value) <= known
        assert {"paid", "items", "more"} <= each.value.keys()
        assert "sum" in each.value or each.score < -100 or not each.finished
        assert each.score > -1e6


def test_a_target_that_the_model_has_no_fields_for_has_no_chance(model):
    (likelihood,) = model.score(["a"], [{"to": {"b": 1}}])
    assert likelihood.score == -math.inf
    with pytest.raises(UserError, match="cannot fill a template"):
        model.generate(["a"], template="a _")


def test_both_exported_programs_write_and_assemble_as_the_model_does(model, tmp_path):
    exported = export_and_load(model, tmp_path)
    wanted = [[each.text, each.finished, each.value] for each in model.generate(SOURCES)]
    assert [[x.text, x.finished, x.value] for x in exported.generate(SOURCES)] == wanted

    # Any codes give both programs the same text, whether or not the rules allow them.
    generator = random.Random(0)
    codec = model.codec
    parts = [[token] for token in codec.field_tokens[1:]]
    parts += [codec.forms.encode(text) for text in ("l", "a", "007", '-1.5e3"\n\x7f🐝')] * 3
    outputs = [sum(generator.choices(parts, k=12), []) for _ in range(300)]  # noqa: RUF017
    outputs += [encoded(codec, *row) for row in ORDERS]
    body = """const generations = await model.generate(texts[0]);
        const rows = generations.map(({ text, finished, value }) => [text, finished, value]);
        return [rows, texts[1].map((codes) => model.records.textOf(codes))];"""
    rows, texts = run_in_node(tmp_path, body, [SOURCES, outputs])
    assert rows == wanted
    assert texts == [codec.decode(codes, "") for codes in outputs]
