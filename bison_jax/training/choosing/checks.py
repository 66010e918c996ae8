"""A config is checked here before anything is chosen: for wrong values, and for useless ones."""

from collections.abc import Iterator

import jax.numpy as jnp

from bison_jax.codec import answers
from bison_jax.config import Config, values_of
from bison_jax.data.batches import Padded
from bison_jax.errors import UserError
from bison_jax.inference.assembly import check_setting
from bison_jax.method import placeholders
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.network import network_class
from bison_jax.settings import Settings
from bison_jax.tasks import TASKS
from bison_jax.training import config_files
from bison_jax.training.choosing.basics import STREAM, suits_one_stream
from bison_jax.training.start import effective_settings

_PLACEHOLDER_KEYS = ["placeholders.mean", "placeholders.std", "placeholders.suffix"]

# Some keys, and the circumstance in which they have no effect.
_Unused = tuple[list[str], str]


def validate(config: Config) -> None:
    """Raises `UserError` for the first value that is wrong, or that contradicts another."""
    for key, value in values_of(config).items():
        check_setting(key, value)
    _validate_layout(config, effective_settings(config))
    _validate_kind(config)
    if ":" in config.placeholders.strategy:
        placeholders.check(config.placeholders)
    if config.train.update and config.train.init_from not in (None, config.train.update):
        raise UserError("An update starts from its own run's model. Unset train.init_from.")
    if config.train.init_from is not None and not config.model.pretrained:
        raise UserError("train.init_from contradicts model.pretrained=false. Unset one of them.")


def _validate_layout(config: Config, settings: Settings) -> None:
    if settings.layout == STREAM and not suits_one_stream(config):
        raise UserError(
            "One stream hides every token, and writes one at a time. Unset model.layout, or leave "
            "model.block_size and placeholders.strategy as they were."
        )
    layout = settings.layout or (STREAM if suits_one_stream(config) else "block")
    if config.model.slot_layers and not LAYOUTS[layout].encodes_source_first:
        raise UserError(
            "model.slot_layers is only for model.layout=stream or any. Unset one of them."
        )
    if answers.parse(settings.decisions) and _source_sees_slots(settings):
        raise UserError(
            f"In the {settings.layout} layout, [CLS] would see the answer that model.decisions "
            "is to predict. Add --config.model.layout=block, or unset it."
        )


def _source_sees_slots(settings: Settings) -> bool:
    """Reads the layout's mask for a source of two tokens and four slots."""
    layout = LAYOUTS[settings.layout or "block"](settings.block_size)
    source = Padded(jnp.ones((1, 2), int), jnp.array([2]))
    slots = jnp.ones((1, 4), int)
    mask = layout.training_sequence(source, slots, slots).mask
    return bool(mask[:, :2, 2:].any())


def _validate_kind(config: Config) -> None:
    kind = config.model.kind
    network = network_class(kind)
    if config.model.layers and not network.has_own_layers:
        raise UserError(f"The backbone sets the layers of model.kind={kind}. Unset model.layers.")
    trains_a_part = config.model.lora_rank or config.train.freeze not in (None, "nothing")
    if trains_a_part and not network.has_placeholders:
        raise UserError(
            f"model.lora_rank and train.freeze are not for the kind {kind}. Unset them."
        )


def refuse_unused_keys(config: Config, has_dev: bool) -> None:
    """Refuses a key that would do nothing in this run, so that nobody believes that it did.

    A value that the default or the paper's config has may have come from there, and may stay.
    """
    given = values_of(config)
    defaults = values_of(Config())
    papers = values_of(config_files.read(config_files.shipped()["dd"]))
    unused = [*_unused_by_model(config), *_unused_by_data(config), *_unused_by_run(config, has_dev)]
    for keys, circumstance in unused:
        for key in keys:
            if given[key] not in (defaults[key], papers[key]):
                raise UserError(f"{key} has no effect {circumstance}. Leave it out.")


def _unused_by_model(config: Config) -> Iterator[_Unused]:
    model = config.model
    if not network_class(model.kind).has_placeholders:
        keys = ["model.layout", "model.block_size", "model.decisions", "placeholders.strategy"]
        yield [*keys, "model.slot_layers", *_PLACEHOLDER_KEYS], f"on the baseline {model.kind}"
    if model.kind != "rnn":
        yield ["model.attention"], "unless model.kind is rnn"

    if model.layout != "any":
        yield ["placeholders.far_share"], "without --order any"

    hides_every_token = placeholders.teaches_every_token(config.placeholders, model.block_size)
    if model.layout in ("full", "any"):
        yield ["model.block_size"], "unless model.layout is block"
    elif hides_every_token and not config.train.init_from:  # A parent may bring its own blocks.
        cure = "For the paper's placeholders, set model.layout=full"
        yield _PLACEHOLDER_KEYS, f"in blocks of 1, where every token is hidden. {cure}"
    if config.placeholders.strategy == "bernoulli":
        yield ["placeholders.std"], "with placeholders.strategy=bernoulli"
    if config.placeholders.strategy == "all":
        yield ["placeholders.mean", "placeholders.std"], "with placeholders.strategy=all"


def _unused_by_data(config: Config) -> Iterator[_Unused]:
    data = config.data
    if data.task != "sudoku":
        yield ["data.size", "data.clues"], "unless data.task is sudoku"
    if TASKS[data.task].is_of_pairs and data.task != "sudoku":
        yield ["data.seed"], "on pairs, whose split goes by a hash. The run's seed is train.seed"
    else:
        keys = ["data.source", "data.target", "data.fields", "data.lists", "data.sheet"]
        yield keys, f"with data.task={data.task}"
    if data.task == "tfds":
        yield ["data.encoding", "data.sheet"], "with data.task=tfds"
    if data.fields:
        yield ["data.target"], "beside data.fields"
    if data.records and data.phrases:
        yield ["data.phrases"], "with data.records"
    if not data.exact_text:
        yield ["data.marks"], "without data.exact_text"
    has_forms = data.exact_text and not data.marks
    if data.letters and not has_forms:
        yield ["data.letters"], "without forms"
    if data.phrases and not has_forms:
        yield ["data.phrases"], "without forms"


def _unused_by_run(config: Config, has_dev: bool) -> Iterator[_Unused]:
    train = config.train
    if train.steps:
        yield ["train.minutes"], "beside train.steps"
    if train.init_from:
        yield ["model.revision"], "with train.init_from"
    is_baseline = not network_class(config.model.kind).has_placeholders
    if train.optimizer == "muon" and (config.model.lora_rank or is_baseline):
        yield ["train.optimizer"], "with LoRA or a baseline, which Adam trains"
    if is_baseline:
        yield ["train.head_rate_factor"], "on a baseline"
    if not has_dev:
        yield ["train.eval_every"], "without a dev set to score"
