import dataclasses
import json

import numpy as np
import pytest
from matplotlib.text import Text
from support import ENCODER, SPECIAL, random_params, write_table

import bison_jax
from bison_jax import Generation, UserError
from bison_jax.inference.analysis import analysis, figures
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.models import masked_lm
from bison_jax.models.layers import Tokens

GENERATION = Generation("a b c", "", [4, 5, 6], [0, 1, 2], False)


def weights_of(paper, params, layer, **changes):
    model = bison_jax.load(paper).with_params(params)
    model = dataclasses.replace(model, network=dataclasses.replace(model.network, **changes))
    weights = model.probe.attention(GENERATION, layer)
    return np.concatenate([weights[..., :-5].sum(axis=2, keepdims=True), weights[..., -5:]], axis=2)


def test_uniform_attention_splits_by_the_sizes_of_the_parts(paper):
    params = random_params(0.3)
    for leaf in params["layer_1"]["attention"]["query"].values():
        leaf *= 0
    # Five source tokens and five slots; four steps, with one to four slots in the past.
    np.testing.assert_allclose(
        analysis.by_part(weights_of(paper, params, 1)), [[0.5, 0.25, 0.25]] * 2, rtol=1e-5
    )
    in_blocks = weights_of(paper, params, 1, layout=BlockLayout(2))
    np.testing.assert_allclose(in_blocks[0, 0], np.array([5, 1, 1, 0, 0, 0]) / 7, rtol=1e-5)
    np.testing.assert_allclose(in_blocks[2, 0], np.array([5, 1, 1, 1, 1, 0]) / 9, rtol=1e-5)


@pytest.mark.parametrize("layer", [0, 1])
def test_a_step_is_that_of_the_plain_sequence(paper, layer):
    params = random_params(0.3)
    ids = np.array([[SPECIAL.cls, 0, 1, 2, SPECIAL.sep, 4, 5, *[SPECIAL.mask] * 3]])
    places = np.arange(10)[None]
    tokens = Tokens(ids, places, np.int32(places > 4), np.ones((1, 1, 10), bool))
    expected = masked_lm.attention_weights(ENCODER, params, tokens, read=places, layer=layer)[
        0, :, 7
    ]
    third_step = weights_of(paper, params, layer)[2]
    np.testing.assert_allclose(third_step[:, 1:], expected[:, 5:], atol=1e-5)
    np.testing.assert_allclose(third_step.sum(axis=1), 1, atol=1e-5)


def test_the_command_writes_numbers_and_pictures(paper, tmp_path, command):
    rows = write_table(tmp_path / "a.csv", [["source"], ["a b c"], [r"$a^^ \b$ d"]])
    words = ["analyze", "--model", paper, "--input", rows, "--output", tmp_path / "out"]
    status, output, _ = command(*words, "--examples", 2, "--head", 1, "--format", "pdf")
    numbers = json.loads((tmp_path / "out/attention.json").read_text())
    assert (status, f"{numbers['source']['mean']:.2f}" in output) == (0, True)
    assert sum(numbers[part]["mean"] for part in analysis.PARTS) == pytest.approx(100, abs=0.02)
    assert [(row["example"], row["layer"], row["head"]) for row in numbers["heat_maps"]] == [
        (2, 2, 1)
    ]
    pictures = {path.name: path.read_bytes()[:4] for path in (tmp_path / "out").glob("*.pdf")}
    assert pictures == dict.fromkeys(["heads.pdf", "heat_map_2.pdf", "orders_2.pdf"], b"%PDF")
    for flag, message in (
        ("--head", "no head 3"),
        ("--layer", "no layer 3"),
        ("--examples", "1 to 2"),
    ):
        status, _, errors = command(*words, flag, 3)
        assert (status, message in errors) == (2, True)
    with pytest.raises(UserError, match="nothing to analyse"):
        bison_jax.load(paper).analyze([])


def test_a_dollar_stays_a_dollar():
    generation = Generation("$1 to $2", "", [1], [0], False, ["$x$"])
    for figure in (
        figures.orders({"one": generation}),
        figures.heat_map(np.ones((1, 3)), ["$x$"], "$1 to $2", ""),
    ):
        assert figure._repr_png_().startswith(b"\x89PNG")
        texts = [text for text in figure.findobj(Text) if "$" in text.get_text()]
        assert {text.get_text() for text in texts} == {"$1 to $2", "$x$"}
        assert not any(text.get_parse_math() for text in texts)
