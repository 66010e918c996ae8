"""A checkpoint as a model of its own."""

import logging
import os

from etils import epath

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.inference.saved_model import save_model
from bison_jax.runtime import devices, storage
from bison_jax.tasks import load_splits, splits
from bison_jax.training import input_pipeline, model_card
from bison_jax.training.trainer import Trainer
from bison_jax.training.workdir import checkpoints
from bison_jax.training.workdir.identity import Identity
from bison_jax.training.workdir.place import Place

_log = logging.getLogger(__name__)


def export(place: Place, config: Config, step: int | None, output: str) -> None:
    """The data and the backbone are read again: a checkpoint has only the weights that train."""
    folder, kept = epath.Path(os.path.abspath(os.path.expanduser(output))), place.kept_steps()
    if "://" in output or (folder.exists() and (folder.is_file() or any(folder.iterdir()))):
        raise UserError(f"--output {output} must be a local folder that is new or empty.")
    step = max(kept, default=0) if step is None else step
    if step not in kept:
        listed = ", ".join(map(str, kept)) or "none"
        raise UserError(f"{place.path} has no checkpoint of step {step}. It has: {listed}.")
    data = load_splits(config.data)
    identity = Identity(config, splits.fingerprint(data))
    identity.check(place.path)
    inputs = input_pipeline.prepare(config, data, with_weights=True)
    identity.check_backbone(place.path, inputs.spec.backbone_fingerprint())
    trainer = Trainer(inputs.config, inputs.spec, inputs.batches, inputs.used)
    trainer.start(inputs.start.params(config))
    place.open_checkpoint(step)
    state, _ = checkpoints.restore(place.folder / "state", step, trainer.optimizer)
    trainer.end_with(step, state.params, is_whole=False)

    folder.parent.mkdir(parents=True, exist_ok=True)
    save_model(folder, inputs.spec, devices.first_copy(trainer.params), step)
    card = model_card.text(inputs.config, step, len(data["train"]), {})
    storage.write_text(folder / model_card.FILE, card)
    _log.info("The model of step %d is in %s.", step, folder)
