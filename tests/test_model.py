"""The encoder's options, and checkpoints in every supported form."""

import json
import os
import pickle
import shutil
import sys
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from etils import epath
from safetensors.numpy import load_file, save_file
from support import ENCODER, need, random_params

import bison_jax
from bison_jax import UserError
from bison_jax.models import masked_lm
from bison_jax.models.backbone import load_params
from bison_jax.models.dropout import Dropout
from bison_jax.models.layers import Tokens
from bison_jax.runtime import mappings


def test_reading_some_tokens_equals_reading_all():
    generator = np.random.default_rng(0)
    ids, mask = generator.integers(0, 2, (2, 7)), generator.random((2, 7, 7)) < 0.7
    read = np.array([[6, 1], [0, 3]])
    tokens = Tokens(ids, ids, ids, mask)
    encode = jax.jit(
        lambda read: masked_lm.encode(ENCODER, random_params(0.3), tokens, read=read)[0]
    )
    everything = np.take_along_axis(encode(None), read[:, :, None], axis=1)
    np.testing.assert_allclose(encode(read), everything, atol=1e-5)


def test_dropout_keeps_the_mean_and_is_independent_across_places_and_keys():
    ones = jnp.ones((512, 512))
    first, second = (
        np.asarray(Dropout(0.1).apply({}, ones, rngs={"dropout": jax.random.key(seed)}))
        for seed in (0, 1)
    )
    assert (first == 0).mean() == pytest.approx(0.1, abs=0.003)
    assert first.mean() == pytest.approx(1, abs=0.003)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1), np.roll(first, 64, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.008
    assert (Dropout(0.1).apply({}, ones) == 1).all()


def test_random_weights_are_normal_with_deviation_two_hundredths():
    params = jax.jit(lambda key: masked_lm.init_params(ENCODER, key))(jax.random.key(0))
    for path, leaf in jax.tree.leaves_with_path(jax.device_get(params)):
        if leaf.ndim == 1:
            assert (leaf == (path[-1].key == "scale")).all()
        else:
            assert leaf.std() == pytest.approx(0.02, rel=0.25)


@pytest.fixture
def tensors(backbone):
    return load_file(backbone / "model.safetensors")


def load(folder, tensors=None):
    if tensors is not None:
        save_file(tensors, folder / "model.safetensors")
    return load_params(ENCODER, epath.Path(folder))


def assert_loaded(params, atol=0):
    for leaf, expected in zip(*map(jax.tree.leaves, (params, random_params(0.05))), strict=True):
        assert leaf.dtype == np.float32
        np.testing.assert_allclose(leaf, expected, atol=atol, rtol=0)


def test_old_layer_norm_names_a_pooler_and_a_stored_decoder_load(tensors, tmp_path):
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    old["bert.pooler.dense.bias"] = np.zeros(32, np.float32)
    old["cls.predictions.decoder.weight"] = old["bert.embeddings.word_embeddings.weight"]
    old["cls.predictions.decoder.bias"] = old.pop("cls.predictions.bias")
    assert_loaded(load(tmp_path, old))


def test_shards_in_bfloat16_load(tensors, tmp_path):
    shard_of = {name: f"model-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        names = (name for name in tensors if shard_of[name] == shard)
        save_file({n: tensors[n].astype(ml_dtypes.bfloat16) for n in names}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))
    assert_loaded(load(tmp_path), atol=0.005)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("cls.predictions.transform.dense.bias", None, "lacks 1 tensors.*transform.dense.bias"),
        ("cls.predictions.bias", np.zeros(3), r"has the shape \(3,\)"),
        ("bert.encoder.layer.2.output.dense.bias", np.zeros(32), "no place for.*layer.2"),
        ("cls.predictions.decoder.weight", np.zeros((26, 32)), "tied head"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tensors, tmp_path, name, value, message):
    tensors = {key: x for key, x in (tensors | {name: value}).items() if x is not None}
    with pytest.raises(UserError, match=message):
        load(tmp_path, tensors)


def test_missing_and_damaged_weights_are_reported(backbone, tmp_path):
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        load(tmp_path)
    with open(shutil.copy(backbone / "model.safetensors", tmp_path), "r+b") as file:
        file.truncate(5000)
    with pytest.raises(UserError, match="Cannot read the weights"):
        load(tmp_path)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pytorch_file_cannot_run_code_and_may_be_damaged(tmp_path, is_zip):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    file = tmp_path / "pytorch_model.bin"
    file.write_bytes(content := pickle.dumps({"weight": MakesAFolder()}))
    if is_zip:
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("model/data.pkl", content)
    with pytest.raises(UserError, match=r"asks to run '\w+\.mkdir'"):
        load(tmp_path)
    assert not (tmp_path / "made").exists()
    os.truncate(file, 20)
    with pytest.raises(UserError, match="Cannot read the weights"):
        load(tmp_path)


def test_programs_are_dropped_before_the_memory_mappings_run_out(paper, monkeypatch):
    need(sys.platform == "linux", "only Linux has the limit")
    model = bison_jax.load(paper)
    expected = model.generate(["a b"])
    monkeypatch.setattr(mappings, "_MIN_COMPILE_SECONDS", 0)
    model.generate(["a b"], no_repeat_ngram=3)
    before = mappings.count()
    monkeypatch.setattr(mappings, "_USABLE_SHARE", 0)
    model.generate(["a b"], no_repeat_ngram=4)
    monkeypatch.undo()
    assert mappings.count() < before
    assert model.generate(["a b"]) == expected
