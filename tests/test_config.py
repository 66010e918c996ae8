import dataclasses
import operator

import pytest
from support import ROOT

from bison_jax import Config, UserError, get_config
from bison_jax.config import flatten, override
from bison_jax.training.choosing.checks import validate


@pytest.mark.parametrize(
    ("name", "expected"), [("dd", (40, 1e-4, 15, 410, 100)), ("sharc", (20, 3e-5, 15, 350, 50))]
)
def test_the_papers_configs_have_the_papers_values(name, expected):
    config = get_config(ROOT / "configs" / f"{name}.py")
    keys = "train.epochs train.learning_rate train.batch_size"
    keys += " data.max_source_length data.max_target_length"
    assert operator.attrgetter(*keys.split())(config) == expected
    assert dataclasses.astuple(config.placeholders) == ("gaussian", 0.5, 0.6, "all", 0, None)
    model = config.model
    assert (model.layout, model.pointer, model.vocabulary, model.dropout) == (
        "full",
        False,
        "all",
        None,
    )
    assert not config.data.exact_text
    assert config == get_config(name)
    config.model.layout, config.placeholders.suffix = "block", 0.5
    config.placeholders.loss_on = "hidden"
    assert config == get_config(f"{name}_fast")


def test_the_base_config_is_the_recipe_of_pairs():
    assert Config() == get_config("pairs")
    assert (Config().model.layout, Config().model.pointer) == (None, True)


def test_a_typo_in_a_config_file_is_reported_with_its_line(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text("import bison_jax\ndef get_config():\n  bison_jax.Config().data.trian = 1\n")
    with pytest.raises(UserError, match=r"mine.py, line 3: .*data.trian. Did you mean data.train"):
        get_config(file)
    file.write_text("config = {}")
    with pytest.raises(UserError, match="must define get_config"):
        get_config(file)


def test_overrides_take_the_type_of_their_key():
    config = get_config("demo")
    texts = {"model.pretrained": "False", "model.dropout": "none", "data.source": "007"}
    for key, text in (texts | {"train.learning_rate": "3e-5"}).items():
        override(config, key, text)
    values = operator.attrgetter(*texts, "train.learning_rate")(config)
    assert values == (False, None, "007", 3e-5)


@pytest.mark.parametrize(
    ("section", "name", "value"),
    [
        ("train", "batch_size", 0),
        ("train", "epochs", True),
        ("train", "learning_rate", float("nan")),
        ("placeholders", "mean", 1.5),
        ("placeholders", "strategy", "gauss"),
        ("model", "name", None),
    ],
)
def test_a_wrong_value_is_refused_by_key(section, name, value):
    config = Config()
    setattr(getattr(config, section), name, value)
    with pytest.raises(UserError, match=f"{section}.{name}"):
        validate(config)


def test_every_key_is_documented():
    page = (ROOT / "docs/configuration.md").read_text()
    assert [key for key in flatten(dataclasses.asdict(Config())) if f"`{key}`" not in page] == []


@pytest.mark.parametrize("kind", ["bison", "gpt2"])
def test_an_unknown_layout_is_refused_even_where_it_is_ignored(kind):
    config = Config()
    config.model.kind, config.model.layout = kind, "spiral"
    with pytest.raises(UserError, match=r"model\.layout cannot be 'spiral'"):
        validate(config)
