"""These rules follow from a config's other keys and from the parent, without a look at the data."""

from collections.abc import Iterator

from bison_jax.config import Config
from bison_jax.method.layouts import LAYOUTS
from bison_jax.settings import Settings
from bison_jax.training.choosing.recipe import Choice

STREAM = "stream"


def starting_weights(config: Config, parent: Settings | None) -> Iterator[Choice]:
    reason = "An update starts from the model of the run that it adds to."
    if parent:
        yield Choice({"train.init_from": config.train.update}, reason)


def layout(config: Config, parent: Settings | None) -> Iterator[Choice]:
    if config.model.layout is not None:
        return
    if parent and parent.layout != STREAM and config.model.block_size == 1:
        values = {"model.layout": parent.layout, "model.block_size": parent.block_size}
        yield Choice(values, "A child keeps the layout of its parent.")
    elif suits_one_stream(config):
        yield Choice({"model.layout": STREAM}, "One stream trains and writes fastest.")
    else:
        reason = "A block size or a placeholder strategy is set, which one stream cannot follow."
        yield Choice({"model.layout": "block"}, reason)


def parents_code(config: Config, parent: Settings | None) -> Iterator[Choice]:
    if parent is None:
        yield Choice({"data.marks": False}, "A new model keeps case and spacing in forms.")
        return
    values: dict[str, object] = {
        "data.marks": parent.exact_text and parent.marks,
        "data.records": parent.records,
        "data.letters": parent.letters,
        "data.phrases": parent.phrases,
        "model.character_pointer": parent.character_pointer,
    }
    if has_aids(config):
        values["model.slot_layers"] = parent.slot_layers
    yield Choice(values, "A child reads and writes as its parent did.")


def cutting(config: Config, parent: Settings | None) -> Iterator[Choice]:
    limits_sources = config.data.max_source_length is not None
    limits_targets = config.data.max_target_length is not None
    if limits_sources and limits_targets:
        cut = "both"
    elif limits_sources:
        cut = "sources"
    elif limits_targets:
        cut = "targets"
    else:
        cut = "nothing"
    yield Choice({"data.cut": cut}, "A text is cut only to a limit that you have set.")


def privacy(config: Config, parent: Settings | None) -> Iterator[Choice]:
    reason = "The embeddings of rare tokens stay as they are, or they would give secrets away."
    yield Choice({"train.freeze_rare": True}, reason)


def suits_one_stream(config: Config) -> bool:
    """Tells whether the other keys allow one stream, which hides and writes tokens one by one."""
    return config.model.block_size == 1 and config.placeholders.strategy == "auto"


def is_one_stream(config: Config) -> bool:
    return config.model.layout == STREAM


def has_aids(config: Config) -> bool:
    """Tells whether a run has a layout of `train FILE`, in which the aids were measured."""
    return LAYOUTS[config.model.layout or "block"].encodes_source_first


def is_any_order(config: Config) -> bool:
    return has_aids(config) and not is_one_stream(config)
