"""A layout, a family, a kind and a place each take one class and one line of a table."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from etils import epath
from support import DESCRIPTION, ENCODER, make_config

import bison_jax
from bison_jax.kinds import KINDS
from bison_jax.kinds.bison import Bison
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.layouts.full import FullLayout
from bison_jax.models.backbone import load_params
from bison_jax.models.families import FAMILIES
from bison_jax.runtime import devices
from bison_jax.training import workdir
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
def extended(backbone, pairs, tmp_path_factory):
    """One run that uses all four."""
    folder = tmp_path_factory.mktemp("seams")
    encoder = shutil.copytree(backbone, folder / "encoder")
    (encoder / "config.json").write_text(json.dumps(DESCRIPTION | {"model_type": "mine"}))
    config = make_config(encoder, pairs)
    config.model.layout, config.model.kind, config.data.eval_limit = "left", "frozen_words", 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(LAYOUTS, "left", LeftToRightLayout)
        patch.setitem(KINDS, "frozen_words", FrozenWords)
        patch.setitem(FAMILIES, "mine", dataclasses.replace(FAMILIES["bert"], model_class="Mine"))
        patch.setattr(workdir, "PLACES", [Vault, *workdir.PLACES])
        bison_jax.train_and_evaluate(config, f"vault://{folder}/run")
        yield folder / "run", bison_jax.load(folder / "run")


def test_a_new_layout_is_saved_and_used_in_generation_and_analysis(extended):
    _, model = extended
    first, second = (model.generate(["a"], template=f"_ {word}")[0] for word in "bc")
    assert first.log_probs == second.log_probs
    assert model.analyze(["a b"]).table()["future"]["mean"] == 0


def test_a_new_kind_says_which_parameters_train(extended, backbone):
    before, after = (
        load_params(ENCODER, epath.Path(backbone)),
        devices.first_copy(extended[1]._params),
    )
    is_same = jax.tree.map(np.array_equal, before, after)
    assert [part for part in is_same if jax.tree.all(is_same[part])] == ["words"]


def test_a_new_family_is_saved_as_itself(extended):
    saved = json.loads((extended[0] / "model/config.json").read_text())
    assert (saved["model_type"], saved["architectures"]) == ("mine", ["Mine"])


def test_a_new_place_gets_the_whole_run(extended):
    assert all((extended[0] / name).exists() for name in ("results.json", "state/12.json"))
