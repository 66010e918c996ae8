"""Logits against transformers' BertForMaskedLM (PyTorch) and FlaxBertForMaskedLM."""

import os
import subprocess

import jax
import numpy as np
import pytest
from etils import epath
from support import ORACLE, ROOT, need, network_of, plain_logits

from bison_jax.data.batches import Padded
from bison_jax.models import backbone, hub

HUB_NAMES = ["google/bert_uncased_L-2_H-128_A-2", "google-bert/bert-base-uncased"]


@pytest.fixture(scope="module")
def references(trained, small_gpt2, tmp_path_factory):
    """Each model's name, and the folder with the oracle's results for it."""
    need(os.path.exists(ORACLE), "needs PyTorch and FlaxBert: run `make oracle`")
    folder, names = tmp_path_factory.mktemp("oracle"), [*HUB_NAMES, str(trained / "model")]
    names += ["openai-community/gpt2", str(small_gpt2)]
    script = ROOT / "tests/oracles/reference_logits.py"
    subprocess.run([ORACLE, script, folder, *names], check=True)
    return [(name, folder / str(number)) for number, name in enumerate(names)]


@pytest.mark.parametrize("number", range(3), ids=["2-layer", "bert-base", "saved by us"])
def test_logits_agree_with_pytorch_and_flaxbert(references, number):
    name, results = references[number]
    folder = hub.local_folder(name, with_weights=True)
    config = backbone.encoder_config(backbone.read_description(folder))
    params = backbone.load_params(config, folder)
    inputs = np.load(results / "inputs.npz")
    ids, real = inputs["input_ids"], inputs["attention_mask"] > 0
    assert not real.all()  # The batch has padding.

    @jax.jit
    def logits(params):
        return plain_logits(params, ids, inputs["token_type_ids"], real[:, None], config)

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
    network = network_of("gpt2", folder)
    ids = expected["ids"]

    @jax.jit
    def logits(params):
        """The first five tokens as a source, padded to eight, and the rest as a target."""
        sources, slot_ids = Padded(np.r_[ids[:5], 0, 0, 0][None], np.array([5])), np.r_[ids[5:], 0]
        cache = network.source_cache(params, sources)
        states, _ = network.states(params, sources=sources, slot_ids=slot_ids[None], cache=cache)
        return network.logits(params["decoder"], states[0])

    difference = np.abs(logits(network.load_params(folder)) - expected["logits"][4:]).max()
    size = np.abs(expected["logits"][4:]).max()
    print(f"{name} against torch: {difference:.1e}, with logits of up to {size:.0f}")
    # GPT-2's logits pass 100, and how float32 sums of that size round depends on the CPU.
    assert difference < 5e-5 * max(size, 20)
