"""A tiny BERT and a tiny task, made from seeds."""

import csv
import dataclasses
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from hypothesis import strategies as st

import bison_jax
from bison_jax.config import ModelConfig, PlaceholdersConfig, values_of, with_values
from bison_jax.data.batches import pad
from bison_jax.decoding import scheduler, strategies
from bison_jax.decoding.controls import Controls
from bison_jax.decoding.rules import Rules, Sampling
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Job
from bison_jax.inference.planning import Plan
from bison_jax.inference.request import DecodeRequest
from bison_jax.method.bison import Bison
from bison_jax.method.heads.pointer import Pointer
from bison_jax.method.heads.vocabulary import CutHead, FullHead
from bison_jax.method.hints.cursor_word import CursorWord
from bison_jax.method.network import network_class
from bison_jax.method.passes import Pass, Prediction
from bison_jax.models import backbone, masked_lm, weights
from bison_jax.models.families import FAMILIES
from bison_jax.models.layers import Tokens
from bison_jax.runtime import runner
from bison_jax.text.tokenizer import SpecialTokens

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests/cases"
ORACLE = os.environ.get("BISON_ORACLE_PYTHON", ROOT / ".venv-oracle/bin/python")
TINY = "google/bert_uncased_L-2_H-128_A-2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_PARTS = [
    *"ab É é\t\n\r'\".-£中🐝\u200c\u0301\u00a0",
    "[SEP]",
    "<unk>",
    "</s>",
    "##s",
    "iPhone",
    "  ",
]
TEXT = st.text(max_size=20) | st.lists(st.sampled_from(_PARTS), max_size=10).map("".join)
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
QUIET_BROWSER += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
WORDS = list("abcdefghijkl")
# The special tokens stand at ids of their own, so that no BERT id can hide in the code.
VOCABULARY = [*WORDS, "[SEP]", "[UNK]", "[MASK]", "[CLS]", "[PAD]"]
VOCABULARY += ["[", "]", "sep", "mask", "'", "s", "##s", "?", "it"]
SPECIAL = SpecialTokens(cls=15, sep=12, mask=14, pad=16)
DESCRIPTION = {
    "model_type": "bert",
    "vocab_size": len(VOCABULARY),
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
}
ENCODER = backbone.encoder_config(DESCRIPTION)


def need(condition, reason):
    """Skips a test that lacks something; in CI, where nothing may be lacking, fails it."""
    if not condition:
        (pytest.fail if os.environ.get("BISON_TESTS_MUST_RUN") else pytest.skip)(reason)


def random_params(spread, encoder=ENCODER):
    """With a wide spread, every input matters visibly to the logits."""
    generator = np.random.default_rng(0)
    shapes = jax.eval_shape(lambda: masked_lm.init_params(encoder, jax.random.key(0)))

    def draw(path, x):
        return np.float32(generator.normal(path[-1].key == "scale", spread, x.shape))

    return jax.tree.map_with_path(draw, shapes)


def plain_logits(params, ids, segments, mask, encoder=ENCODER):
    """The usual input of an encoder: contiguous sequences, with any padding at their end."""
    positions = jnp.broadcast_to(jnp.arange(ids.shape[1]), ids.shape)
    states, _ = masked_lm.encode(encoder, params, Tokens(ids, positions, segments, mask))
    return masked_lm.logits(encoder, params, states)


def network_of(kind, folder, **settings):
    return network_class(kind).read(epath.Path(folder), ModelConfig(**settings))


def bison(layout, encoder=ENCODER):
    return Bison(encoder, SPECIAL, layout)


def with_pointer(layout, vocabulary, encoder=ENCODER):
    head = Pointer(CutHead(vocabulary) if vocabulary else FullHead())
    return Bison(encoder, SPECIAL, layout, (CursorWord(SPECIAL.mask),), head)


def hiding(**settings):
    """The paper's placeholders, but for these."""
    return PlaceholdersConfig(
        **{"strategy": "gaussian", "loss_on": "all", "suffix": 0.0} | settings
    )


def request_of(
    strategy,
    slot_count,
    block_size,
    special=SPECIAL,
    banned=None,
    batch_size=None,
    guide=None,
    **given,
):
    controls = Controls.from_arguments(**given)
    knobs = {name: given[name] for name in ("temperature", "top_k", "top_p") if name in given}
    rules = Rules(
        special,
        banned or (special.mask, special.cls, special.pad),
        controls.no_repeat_ngram,
        controls.min_length,
        Sampling(**knobs) if controls.is_sampling else None,
    )
    sizes = (slot_count, block_size, len(VOCABULARY))
    uncover = Uncover(rules, slot_count, strategies.resolve(strategy), *sizes)
    return DecodeRequest(controls, uncover, batch_size, guide)


def decoder_of(network, strategy, slot_count, source_limit=24, **options):
    """Returns a decoder without weights, which `decoded` gives it."""
    request = request_of(strategy, slot_count, network.slots_per_block(slot_count), **options)
    plan = Plan(network, source_limit, slot_count, request.batch_size, request.controls.beams)
    return Decoder(request, plan, params={})


def decoded(decoder, params, sources, seeds=None):
    jobs = list(map(Job, sources, seeds or [()] * len(sources)))
    decoder = dataclasses.replace(decoder, params=runner.place(params))
    return [output for (output,) in decoder.decode(jobs)]


def scripted(tables, strategy, rows=2, on_step=None, block_size=None, **options):
    """Runs the compiled loop on fixed logits [T, V] for each example."""
    slot_count = len(tables[0])

    def model(examples, query, cache):
        if on_step:
            jax.debug.callback(on_step)
        logits = jnp.asarray(np.stack(tables))[examples[:, None], query.read]
        return Pass(Prediction.of_all_tokens(logits), jnp.ones(len(logits), bool), cache)

    @jax.jit
    def run(search):
        return scheduler.decode(
            search,
            model=model,
            sources=jax.device_put(pad([], len(tables) + 2, 1)),
            keys=jax.random.split(jax.random.key(0), len(tables) + 2),  # two more than count
            count=len(tables),
            row_count=rows,
        )

    request = request_of(strategy, slot_count, block_size or slot_count, **options)
    return jax.device_get(run(request.uncover).outputs)


def write_backbone(folder):
    (folder / "config.json").write_text(json.dumps(DESCRIPTION))
    (folder / "vocab.txt").write_text("\n".join(VOCABULARY) + "\n")
    weights.save(
        random_params(0.05), FAMILIES["bert"].naming, epath.Path(folder / "model.safetensors"), {}
    )
    return folder


def write_gpt2(folder):
    """With random weights, and a token for each printable character and for " a" to " d"."""
    space = "\u0120"
    vocabulary = [*map(chr, range(33, 127)), space, *(space + word for word in WORDS[:4])]
    vocabulary.append("<|endoftext|>")
    (folder / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate(vocabulary)}))
    merges = "".join(f"{space} {word}\n" for word in WORDS[:4])
    (folder / "merges.txt").write_text(f"#version: 0.2\n{merges}", encoding="utf-8")
    sizes = {"vocab_size": len(vocabulary), "n_embd": 32, "n_layer": 2, "n_head": 2}
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", **sizes}))
    network = network_of("gpt2", folder)
    params = network.complete_params({}, seed=0)
    weights.save(params, network.naming, epath.Path(folder / "model.safetensors"), {})
    return folder


def write_pairs(folder):
    """The target is the source's first word, twice if the source is long."""
    generator = random.Random(0)
    for split, size in (("train", 58), ("dev", 7), ("test", 9)):
        sources = [generator.choices(WORDS[:4], k=generator.choice((3, 5))) for _ in range(size)]
        rows = [(" ".join(words), " ".join(words[:1] * (len(words) // 2))) for words in sources]
        write_table(folder / f"{split}.csv", [("source", "target"), *rows])
    return folder


def write_table(path, rows, **dialect):
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def make_config(backbone, pairs):
    """The default recipe for three epochs of four steps. Saves fall between the logged steps."""
    config = bison_jax.Config()
    config.model.name = backbone
    config.model.dtype = "float32"
    config.data.train, config.data.dev = pairs / "train.csv", pairs / "dev.csv"
    config.data.test = pairs / "test.csv"
    config.data.max_source_length, config.data.max_target_length = 12, 5
    config.train.epochs, config.train.batch_size, config.train.learning_rate = 3, 15, 1e-2
    config.train.log_every, config.train.checkpoint_every = 2, 3
    return config


def as_in_the_paper(config):
    """With the paper's method and dropout, in place of the default recipe."""
    dd = values_of(bison_jax.get_config("dd"))
    keys = [key for key in dd if key.startswith("placeholders.")] + [
        "data.exact_text",
    ]
    keys += [
        f"model.{name}" for name in ("layout", "block_size", "pointer", "vocabulary", "dropout")
    ]
    return with_values(config, {key: dd[key] for key in keys})


def assert_same_results(ours, theirs):
    """The dev loss is a sum, which another split over devices rounds otherwise."""
    assert ours["dev"].pop("loss") == pytest.approx(theirs["dev"].pop("loss"), abs=1e-3)
    assert ours == theirs


def train_arguments(config, workdir):
    """As a user types them: only what differs from the default."""
    usual = values_of(bison_jax.Config())
    flags = [f"--config.{key}={x}" for key, x in values_of(config).items() if x != usual[key]]
    return ["--config", "pairs", "--workdir", str(workdir), *flags]


def python(*words, env=None, **options):
    return subprocess.run(
        [sys.executable, *map(str, words)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=600,
        **options,
    )


def logged(workdir):
    """metrics.jsonl without what depends on the clock."""
    records = map(json.loads, (workdir / "metrics.jsonl").read_text().splitlines())
    clock = ("time", "examples_per_second", "tokens_per_second", "utilisation")
    return [{key: value for key, value in row.items() if key not in clock} for row in records]


def checkpoint_steps(workdir):
    return sorted(int(path.name) for path in (workdir / "state").iterdir() if path.name.isdigit())
