"""The families beside BERT: against PyTorch, and through training and generation."""

import dataclasses
import functools
import json
import os
import shutil
import subprocess

import jax
import numpy as np
import pytest
import transformers
from etils import epath
from safetensors.numpy import load_file, save_file
from small_encoders import FAMILIES, NEAR_BERT, tokenizer_of, write_encoder
from support import (
    DESCRIPTION,
    ORACLE,
    ROOT,
    as_in_the_paper,
    make_config,
    need,
    plain_logits,
    write_table,
)

import bison_jax
from bison_jax import UserError
from bison_jax.codec.spelled.detokenize import detokenize
from bison_jax.codec.spelled.spelling import Spelling
from bison_jax.models import backbone, hub
from bison_jax.text import template
from bison_jax.text.tokenizer import Tokenizer
from bison_jax.training.running.preparing import starting_point

# Real checkpoints are large, so they are compared only on request.
REAL = os.environ.get("BISON_TEST_ENCODERS", "").split()
SMALL = (*FAMILIES, *NEAR_BERT)
CASES = [
    *(f"random {family}" for family in SMALL),
    *(f"trained {family}" for family in FAMILIES),
    "trained electra",
    *REAL,
]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return {family: write_encoder(family, tmp_path_factory.mktemp(family)) for family in SMALL}


@pytest.fixture(scope="module")
def train(small, pairs, tmp_path_factory):
    @functools.cache
    def run(family, layout):
        config = as_in_the_paper(make_config(small[family], pairs))
        workdir = tmp_path_factory.mktemp("run")
        config.model.layout, config.model.dropout = layout, 0.0
        config.model.block_size = 2 if layout == "block" else 1
        config.train.steps = config.train.eval_every = config.train.checkpoint_every = 300
        config.train.learning_rate, config.train.log_every = 3e-3, 100
        return workdir, bison_jax.train_and_evaluate(config, workdir)

    return run


@pytest.mark.parametrize("layout", ["full", pytest.param("block", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_learns_the_task_in_both_layouts(train, family, layout):
    model = bison_jax.load(train(family, layout)[0])
    assert [g.text for g in model.generate(["b a c", "d a b c a"])] == ["b", "d d"]


@pytest.fixture(scope="module")
def references(small, train, tmp_path_factory):
    """For each case, its checkpoint and the oracle's results. Starting the oracle is slow."""
    need(os.path.exists(ORACLE), "needs PyTorch: run `make oracle`")
    folder, names = tmp_path_factory.mktemp("oracle"), {name: name for name in CASES}
    for family in (*FAMILIES, "electra"):
        names[f"trained {family}"] = str(train(family, "full")[0] / "model")
    for family in SMALL:
        names[f"random {family}"] = f"random:{small[family]}"
    script = ROOT / "tests/oracles/encoder_logits.py"
    subprocess.run([ORACLE, script, folder, *names.values()], check=True)
    return {case: (names[case], folder / str(number)) for number, case in enumerate(names)}


@pytest.mark.parametrize("case", CASES)
def test_logits_and_tokens_agree_with_transformers(case, references):
    (name, results), how = references[case], case.partition(" ")[0]
    expected = np.load(results / "logits.npz")
    folder = hub.local_folder(str(results) if how == "random" else name, with_weights=True)
    config = backbone.encoder_config(backbone.read_description(folder))
    ids, real = expected["ids"], expected["mask"] > 0
    assert not real.all()  # The batch has padding.

    @jax.jit
    def logits(params):
        return plain_logits(params, ids, 0 * ids, real[:, None], config)[
            ..., : expected["logits"].shape[2]
        ]

    ours = np.asarray(logits(backbone.load_params(config, folder)))
    difference = np.abs(ours - expected["logits"])[real].max()
    print(f"{case}, {ids.shape[1]} tokens: {difference:.1e} of {np.abs(ours[real]).max():.0f}")
    assert difference < 1e-4 * np.abs(ours[real]).max()
    if how != "random":
        encoded = tokenizer_of(folder, config.family).encode([str(expected["text"])])
        assert encoded == [expected["text_ids"].tolist()]


@pytest.mark.parametrize("name", [*SMALL, *REAL])
def test_a_saved_tokeniser_is_the_same_without_transformers(name, small, tmp_path):
    folder = hub.local_folder(str(small.get(name, name)), with_weights=False)
    family = backbone.encoder_config(backbone.read_description(folder)).family
    first, second = (epath.Path(tmp_path / x) for x in ("first", "second"))
    first.mkdir()
    second.mkdir()
    original = tokenizer_of(folder, family)
    original.save(first)
    Tokenizer(first).save(second)

    def facts(tokenizer):
        (ids,) = tokenizer.encode([" A  b's Café <mask> [SEP] </s> 語\n"])
        return ids, tokenizer.raw_text(ids), tokenizer.special, tokenizer.unknown, tokenizer.size

    for saved in (first, second):
        assert facts(tokenizer_of(saved, family)) == facts(original)


def test_both_spellings_of_a_modernbert_config_mean_the_same():
    old = {"model_type": "modernbert", "global_attn_every_n_layers": 2, "local_rope_theta": 50.0}
    new = transformers.ModernBertConfig(**old).to_dict()
    new.pop("global_attn_every_n_layers", None)
    assert "local_rope_theta" not in new
    old_config, new_config = (backbone.encoder_config(d) for d in (old, new))
    assert old_config == new_config
    assert old_config.rotary_layers[:3] == ((160_000, None), (50, 64), (160_000, None))


def test_modernbert_takes_a_source_beyond_512_tokens(small, tmp_path):
    folder = shutil.copytree(small["modernbert"], tmp_path / "long")
    description = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(description | {"max_position_embeddings": 8192}))
    config = bison_jax.get_config("pairs")
    config.model.name, config.train.steps, config.train.batch_size = folder, 1, 1
    source = "a " * 700
    config.data.train = write_table(tmp_path / "t.csv", [("source", "target"), (source, "a")])
    config.data.dev = config.data.train
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    outputs = bison_jax.load(tmp_path / "run").generate([source + "b", source + "c"], min_length=1)
    assert not outputs[0].truncated
    assert outputs[0].log_probs != outputs[1].log_probs


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_are_the_checkpoints_and_typed_ones_are_text(small, family):
    tokenizer = tokenizer_of(small[family], family)
    assert tokenizer.special == (0, 2, 4, 1)
    (ids,) = tokenizer.encode([typed := "a </s> b<mask> <s> <pad>"])
    assert not set(ids) & set(tokenizer.special)
    assert detokenize(tokenizer, ids, Spelling()) == typed


@pytest.mark.parametrize("family", FAMILIES)
def test_a_template_keeps_its_spacing(small, family):
    tokenizer = tokenizer_of(small[family], family)
    word = tokenizer.encode(["a b"])[0][-1]
    ids = template.parse("a _ c _?", tokenizer).ids
    filled = [word if token == tokenizer.special.mask else token for token in ids]
    assert detokenize(tokenizer, filled, Spelling()) == "a b c b?"


def test_the_positions_before_robertas_first_are_not_offered(small, pairs, tmp_path):
    config = make_config(small["roberta"], pairs)
    config.data = dataclasses.replace(config.data, max_source_length=63)
    with pytest.raises(UserError, match="62 positions"):
        bison_jax.train_and_evaluate(config, tmp_path)


@pytest.mark.parametrize(
    "change",
    [
        {"model_type": "deberta-v2"},
        {"hidden_act": "relu"},
        {"norm_bias": True, "model_type": "modernbert"},
    ],
)
def test_another_architecture_is_refused_with_what_works(tmp_path, change):
    (tmp_path / "config.json").write_text(json.dumps(DESCRIPTION | change))
    with pytest.raises(UserError, match=f"{next(iter(change))}.*DistilBERT.*XLM-R and ModernBERT"):
        backbone.read_description(epath.Path(tmp_path))


@pytest.mark.parametrize("family", SMALL)
def test_every_form_of_a_checkpoint_gives_the_same_parameters(references, family):
    folder = epath.Path(references[f"random {family}"][1])
    config = backbone.encoder_config(backbone.read_description(folder))
    whole = backbone.load_params(config, folder)
    body = {part: params for part, params in whole.items() if part != "head"}
    for form in ("zip", "old", "shards", "bare", "classifier"):
        expected = body if form in ("bare", "classifier") else whole
        loaded = backbone.load_params(config, folder / form)
        jax.tree.map(np.testing.assert_array_equal, loaded, expected)


def test_an_encoder_without_a_head_gets_one_and_learns_the_task(small, pairs, tmp_path, caplog):
    folder = shutil.copytree(small["distilbert"], tmp_path / "headless")
    tensors = load_file(folder / "model.safetensors")
    body = {n.removeprefix("distilbert."): x for n, x in tensors.items() if "vocab_" not in n}
    save_file(body, folder / "model.safetensors")
    config = make_config(folder, pairs)
    config.data.eval_limit = 0
    config.train.steps, config.train.checkpoint_every, config.train.learning_rate = 300, 300, 3e-3
    caplog.set_level("INFO", "bison_jax")
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    assert "no masked-LM head" in caplog.text
    outputs = bison_jax.load(tmp_path / "run").generate(["b a c", "d a b c a"])
    assert [generation.text for generation in outputs] == ["b", "d d"]


def test_a_revision_reaches_the_hub_and_is_refused_for_a_folder(config, monkeypatch):
    asked, folder = [], config.model.name
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download",
        lambda name, revision, **_: asked.append((name, revision)) or folder,
    )
    config.model.revision = "v2"
    with pytest.raises(UserError, match="is for a model on the hub"):
        starting_point(config)
    config.model.name = "someone/model"
    starting_point(config).initial_params()
    assert asked == 2 * [("someone/model", "v2")]  # for the tokeniser, and for the weights
