"""What a researcher can try without changing the package."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import ROOT, SPECIAL, logged, scripted, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.decoding.searches.uncover import MAX_STEPS_PER_SLOT

SOURCES = ["a b c", "b b a d c", "c a a"]


@pytest.fixture(scope="module")
def model(paper):
    return bison_jax.load(paper)


def test_logits_are_those_that_generation_saw(model):
    for generation in model.generate(SOURCES, min_length=3):
        ids = generation.token_ids
        slots = [[*ids[:slot], None] for slot in range(len(ids))]
        found = model.logits([generation.source] * len(ids), slots)
        assert [len(each) for each in found] == [1 + slot for slot in range(len(ids))]
        for logits, token, expected in zip(found, ids, generation.log_probs, strict=True):
            logits = logits[-1].copy()
            logits[[SPECIAL.mask, SPECIAL.cls, SPECIAL.pad, 13]] = -np.inf
            assert jax.nn.log_softmax(logits)[token] == pytest.approx(expected, abs=1e-4)
    before, after = model.logits(2 * ["a b"], [[None, None], [None, 3]])
    assert np.abs(before[0] - after[0]).max() > 1e-4  # A slot sees the future.
    for slots in ([[99]], [[0] * 6], [None], [["a"]], [[0], [0]]):
        with pytest.raises(UserError):
            model.logits(["a"], slots)


def test_each_row_may_have_its_own_template_as_text_or_ids(model, paper, command, tmp_path):
    templates = ["_ c", [3, None, None, 1], "d d _"]
    together = model.generate(SOURCES, template=templates)
    pairs = zip(SOURCES, templates, strict=True)
    assert together == [model.generate([source], template=each)[0] for source, each in pairs]
    assert [each.order for each in together] == [[0, -1], [-1, 0, 1, -1], [-1, -1, 0]]
    assert together[1].token_ids[::3] == [3, 1]
    assert model.generate(SOURCES[:1], template=[None, 2]) == together[:1]
    for wrong in (templates[:2], [*templates, "a"], [SPECIAL.sep], [1.5]):
        with pytest.raises(UserError):
            model.generate(SOURCES, template=wrong)
    rows = [("source", "form"), (SOURCES[0], templates[0]), (SOURCES[2], templates[2])]
    words = ["--input", write_table(tmp_path / "a.csv", rows), "--template_column", "form"]
    lines = command("generate", "--model", paper, *words)[1].splitlines()
    assert [json.loads(line)["output"] for line in lines] == [x.text for x in together[::2]]


def table(*tokens):
    """Logits that favour each slot's token, the later ones less."""
    return np.eye(17, dtype=np.float32)[list(tokens)] * np.linspace(9, 5, len(tokens))[:, None]


def test_a_strategy_may_take_the_step_and_one_with_a_default_of_its_own_does_not():
    def from_the_middle(log_probs, covered, step):
        return jnp.arange(3) == (1 + step) % 3

    def with_a_default(log_probs, covered, step=2):
        return jnp.arange(3) == step

    orders = [scripted([table(0, 1, 2)], x).order[0] for x in (from_the_middle, with_a_default)]
    assert np.array(orders).tolist() == [[2, 0, 1], [1, 2, 0]]


def test_covering_again_ends_within_its_bound_and_a_covered_end_frees_later_slots():
    class Restless:
        def __call__(self, log_probs, covered):
            return covered

        def cover(self, log_probs, written, step):
            return written

    found = scripted([table(0, SPECIAL.sep, 2, 3)], Restless())
    assert (found.steps[0], found.length[0]) == (4 * MAX_STEPS_PER_SLOT + 1, 1)
    in_blocks = scripted([table(0, 1, 2, 3)], Restless(), block_size=2)
    assert in_blocks.order[0].tolist() == 2 * [2 * MAX_STEPS_PER_SLOT] + 2 * [
        4 * MAX_STEPS_PER_SLOT + 1
    ]


def test_the_mask_predict_example_writes_the_least_sure_tokens_last(paper, command, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    found = scripted([table(*range(8))], "mask_predict:four_rounds")
    assert found.order[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3]
    words = ["--text", "a b c", "--strategy", "mask_predict:four_rounds", "--template", "_ _ d _ _"]
    row = json.loads(command("generate", "--model", paper, *words)[1])
    assert (row["token_ids"][2], row["order"][2], max(row["order"])) == (3, -1, 3)


def test_a_function_of_ones_own_chooses_the_placeholders(paper_config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "hiding.py").write_text(
        "def everything(key, is_token, settings): return is_token\n"
        "def wrong(key, is_token, settings): return is_token.sum()\n"
    )
    paper_config.train.steps, paper_config.data.eval_limit = 2, 0
    for name in ("all", "hiding:everything"):
        paper_config.placeholders.strategy = name
        bison_jax.train_and_evaluate(paper_config, tmp_path / name[:3])
    assert logged(tmp_path / "all") == logged(tmp_path / "hid")
    paper_config.placeholders.strategy = "hiding:wrong"
    with pytest.raises(UserError, match="hiding:wrong returned"):
        bison_jax.train_and_evaluate(paper_config, tmp_path / "wrong")


def test_max_length_cuts_alike_with_drafts_and_beams_and_a_copy_is_traced():
    folder = ROOT / "tests/released/format_3/model"
    model, source = bison_jax.load(folder), ["d c b a e"]
    (whole,) = model.generate(source, min_length=4)
    for drafts in (0, 7):
        (cut,) = model.generate(source, min_length=2, max_length=2, drafts=drafts)
        (expected,) = model.generate(source, min_length=2)
        assert cut.token_ids == expected.token_ids[:2]
        assert cut.score == pytest.approx(sum(expected.log_probs[:2]), abs=1e-4)
    assert len(model.generate(source, min_length=1, max_length=1, beams=2)[0].token_ids) == 1
    ((source_ids, _),) = model.codec.encode_sources(source)
    traced = model.probe.origins(whole)
    copies = [
        (token, x) for token, (is_copy, x) in zip(whole.token_ids, traced, strict=True) if is_copy
    ]
    assert copies and all(source_ids[shares.argmax()] == token for token, shares in copies)
    assert all(0 < shares.sum() <= 1.001 for _, shares in traced)
