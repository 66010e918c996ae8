"""Logits against transformers' BertForMaskedLM (PyTorch) and FlaxBertForMaskedLM."""

import os
import subprocess

import jax
import numpy as np
import pytest
from etils import epath
from support import ORACLE, ROOT, need

from bison_jax import networks
from bison_jax.baselines import gpt2
from bison_jax.models import backbone, hub, masked_lm

HUB_NAMES = ["google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"]


@pytest.fixture(scope="module")
def references(trained, small_gpt2, tmp_path_factory):
    """Each model's name, and the folder with the oracle's results for it."""
    need(os.path.exists(ORACLE), "needs PyTorch and FlaxBert: run `make oracle`")
    folder, names = tmp_path_factory.mktemp("oracle"), [*HUB_NAMES, str(trained / "model")]
    names += [gpt2.NAME, str(small_gpt2)]
    script = ROOT / "tests/oracles/reference_logits.py"
    subprocess.run([ORACLE, script, folder, *names], check=True)
    return [(name, folder / str(number)) for number, name in enumerate(names)]


@pytest.mark.parametrize("number", range(3), ids=["2-layer", "bert-base", "saved by us"])
def test_logits_agree_with_pytorch_and_flaxbert(references, number):
    name, results = references[number]
    folder = hub.local_folder(name, with_weights=True)
    config = backbone.encoder_config(backbone.read_description(folder), "float32", None)
    params = backbone.load_params(config, folder)
    inputs = np.load(results / "inputs.npz")
    ids, real = inputs["input_ids"], inputs["attention_mask"] > 0
    assert not real.all()  # The batch has padding.

    @jax.jit
    def logits(params):
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        states = masked_lm.encode(
            config, params, ids, positions, inputs["token_type_ids"], real[:, None]
        )
        return masked_lm.logits(config, params, states)

    ours = np.asarray(logits(params))
    for oracle in ("torch", "flax"):
        difference = np.abs(ours - np.load(results / f"{oracle}.npy"))[real].max()
        print(f"{name} against {oracle}: {difference:.1e}")
        assert difference < 3e-4

    from_msgpack = backbone.load_params(config, epath.Path(results / "msgpack"))
    assert jax.tree.all(jax.tree.map(np.array_equal, from_msgpack, params))


@pytest.mark.parametrize("number", [3, 4], ids=["gpt2", "saved by us"])
def test_gpt2_agrees_with_pytorch(references, number):
    name, results = references[number]
    folder, expected = hub.local_folder(name, with_weights=True), np.load(results / "gpt2.npz")
    _, network = networks.read("gpt2", folder, "float32", None, None)
    ids = expected["ids"]

    @jax.jit
    def logits(params):
        """The first five tokens as a source, padded to eight, and the rest as a target."""
        source, length = np.r_[ids[:5], 0, 0, 0][None], np.array([5])
        cache = network.source_cache(params, source, length)
        states, _ = network.states(params, cache, 8, length, ids[None, 4:])
        return network.logits(params["decoder"], states[0])

    difference = np.abs(
        logits(networks.load_params(network, folder)) - expected["logits"][4:]
    ).max()
    print(f"{name} against torch: {difference:.1e}")
    assert difference < 1e-3
