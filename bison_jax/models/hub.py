"""Finds a model's local folder from a path, a gs:// path or a name on the Hugging Face hub."""

import atexit
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

import huggingface_hub
import huggingface_hub.errors
from etils import epath
from tqdm.auto import tqdm

from bison_jax.errors import UserError, first_line
from bison_jax.models import tensor_files
from bison_jax.runtime import storage

_CONFIG_AND_TOKENIZER_FILES = [
    "config.json",
    "bison.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
]
_WEIGHT_SUFFIXES = (".safetensors", ".json", ".msgpack", ".bin")  # An index of shards is JSON.


class _HiddenProgressBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def local_folder(
    name: str, with_weights: bool, revision: str | None = None, extra_files: Sequence[str] = ()
) -> epath.Path:
    """Returns the folder `name`, a copy of it if it is remote, or else the hub's cache of it.

    `extra_files` has patterns for further files to fetch from the hub along with the weights.
    """
    path = os.path.expanduser(name)
    if revision and (storage.is_remote(name) or os.path.exists(path)):
        raise UserError(f"model.revision is for a model on the hub, and not for {name}. Unset it.")
    if storage.is_remote(name):
        return _copy_to_temporary_folder(storage.reachable_path(name), with_weights)
    if os.path.isdir(path):
        return epath.Path(path)
    if os.path.exists(path):
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    # A name that starts with an existing folder is a mistyped path, and not meant for the hub.
    top_folder = path.partition("/")[0] or "/"
    if os.path.isdir(top_folder):
        raise UserError(f"There is no folder {name}. Check the path.")

    if not with_weights:
        return _fetch(name, _CONFIG_AND_TOKENIZER_FILES, revision)
    # A repository may hold the weights in several formats; only the first that is there is fetched.
    for file_name in tensor_files.READERS:
        shard_pattern = file_name.replace(".", "-*.")  # as in model-00001-of-00002.safetensors
        weight_files = [file_name, tensor_files.shard_index_name(file_name), shard_pattern]
        folder = _fetch(name, [*weight_files, *_CONFIG_AND_TOKENIZER_FILES, *extra_files], revision)
        if tensor_files.has_file_or_shards(folder, file_name):
            break
    return folder


def commit_of(name: str, folder: epath.Path) -> str | None:
    """Returns the commit that `local_folder` fetched, or None if `name` is not on the hub."""
    if storage.is_remote(name) or os.path.isdir(os.path.expanduser(name)):
        return None
    return folder.name  # The hub's cache names each folder after its commit.


def _copy_to_temporary_folder(remote: epath.Path, with_weights: bool) -> epath.Path:
    """Copies the model anew each time, since a run may have replaced it.

    The copy is deleted when Python exits.
    """
    if not (remote / "config.json").exists():
        raise UserError(f"{remote} has no config.json. Give a model folder, or a workdir.")
    folder = epath.Path(tempfile.mkdtemp(prefix="bison-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file in remote.iterdir():
        is_wanted_weight_file = with_weights and file.suffix in _WEIGHT_SUFFIXES
        if file.name in _CONFIG_AND_TOKENIZER_FILES or is_wanted_weight_file:
            storage.copy(file, folder / file.name)
    return folder


def _fetch(name: str, patterns: list[str], revision: str | None) -> epath.Path:
    """Downloads the repository's files that match the patterns, and returns their folder."""
    try:
        # A progress bar is for a download, not for a look at what is there already.
        cached_file = huggingface_hub.try_to_load_from_cache(name, patterns[0], revision=revision)
        bar_class = _HiddenProgressBar if isinstance(cached_file, str) else None
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=patterns, tqdm_class=bar_class
        )
        return epath.Path(str(folder))
    except Exception as error:  # The HTTP library and its errors change with the hub's version.
        gated_error = huggingface_hub.errors.GatedRepoError
        if isinstance(error, gated_error) or isinstance(error.__cause__, gated_error):
            raise UserError(
                f"{name} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN to "
                "a token of that account."
            ) from error
        raise UserError(
            f"{name} is not a folder, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the path, name or revision, and the network. "
            "A private model needs HF_TOKEN."
        ) from error
