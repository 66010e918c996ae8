"""Keys that would do nothing in a run. They are refused, so that nobody believes that they did."""

from collections.abc import Iterator

from bison_jax.config import Config, values_of
from bison_jax.errors import UserError
from bison_jax.method.network import network_class
from bison_jax.method.placeholders import teaches_every_token
from bison_jax.tasks import TASKS
from bison_jax.training import configs

_PLACEHOLDERS = ("placeholders.mean", "placeholders.std", "placeholders.suffix")


def refuse(config: Config, has_dev: bool) -> None:
    """A value that the default or the paper's config has may have come from there, and may stay."""
    given, usual = values_of(config), [values_of(Config()), values_of(configs.read("dd"))]
    for keys, reason in _idle(config, has_dev):
        for key in keys:
            if all(given[key] != values[key] for values in usual):
                raise UserError(f"{key} has no effect {reason}. Leave it out.")


def _idle(config: Config, has_dev: bool) -> Iterator[tuple[tuple[str, ...], str]]:
    model, data, placeholders = config.model, config.data, config.placeholders
    is_baseline = not network_class(model.kind).has_placeholders
    if is_baseline:
        keys = ("model.layout", "model.block_size", "model.decisions", "placeholders.strategy")
        yield (*keys, "model.slot_layers", *_PLACEHOLDERS), f"on the baseline {model.kind}"
    if model.kind != "rnn":
        yield ("model.attention",), "unless model.kind is rnn"
    if model.layout == "full":
        yield ("model.block_size",), "unless model.layout is block"
    elif teaches_every_token(placeholders, model.block_size) and not config.train.init_from:
        cure = "For the paper's placeholders, set model.layout=full"
        yield _PLACEHOLDERS, f"in blocks of 1, where every token is hidden. {cure}"
    if placeholders.strategy in ("bernoulli", "all"):
        idle = _PLACEHOLDERS[1:2] if placeholders.strategy == "bernoulli" else _PLACEHOLDERS[:2]
        yield idle, f"with placeholders.strategy={placeholders.strategy}"
    if TASKS[data.task].is_of_pairs:
        yield ("data.seed",), "on pairs, whose split goes by a hash. The run's seed is train.seed"
    else:
        yield ("data.source", "data.target", "data.sheet"), f"with data.task={data.task}"
    if data.task == "tfds":
        yield ("data.encoding", "data.sheet"), "with data.task=tfds"
    if not data.exact_text:
        yield ("data.marks",), "without data.exact_text"
    if data.marks or not data.exact_text:
        switched_on = (x for x in ("letters", "phrases") if getattr(data, x))
        yield tuple(f"data.{name}" for name in switched_on), "without forms"
    if config.train.steps:
        yield ("train.minutes",), "beside train.steps"
    if config.train.init_from:
        yield ("model.revision",), "with train.init_from"
    if config.train.optimizer == "muon" and (model.lora_rank or is_baseline):
        yield ("train.optimizer",), "with LoRA or a baseline, which Adam trains"
    if not has_dev:
        yield ("train.eval_every",), "without a dev set to score"
