"""A model is assembled from a folder and some settings: first its codec, then its network."""

from collections.abc import Collection
from dataclasses import replace

from etils import epath

from bison_jax.codec import codec_class
from bison_jax.config import AUTO, ModelConfig, check_value
from bison_jax.errors import UserError, check_choice, first_line
from bison_jax.inference.model import Model
from bison_jax.method import placeholders
from bison_jax.method.layouts import LAYOUTS
from bison_jax.method.network import KINDS, Network, network_class
from bison_jax.runtime import devices
from bison_jax.settings import Settings
from bison_jax.tasks import TASKS
from bison_jax.text import marks

_CHOICES: dict[str, Collection[str]] = {
    "model.kind": KINDS,
    "model.layout": LAYOUTS,
    "data.task": TASKS,
    "placeholders.strategy": placeholders.STRATEGIES,
}


def check_setting(key: str, value: object, name: str | None = None) -> None:
    """Checks a value's type and range, and that a named choice is in its table."""
    check_value(key, value, name)
    is_users_function = key == "placeholders.strategy" and ":" in str(value)
    if key in _CHOICES and value is not None and not is_users_function:
        check_choice(name or key, value, _CHOICES[key])


def assemble(
    folder: epath.Path, settings: Settings, chosen: ModelConfig, is_trained: bool
) -> Model:
    """Builds the model of a backbone or of a trained one, without weights and with a whole head."""
    network = read_network(folder, settings, chosen)
    settings = network.effective_settings(settings)
    tokenizer = network.tokenizer(folder)
    if tokenizer.size > network.config.vocab_size:
        raise UserError(
            f"The tokeniser in {folder} has {tokenizer.size} tokens, but the model only "
            f"{network.config.vocab_size}. Use the tokeniser that belongs to the model."
        )
    _check_lengths(settings, network.config.positions)
    kind = codec_class(settings)
    if kind.needs_marks and marks.FIRST_KEY not in network.description:
        network = _with_room_for_marks(network)
    first = network.description.get(marks.FIRST_KEY)
    if first is not None:
        if type(first) is not int or not 0 <= first <= network.config.vocab_size - marks.COUNT:
            raise UserError(f"{folder / 'config.json'} is damaged. Restore the file.")
        tokenizer = tokenizer.with_marks(first)
    codec = kind(settings, tokenizer, network.config.positions, network.config.vocab_size)
    if is_trained:
        codec = codec.restored(folder)
    return Model(codec, network.built_for(codec), params={})


def read_network(folder: epath.Path, settings: Settings, chosen: ModelConfig) -> Network:
    """Reads an encoder's config.json. The network has no layout, hints or head yet."""
    try:
        network = network_class(settings.kind).read(folder, chosen)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{folder / 'config.json'} describes no model: {first_line(error)}. Restore the file."
        ) from error
    dtype = devices.compute_dtype(settings.dtype)
    network = network.with_config(dtype=dtype, fused_attention=devices.fused_attention(dtype))
    if chosen.dropout is None:
        return network
    rate = 0.0 if chosen.dropout == AUTO else chosen.dropout
    return network.with_config(dropout=rate, attention_dropout=rate)


def _with_room_for_marks(network: Network) -> Network:
    first = network.config.vocab_size
    marked = replace(network, description=network.description | {marks.FIRST_KEY: first})
    return marked.with_vocab_size(first + marks.COUNT)


def _check_lengths(settings: Settings, positions: int) -> None:
    """Refuses limits past the encoder's positions. JAX would not complain of such an index."""
    source = settings.max_source_length
    target = settings.max_target_length
    if LAYOUTS[settings.layout].shares_positions:
        if source and target and source + target > positions:
            raise UserError(
                f"data.max_source_length ({source}) and data.max_target_length ({target}) add up "
                f"to more than the backbone's {positions} positions. Lower one of them."
            )
        return
    for side, limit in (("source", source), ("target", target)):
        if limit and limit > positions:
            raise UserError(
                f"data.max_{side}_length ({limit}) is more than the backbone's {positions} "
                "positions. Lower it, or unset it."
            )
