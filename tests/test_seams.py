"""Each way to extend the package has a small example here. Most take a class and a line."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from etils import epath
from flax import struct
from support import DESCRIPTION, ENCODER, as_in_the_paper, make_config

import bison_jax
from bison_jax.codec import CODECS
from bison_jax.codec.spelled import SpelledCodec
from bison_jax.decoding.searches import SEARCHES, Search
from bison_jax.decoding.searches.uncover import Uncover
from bison_jax.method.bison import Bison
from bison_jax.method.heads import HEADS
from bison_jax.method.heads.base import Wrapper
from bison_jax.method.hints import HINTS, Hint
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.full import FullLayout
from bison_jax.method.network import KINDS
from bison_jax.models.backbone import load_params
from bison_jax.models.families import FAMILIES
from bison_jax.tasks import load_splits
from bison_jax.training import workdir
from bison_jax.training.choosing.choose import choose
from bison_jax.training.choosing.facts import gather_facts
from bison_jax.training.running.preparing import prepare
from bison_jax.training.running.trainer import Trainer
from bison_jax.training.workdir.mirror import Mirror


class LeftToRightLayout(FullLayout):
    def sequence(self, sources, slot_ids, visible):
        tokens = super().sequence(sources, slot_ids, visible)
        return tokens._replace(mask=tokens.mask & jnp.tri(tokens.ids.shape[1], dtype=bool))


class FrozenWords(Bison):
    frozen = ("words",)


class Vault(Mirror):
    def __init__(self, name):
        super().__init__(name.removeprefix("vault://"))

    @staticmethod
    def accepts(name):
        return name.startswith("vault://")


@pytest.fixture(scope="module")
def run(backbone, pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("seams")
    encoder = shutil.copytree(backbone, folder / "encoder")
    (encoder / "config.json").write_text(json.dumps(DESCRIPTION | {"model_type": "mine"}))
    config = as_in_the_paper(make_config(encoder, pairs))
    config.model.layout, config.model.kind, config.data.eval_limit = "left", "frozen_words", 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LAYOUTS, "left", LeftToRightLayout)
        patch.setitem(KINDS, "frozen_words", f"{__name__}:FrozenWords")
        patch.setitem(FAMILIES, "mine", dataclasses.replace(FAMILIES["bert"], model_class="Mine"))
        patch.setattr(workdir, "PLACES", [Vault, *workdir.PLACES])
        bison_jax.train_and_evaluate(config, f"vault://{folder}/run")
        yield folder / "run", bison_jax.load(folder / "run")


def test_a_new_layout_is_saved_and_used_in_generation_and_analysis(run):
    _, model = run
    first, second = (model.generate(["a"], template=f"_ {word}")[0] for word in "bc")
    assert first.log_probs == second.log_probs
    assert model.analyze(["a b"]).table()["future"]["mean"] == 0


def test_a_new_kind_says_which_parameters_train(run, backbone):
    before, after = (
        load_params(ENCODER, epath.Path(backbone)),
        run[1].params,
    )
    is_same = jax.tree.map(np.array_equal, before, after)
    assert [part for part in is_same if jax.tree.all(is_same[part])] == ["words"]


def test_a_new_family_is_saved_as_itself(run):
    saved = json.loads((run[0] / "model/config.json").read_text())
    assert (saved["model_type"], saved["architectures"]) == ("mine", ["Mine"])


def test_a_new_place_gets_the_whole_run(run):
    assert all((run[0] / name).exists() for name in ("results.json", "state/12.json"))


def test_one_recipe_trains_several_models_on_parts_of_its_rows(config):
    rows = load_splits(config.data)["train"]
    recipe = choose(config, *gather_facts(config, rows, {}, parent=None))
    for word in "ab":
        part = [row for row in rows if row.target.startswith(word)]
        run = prepare(recipe, {"train": part})
        params = run.start.initial_params()
        trainer = Trainer(run.config, run.model.network, run.batches, params, run.trainable)
        losses = [float(trainer.advance().loss[0]) for _ in range(trainer.total_steps)]
        assert len(run.splits["train"].sources) == len(part) < len(rows)
        assert losses[-1] < losses[0]


@dataclasses.dataclass(frozen=True)
class TokensLeft(Hint):
    """Tells a placeholder by how many tokens the source is still longer than the output."""

    name = "tokens_left"

    @classmethod
    def for_codec(cls, codec):
        return cls()

    def init(self, config, key):
        return {"embedding": jnp.zeros((8, config.width))}

    def start(self, source):
        return source.lengths - 2

    def after(self, track, token, source):
        return track - 1

    def for_placeholders(self, config, params, sources, track):
        return params[self.name]["embedding"][track.clip(0, 7)]


@dataclasses.dataclass(frozen=True)
class WithSummary(Wrapper):
    """Adds a projection of [CLS] to each slot's state."""

    @classmethod
    def for_codec(cls, codec, inner):
        return cls(inner)

    def init(self, config, key):
        return self.inner.init(config, key) | {"summary": {"weight": jnp.zeros([config.width] * 2)}}

    def source_states_needed(self, width):
        return max(self.inner.source_states_needed(width), 1)

    def prefill(self, config, params, states):
        summary = states[:, :1] @ params["summary"]["weight"]
        return self.inner.prefill(config, params, states) | {"summary": summary}

    def predict(self, params, reading):
        return self.inner.predict(params, self._summed(reading))

    def loss(self, params, reading, *rest):
        return self.inner.loss(params, self._summed(reading), *rest)

    def _summed(self, reading):
        return reading._replace(states=reading.states + reading.source_features["summary"])


class Backwards(SpelledCodec):
    """The network writes a target from its last token to its first."""

    def target_tokens(self, sources, targets):
        return [ids[::-1] for ids in super().target_tokens(sources, targets)]

    def text_of(self, token_ids, source, typed):
        return super().text_of(token_ids[::-1], source, typed)


class NoStutter(Search, struct.PyTreeNode):
    """Never writes a token twice in a row. It answers to the max_length 99."""

    plain: Uncover

    @classmethod
    def for_call(cls, plain, controls, guide):
        return cls(plain) if controls.max_length == 99 else None

    def init(self, source, template):
        return self.plain.init(source, template)

    def query(self, canvas):
        return self.plain.query(canvas)

    def step(self, canvas, prediction, key):
        is_last = prediction.tokens == canvas.slot_ids[canvas.steps - 1]
        logits = jnp.where(is_last, -1e9, prediction.logits)
        return self.plain.step(canvas, prediction._replace(logits=logits), key)

    def done(self, canvas):
        return self.plain.done(canvas)

    def output(self, canvas):
        return canvas


@pytest.fixture(scope="module")
def extended(backbone, pairs, tmp_path_factory):
    """A run of the default recipe with the hint, the head and the codec, and its model."""
    config, folder = make_config(backbone, pairs), tmp_path_factory.mktemp("parts")
    config.data.test, config.train.steps, config.train.eval_every = None, 60, 60
    config.train.checkpoint_every = 60
    added = [(HINTS, TokensLeft, 0), (HEADS, WithSummary, len(HEADS)), (CODECS, Backwards, 0)]
    added += [(SEARCHES, NoStutter, 0)]
    for table, part, place in added:
        table.insert(place, part)
    try:
        bison_jax.train_and_evaluate(config, folder)
        yield folder, bison_jax.load(folder)
    finally:
        for table, part, _ in added:
            table.remove(part)


@pytest.mark.parametrize("name", ["tokens_left", "summary"])
def test_a_new_hint_or_head_trains_is_saved_by_its_name_and_is_used(extended, name):
    folder, model = extended
    (weights,) = safetensors.numpy.load_file(folder / f"model/{name}-step-60.safetensors").values()
    assert weights.any()
    zeroed = model.with_params(
        model.params | {name: jax.tree.map(np.zeros_like, model.params[name])}
    )
    first, second = (each.score(["a b c"], ["a"])[0].score for each in (model, zeroed))
    assert abs(first - second) > 1e-5


def test_training_and_generation_from_a_cache_see_the_new_parts_alike(extended, pairs):
    folder, model = extended
    rows = list(map(json.loads, (folder / "dev_predictions.jsonl").read_text().splitlines()))
    known = (pairs / "train.csv").read_text().splitlines()
    rows = [row for row in rows if f"{row['source']},{row['references'][0]}" not in known]
    pairs = [(row["source"], target) for row in rows for target in row["references"]]
    scored = model.score(*zip(*pairs, strict=True))
    mean = -sum(each.score for each in scored) / sum(len(each.tokens) + 1 for each in scored)
    assert json.loads((folder / "results.json").read_text())["dev"]["loss"] == pytest.approx(
        mean, abs=1e-3
    )


def test_a_new_codec_writes_and_reads_the_targets(extended):
    _, model = extended
    assert model.score(["a b c"], ["a b"])[0].tokens == ["b", "a"]
    (found,) = model.generate(["a b c d a"], max_length=99, min_length=2)
    assert found.text.split() == found.tokens[::-1] != found.tokens


def test_a_new_search_is_taken_when_it_offers_itself(extended):
    _, model = extended
    usual, own = (
        model.generate(["d a b c a"], max_length=most, drafts=0)[0].tokens for most in (9, 99)
    )
    assert usual == ["d", "d"]
    assert own[0] == "d" and own[1:2] != ["d"]
