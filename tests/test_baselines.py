"""The baselines, through the same commands as BiSon."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from etils import epath
from support import ENCODER, SPECIAL, decoded, decoder_of, network_of

import bison_jax
from bison_jax import UserError
from bison_jax.config import TrainConfig
from bison_jax.data.batches import Padded
from bison_jax.models.backbone import encoder_config, load_params
from bison_jax.training.running.optimizer import rate_at

KINDS = ["encoder_decoder", "bert_decoder", "gpt2", "rnn"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_a_small_one_learns_the_task(kind, config, small_gpt2, tmp_path):
    config.model.kind, config.model.dropout, config.data.dev = kind, 0.0, None
    config.train.steps, config.train.checkpoint_every, config.train.log_every = 1500, 9999, 500
    if kind == "gpt2":
        config.model.name, config.train.learning_rate = small_gpt2, 5e-3
    elif kind != "rnn":
        config.model.layers, config.train.schedule, config.train.learning_rate = (
            1,
            "inverse_sqrt",
            0.3,
        )
    assert bison_jax.train_and_evaluate(config, tmp_path)["test"]["bleu_1"] == 100
    model = bison_jax.load(tmp_path)
    assert [output.text for output in model.generate(["c a b", "d a b c a"])] == ["c", "d d"]
    assert model.generate(["d a b c a"], template="_ b")[0].text == "d b"
    with pytest.raises(UserError, match="writes only left_to_right"):
        model.generate(["a"], strategy="lowest_entropy")
    is_gpt2 = json.loads((tmp_path / "model/config.json").read_text())["model_type"] == "gpt2"
    assert is_gpt2 == (kind == "gpt2")
    if kind == "bert_decoder":
        before = load_params(ENCODER, epath.Path(config.model.name))
        del before["head"]
        after = jax.device_get(model.params["frozen"])
        jax.tree.map(np.testing.assert_array_equal, before, after)


@pytest.mark.parametrize(("kind", "attention"), [*((x, "additive") for x in KINDS), ("rnn", "dot")])
def test_the_cached_loop_equals_whole_passes_without_padding(kind, attention, backbone, small_gpt2):
    folder = epath.Path(small_gpt2 if kind == "gpt2" else backbone)
    network = network_of(kind, folder, layers=2, attention=attention).with_config(vocab_size=17)
    random = np.random.default_rng(0)
    params = jax.tree.map(lambda x: np.float32(random.normal(0, 0.5, x.shape)), network.shapes)

    @jax.jit
    def logits(source, slot_ids):
        sources = Padded(source[None], np.array([len(source)]))
        cache = network.source_cache(params, sources)
        states, _ = network.states(params, sources=sources, slot_ids=slot_ids[None], cache=cache)
        return jax.nn.log_softmax(network.logits(params["decoder"], states[0])[:, :14])

    sources = [[SPECIAL.cls, *random.integers(0, 12, n), SPECIAL.sep] for n in (3, 17) * 3]
    # Sampled, so that the outputs differ, and end at any length.
    decoder = decoder_of(network, "left_to_right", 6, temperature=1.0, batch_size=2)
    outputs = decoded(decoder, params, sources, [[number, 0] for number in range(6)])
    assert sum(len(output.token_ids) for output in outputs) > 10
    for number, (tokens, order, log_probs, *_) in enumerate(outputs):
        # What follows a token is filled with noise, which it must not see.
        slot_ids = np.array([*tokens, *random.integers(0, 12, 6)][:6])
        expected = np.asarray(logits(np.array(sources[number]), slot_ids))
        np.testing.assert_allclose(log_probs, expected[order, tokens], atol=1e-4)


def test_an_rnn_keeps_its_scoring_and_shows_what_it_attends_to(config, command, tmp_path):
    config.model.kind, config.model.attention, config.data.eval_limit = "rnn", "dot", 0
    bison_jax.train_and_evaluate(config, tmp_path / "run")
    network = bison_jax.load(tmp_path / "run").network
    assert network.scoring == "dot"

    (tmp_path / "in.txt").write_text("c a b\n")
    words = ("--model", tmp_path / "run", "--input", tmp_path / "in.txt", "--output", tmp_path)
    assert command("analyze", *words)[0] == 0
    (drawn,) = json.loads((tmp_path / "attention.json").read_text())["source_maps"]
    assert drawn["source_tokens"] == ["[CLS]", "c", "a", "b", "[SEP]"]
    np.testing.assert_allclose(np.sum(drawn["weights"], 1), [1] * len(drawn["tokens"]), atol=1e-5)
    assert [file.stem for file in tmp_path.glob("*.p*")] == ["source_map_1"]


def test_the_transformers_schedule_rises_and_then_falls_with_the_square_root():
    train = TrainConfig(learning_rate=0.1, schedule="inverse_sqrt")
    rates = [rate_at(x - 1, 100_000, train, encoder_config({})) for x in (4000, 8000, 32_000)]
    np.testing.assert_allclose(
        rates, 0.1 / (768 * 8000) ** 0.5 * np.array([0.5, 1, 0.5]), rtol=1e-5
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "gpt2"}, "model_type = 'bert', which is not supported"),
        ({"kind": "gpt2", "layers": 2}, "Unset model.layers"),
    ],
)
def test_settings_that_do_not_fit_the_kind_are_refused(config, tmp_path, changes, message):
    config.model = dataclasses.replace(config.model, **changes)
    with pytest.raises(UserError, match=message):
        bison_jax.train_and_evaluate(config, tmp_path)
