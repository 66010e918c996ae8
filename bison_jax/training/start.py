"""A run starts from a pretrained backbone, or from its parent, which is a trained model."""

from typing import NamedTuple

import numpy as np
from etils import epath

from bison_jax.config import AUTO, BERT_BASE, Config, ModelConfig
from bison_jax.errors import UserError
from bison_jax.inference.assembly import assemble
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import SavedModel, find_model
from bison_jax.method.heads import decide
from bison_jax.method.network import network_class
from bison_jax.models import hub
from bison_jax.models.layers import Params
from bison_jax.runtime import log
from bison_jax.settings import Settings


class Start(NamedTuple):
    config: Config
    folder: epath.Path  # of the backbone, or of the parent. It may lack the weights.
    model: Model  # without weights
    parent: SavedModel | None

    def initial_params(self) -> Params:
        """Returns the weights that are given, and random ones for the rest."""
        return self.model.network.complete_params(self.given_params(), self.config.train.seed)

    def given_params(self) -> Params:
        """Reads the weights of the parent or of the backbone. A run from scratch has none."""
        if self.parent:
            parent = self.parent.without_weights()
            params = parent.network.load_params(self.folder)
            if parent.codec.answers != self.model.codec.answers:  # Its decisions are other ones.
                params.pop(decide.NAME, None)
            return params
        folder = self._fetch_backbone()
        return self.model.network.pretrained_params(folder) if folder else {}

    def pretrained_embeddings(self) -> np.ndarray | None:
        """Reads the backbone's word embeddings, if the run starts from those."""
        folder = None if self.parent else self._fetch_backbone()
        if folder is None:
            return None
        with log.silenced(True):  # The weights are read again to train, and described then.
            params = self.model.network.pretrained_params(folder)
        return params["words"]["embedding"]

    def _fetch_backbone(self) -> epath.Path | None:
        """Returns the folder with the backbone's weights, unless the run is from scratch."""
        chosen = self.config.model
        if not (chosen.pretrained and self.model.network.is_pretrained):
            return None
        return hub.local_folder(backbone_name(chosen), True, chosen.revision)


def open_start(config: Config, parent: SavedModel | None) -> Start:
    """Opens the encoder and the tokeniser. The config's layout must be chosen by now."""
    folder = start_folder(config, parent)
    model = assemble(
        folder, Settings.from_config(config), config.model, is_trained=parent is not None
    )
    return Start(config, folder, model, parent)


def start_folder(config: Config, parent: SavedModel | None) -> epath.Path:
    """Returns the local folder that describes the encoder. No weights are fetched for it."""
    if parent:
        return parent.folder
    return hub.local_folder(backbone_name(config.model), False, config.model.revision)


def find_parent(config: Config) -> SavedModel | None:
    name = config.train.init_from or config.train.update
    if name is None:
        return None
    parent = find_model(name)
    if config.train.init_from is None and parent.statistics.has_folds:
        return None  # It knows every old row, so an update that began with it could not be judged.
    kind = parent.settings.kind
    if kind != config.model.kind:
        raise UserError(f"train.init_from is of the kind {kind}. Add --config.model.kind={kind}.")
    return parent


def backbone_name(model: ModelConfig) -> str:
    """Returns the hub name or the folder. In a baseline, bert-base stands for its own backbone."""
    if model.name in (AUTO, BERT_BASE):
        return network_class(model.kind).usual_backbone
    return model.name


def effective_settings(config: Config) -> Settings:
    """Returns a model's settings, without those that its kind has no use for."""
    return network_class(config.model.kind).effective_settings(Settings.from_config(config))
