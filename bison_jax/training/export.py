"""Any checkpoint that a run has kept can be saved as a model of its own."""

import dataclasses
import logging

from etils import epath

from bison_jax.config import Config
from bison_jax.errors import UserError
from bison_jax.formats import CARD_FILE
from bison_jax.inference.saved_model import save_model
from bison_jax.runtime import new_folder, storage
from bison_jax.tasks import splits
from bison_jax.training import updating
from bison_jax.training.judging import model_card
from bison_jax.training.running.preparing import prepare
from bison_jax.training.workdir import checkpoints
from bison_jax.training.workdir.identity import (
    Identity,
    saved_recipe,
    weights_fingerprint,
)
from bison_jax.training.workdir.place import Place

_log = logging.getLogger(__name__)


def export(place: Place, config: Config, step: int | None, folder: epath.Path) -> None:
    """Saves the checkpoint of a step, or else the latest, as a model in `folder`."""
    kept_steps = place.checkpoint_steps()
    if step is None:
        step = max(kept_steps, default=0)
    if step not in kept_steps:
        listed = ", ".join(str(kept) for kept in kept_steps) or "none"
        raise UserError(f"{place.path} has no checkpoint of step {step}. It has: {listed}.")

    # A checkpoint has only the weights that train, so the data and the backbone are read again.
    data = updating.splits_for(place.path, config, may_use_kept_rows=True)
    identity = Identity(config, splits.fingerprint(data))
    identity.check(place.path)
    recipe = saved_recipe(place.path, config)
    assert recipe
    run = prepare(recipe, data)
    given = run.start.given_params()
    identity.check_backbone(place.path, run.model, weights_fingerprint(given))

    seed = config.train.seed
    shares = run.trainable.split(run.model.network.complete_params(given, seed), seed)
    place.open_checkpoint(step)
    trained = checkpoints.trained_params(place.folder / "state", step)
    params = run.trainable.merge(shares._replace(trained=trained))

    with new_folder.making(folder) as partial:
        save_model(partial, dataclasses.replace(run.model, params=params), step)
        storage.write_text(partial / CARD_FILE, model_card.text(run, step, {}))
    _log.info("The model of step %d is in %s.", step, folder)
