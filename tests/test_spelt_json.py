"""A model that spells its JSON out hands back no other output as a success."""

from dataclasses import replace

import numpy as np
import pytest

import bison_jax
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Output
from bison_jax.text import json_keys, strict_json


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ('{"a": [{"b": null}]}', None),
        ('{"a": 1.2.3}', "Expecting"),
        ('{"a": 1, "a": 1}', "stands twice"),
        ('{"a": {"c": 1}}', "the key 'c'"),
        ('{"a": NaN}', "not JSON"),
        ("7", "no object"),
    ],
)
def test_a_fault_is_named(text, fault):
    found = strict_json.fault(text, ("a", "b"))
    assert found is None if fault is None else fault in found


def keys_of(targets):
    return json_keys.keys_of(targets, np.arange(len(targets)))


def test_only_common_keys_are_kept_and_only_where_the_others_are_few():
    usual = ['{"a": 1}'] * 200
    assert keys_of([*usual, '{"secret": 1}', "broken"]) == ["a"]
    assert keys_of([f'{{"{n}": 1}}' for n in range(9)] + usual) == []
    assert keys_of(["text"] * 9 + usual) is None


def test_the_best_sound_beam_is_taken_and_else_there_is_an_error(trained, monkeypatch):
    model = bison_jax.load(trained)
    model = model.with_codec(
        replace(model.codec, statistics=replace(model.codec.statistics, json_keys=()))
    )
    texts = {0: ["[1]"], 1: ["[1", "[", "[2]", "[3]"], 2: ["[", "]"]}  # for "a", "b" and "c"

    def scripted(decoder, chunks):
        def outputs(job):
            found = model.codec.source_tokens(
                texts[job.source[1]][: decoder.request.controls.beams]
            )
            return [Output(ids, ids, ids, 1, 0.0, True) for ids in found]

        return [outputs(job) for jobs, _, _ in chunks for job in jobs]

    monkeypatch.setattr(Decoder, "run_chunks", scripted)
    found = model.generate(["a", "b", "c"])
    assert [(x.text, x.finished) for x in found] == [("[1]", True), ("[2]", True), ("", False)]
    assert "no valid JSON" in found[2].error
