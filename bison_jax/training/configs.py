"""Finding a config by name or file, and checking one."""

import runpy
import traceback
from pathlib import Path

from bison_jax.config import Config, mark_as_shipped
from bison_jax.errors import UserError, first_line, suggest


def read(name: str) -> Config:
    shipped = _shipped_configs()
    path = shipped.get(name, Path(name))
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
    if path.resolve() in map(Path.resolve, shipped.values()):
        mark_as_shipped(config)
    return config


def validate(config: Config) -> None:
    """Raises `UserError` for the first value that is wrong, or that contradicts another."""
    from bison_jax.inference.spec import Settings  # The tables of choices need JAX.
    from bison_jax.kinds import KINDS
    from bison_jax.method import placeholders
    from bison_jax.training import partial

    settings = Settings.of(config)
    kind = settings.kind
    if settings.answers and settings.layout == "full":
        raise UserError(
            "In the full layout, [CLS] would see the answer that model.decisions is to predict. "
            "Add --config.model.layout=block, or unset it."
        )
    if config.model.layers and not KINDS[kind].has_own_layers:
        raise UserError(f"The backbone sets the layers of model.kind={kind}. Unset model.layers.")
    if ":" in config.placeholders.strategy:
        placeholders.check(config.placeholders)
    if kind != "bison" and partial.is_asked_for(config):
        raise UserError(
            f"model.lora_rank and train.freeze are not for the kind {kind}. Unset them."
        )
    if config.train.init_from is not None and not config.model.pretrained:
        raise UserError("train.init_from contradicts model.pretrained=false. Unset one of them.")


def _shipped_configs() -> dict[str, Path]:
    # A wheel carries configs/ inside the package; a checkout has it beside the package.
    package = Path(__file__).parent.parent
    folder = package / "_configs" if (package / "_configs").is_dir() else package.parent / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.py"))}
