"""Finding a config by name, file or workdir, and checking one."""

import runpy
import traceback
from pathlib import Path

from bison_jax.config import Config, values_of
from bison_jax.errors import UserError, first_line, suggest
from bison_jax.runtime import storage
from bison_jax.settings import Settings

USUAL_MINUTES = 5.0  # of the short form of `train`, and of `fit`


def read(name: str) -> Config:
    shipped = _shipped_configs()
    path = shipped.get(name, Path(name))
    if path.expanduser().is_dir() or storage.is_remote(name):
        return of_run(name)
    if not path.is_file():
        raise UserError(f"{name} is no file and no shipped config. {suggest(path.stem, shipped)}")
    try:
        config = runpy.run_path(str(path)).get("get_config", lambda: None)()
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"{place}: {first_line(error)}") from error
    if not isinstance(config, Config):
        raise UserError(f"{path} must define get_config(), which returns a bison_jax.Config.")
    return config


def of_run(workdir: str) -> Config:
    """The config that the run in a workdir began with. Only the first host need have that."""
    from bison_jax.runtime import devices, hosts
    from bison_jax.training.workdir import identity, place_of

    devices.start()
    return hosts.on_first(identity.config_of)(place_of(workdir).path)


def validate(config: Config) -> None:
    """Raises `UserError` for the first value that is wrong, or that contradicts another."""
    from bison_jax.codec import answers
    from bison_jax.inference.assembly import check_setting  # The tables of choices need JAX.
    from bison_jax.method import placeholders
    from bison_jax.method.network import network_class
    from bison_jax.training.choosing.resolving import suits_one_stream

    for key, value in values_of(config).items():
        check_setting(key, value)
    kind = network_class(config.model.kind)
    settings = kind.effective_settings(Settings.of(config))
    if settings.layout == "stream" and not suits_one_stream(config):
        raise UserError(
            "One stream hides every token, and writes one at a time. Unset model.layout, or leave "
            "model.block_size and placeholders.strategy as they were."
        )
    is_one_stream = settings.layout in (None, "stream") and suits_one_stream(config)
    if config.model.slot_layers and not is_one_stream:
        raise UserError("model.slot_layers is only for model.layout=stream. Unset one of them.")
    if config.train.update and config.train.init_from not in (None, config.train.update):
        raise UserError("An update starts from its own run's model. Unset train.init_from.")
    if answers.parse(settings.decisions) and _source_sees_slots(settings):
        raise UserError(
            f"In the {settings.layout} layout, [CLS] would see the answer that model.decisions "
            "is to predict. Add --config.model.layout=block, or unset it."
        )
    if config.model.layers and not kind.has_own_layers:
        raise UserError(
            f"The backbone sets the layers of model.kind={settings.kind}. Unset model.layers."
        )
    trains_a_part = config.model.lora_rank or config.train.freeze not in (None, "nothing")
    if trains_a_part and not kind.has_placeholders:
        raise UserError(
            f"model.lora_rank and train.freeze are not for the kind {settings.kind}. Unset them."
        )
    if ":" in config.placeholders.strategy:
        placeholders.check(config.placeholders)
    if config.train.init_from is not None and not config.model.pretrained:
        raise UserError("train.init_from contradicts model.pretrained=false. Unset one of them.")


def _source_sees_slots(settings: Settings) -> bool:
    import jax.numpy as jnp

    from bison_jax.data.batches import Padded
    from bison_jax.method.layouts import LAYOUTS

    layout, slots = LAYOUTS[settings.layout or "block"](settings.block_size), jnp.ones((1, 4), int)
    mask = layout.training_sequence(Padded(slots[:, :2], jnp.array([2])), slots, slots).mask
    return bool(mask[:, :2, 2:].any())


def _shipped_configs() -> dict[str, Path]:
    # A wheel carries configs/ inside the package; a checkout has it beside the package.
    package = Path(__file__).parent.parent
    folder = package / "_configs" if (package / "_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}
