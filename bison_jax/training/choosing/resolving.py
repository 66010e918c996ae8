"""The keys that a config may leave unset, and the rows that do not fit a run's limits."""

import logging
import math
from collections.abc import Mapping

import numpy as np

from bison_jax.codec import Codec
from bison_jax.config import AUTO, Config, ModelConfig, values_of, with_values
from bison_jax.errors import UserError
from bison_jax.inference.model import Model
from bison_jax.method.layouts import LAYOUTS
from bison_jax.runtime import devices
from bison_jax.settings import Settings
from bison_jax.training.running import optimizer
from bison_jax.training.running.corpus import Corpus

_log = logging.getLogger(__name__)
_FEW = 0.05  # the share of the training rows that may be left out
_SMALLEST_BATCH, _LARGEST_BATCH, _FEWEST_STEPS = 16, 256, 100
_CUTS = {(False, False): "nothing", (True, False): "sources", (False, True): "targets"}


def before_the_data(config: Config, parent: Settings | None) -> Config:
    """With what follows from the other keys, and from the parent's settings."""
    data, model = config.data, config.model
    is_open = model.layout is None and model.block_size == ModelConfig.block_size
    if parent and is_open and parent.layout != "stream":
        inherited = {"model.layout": parent.layout, "model.block_size": parent.block_size}
        config = with_values(config, inherited)
    if parent:
        kept: dict[str, object] = {"data.letters": parent.letters, "data.phrases": parent.phrases}
        if model.layout in (None, "stream") and suits_one_stream(config):
            kept["model.slot_layers"] = parent.slot_layers
        config = where_unset(config, kept)
    if model.dropout == AUTO:
        config = with_values(config, {"model.dropout": 0.0})
    is_set = (data.max_source_length is not None, data.max_target_length is not None)
    usual = {
        "model.layout": "stream" if suits_one_stream(config) else "block",
        "data.marks": bool(parent and parent.exact_text and parent.marks),
        "data.cut": _CUTS.get(is_set, "both"),
        "train.freeze_rare": True,
        "train.init_from": config.train.update,
    }
    return where_unset(config, usual)


def suits_one_stream(config: Config) -> bool:
    return config.model.block_size == 1 and config.placeholders.strategy == "auto"


def from_the_data(config: Config, model: Model, train: Corpus, parent: Settings | None) -> Config:
    data, positions, encoder = config.data, model.codec.positions, model.network.config
    source_limit = slot_count = positions
    kind = optimizer.usual_kind(encoder, rank := config.model.lora_rank)
    if not (is_one_stream := LAYOUTS[model.settings.layout].is_one_stream):
        # The two sides share the positions. In the full layout each slot costs time in every
        # example, so T gives up the longest targets.
        share = 100 if model.settings.layout == "block" else 99.5
        needed = np.percentile(train.targets.lengths, share, method="higher") + 1
        if parent and parent.layout != "stream":
            needed = max(needed, parent.max_target_length)
        room = positions - (data.max_source_length or positions // 2)
        slot_count = data.max_target_length or max(min(8 * math.ceil(needed / 8), room), 2)
        source_limit = max(positions - slot_count, 3)
    usual = {
        "data.max_target_length": slot_count,
        "data.max_source_length": source_limit,
        "train.batch_size": usual_batch_size(len(train.sources.lengths)),
        "train.learning_rate": optimizer.usual_rate(encoder.width, encoder.layers, rank),
        "train.optimizer": kind if is_one_stream else "adam",
    }
    return where_unset(config, usual)


def usual_batch_size(rows: int) -> int:
    """Enough to keep accelerators at work, as long as an epoch keeps a hundred steps."""
    if devices.platform() == "cpu":
        return _SMALLEST_BATCH
    most = max(rows // _FEWEST_STEPS // _SMALLEST_BATCH, 1) * _SMALLEST_BATCH
    return min(busy_batch_size(devices.all_device_count(), devices.memory_scale()), most)


def busy_batch_size(device_count: int, memory_scale: int) -> int:
    return min(_SMALLEST_BATCH * device_count * memory_scale, _LARGEST_BATCH)


def rows_that_fit(codec: Codec, train: Corpus) -> np.ndarray:
    """Those that are whole within the limits, or may be cut to them."""
    settings, count = codec.settings, len(train.sources.lengths)
    sides = {
        "source": (train.sources, settings.max_source_length - 2, settings.cuts_sources),
        "target": (train.targets, settings.max_target_length - 1, settings.cuts_targets),
    }
    fits, faults = np.ones(count, bool), []
    for side, (column, most, may_cut) in sides.items():
        if not may_cut and (is_long := column.lengths > most).any():
            fits &= ~is_long
            faults.append(
                f"{is_long.sum()} have a {side} of more than {most} tokens "
                f"(the first is number {is_long.argmax() + 1})"
            )
    found = f"Of the {count} training rows, {' and '.join(faults)}."
    if count - fits.sum() > max(_FEW * count, min(count - 1, 1)):
        raise UserError(
            f"{found} Split them into shorter pairs, or choose an encoder with more positions, "
            "such as --config.model.name=answerdotai/ModernBERT-base. To train on what fits of "
            "each, add --config.data.cut=both."
        )
    if faults:
        _log.warning("%s They are left out.", found)
    return np.flatnonzero(fits)


def where_unset(config: Config, usual: Mapping[str, object]) -> Config:
    given = values_of(config)
    return with_values(config, {key: x for key, x in usual.items() if given[key] is None})
