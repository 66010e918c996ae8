"""A checkpoint as a model of its own."""

import dataclasses
import logging

from etils import epath

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.inference.saved_model import save_model
from bison_jax.runtime import storage
from bison_jax.tasks import splits
from bison_jax.training import updating
from bison_jax.training.judging import model_card
from bison_jax.training.running.preparing import prepare
from bison_jax.training.workdir import checkpoints
from bison_jax.training.workdir.identity import Identity, begun_in, weights_fingerprint
from bison_jax.training.workdir.place import Place

_log = logging.getLogger(__name__)


def export(place: Place, config: Config, step: int | None, folder: epath.Path) -> None:
    """The data and the backbone are read again: a checkpoint has only the weights that train."""
    kept = place.kept_steps()
    step = max(kept, default=0) if step is None else step
    if step not in kept:
        listed = ", ".join(map(str, kept)) or "none"
        raise UserError(f"{place.path} has no checkpoint of step {step}. It has: {listed}.")
    begun = begun_in(place.path)
    data = updating.splits_of(config, begun.version)
    identity = Identity(config, splits.fingerprint(data))
    identity.check(place.path)
    run = prepare(config, data, begun)
    given = run.start.given_params(config)
    identity.check_backbone(place.path, run.model, weights_fingerprint(given))
    trainable = run.trainable
    shares = trainable.split(
        run.model.network.completed(given, config.train.seed), config.train.seed
    )
    place.open_checkpoint(step)
    trained = checkpoints.trained_params(place.folder / "state", step)
    params = trainable.merge(shares._replace(trained=trained))

    folder.parent.mkdir(parents=True, exist_ok=True)
    save_model(folder, dataclasses.replace(run.model, params=params), step)
    storage.write_text(folder / model_card.FILE, model_card.text(run, step, {}))
    _log.info("The model of step %d is in %s.", step, folder)
