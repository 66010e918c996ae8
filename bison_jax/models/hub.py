"""From a folder's path, a gs:// path or a name on the Hugging Face hub to a local folder."""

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

_DESCRIPTION = [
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


class _NoBar(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["disable"] = True
        super().__init__(*args, **kwargs)


def local_folder(
    name: str, with_weights: bool, revision: str | None = None, more: Sequence[str] = ()
) -> epath.Path:
    """The folder `name`, or else the hub's cache of that repository, with `more` of its files."""
    path = os.path.expanduser(name)
    if revision and (storage.is_remote(name) or os.path.exists(path)):
        raise UserError(f"model.revision is for a model on the hub, and not for {name}. Unset it.")
    if storage.is_remote(name):
        return _copy_of(storage.reachable(name), with_weights)
    if os.path.isdir(path):
        return epath.Path(path)
    if os.path.exists(path):
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    if os.path.isdir(path.partition("/")[0] or "/"):
        raise UserError(f"There is no folder {name}. Check the path.")
    if not with_weights:
        return _fetch(name, _DESCRIPTION, revision)
    # A repository may hold the weights in several formats; only the first that is there is fetched.
    for file in tensor_files.READERS:
        whole_or_shards = [file, f"{file}.index.json", file.replace(".", "-*.")]
        folder = _fetch(name, [*whole_or_shards, *_DESCRIPTION, *more], revision)
        if tensor_files.holds(folder, file):
            break
    return folder


def commit_of(name: str, folder: epath.Path) -> str | None:
    """If `local_folder` found that name on the hub, which keeps each commit in a folder."""
    return (
        None if storage.is_remote(name) or os.path.isdir(os.path.expanduser(name)) else folder.name
    )


def _copy_of(remote: epath.Path, with_weights: bool) -> epath.Path:
    """Fetched anew each time, since a run may have replaced it, and deleted when Python exits."""
    if not (remote / "config.json").exists():
        raise UserError(f"{remote} has no config.json. Give a model folder, or a workdir.")
    folder = epath.Path(tempfile.mkdtemp(prefix="bison-model-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for file in remote.iterdir():
        if file.name in _DESCRIPTION or (
            with_weights and file.suffix in (".safetensors", ".json", ".msgpack", ".bin")
        ):
            storage.copy(file, folder / file.name)
    return folder


def _fetch(name: str, files: list[str], revision: str | None) -> epath.Path:
    try:
        # A progress bar is for a download, not for a look at what is there already.
        cached = huggingface_hub.try_to_load_from_cache(name, files[0], revision=revision)
        bar = _NoBar if isinstance(cached, str) else None
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=files, tqdm_class=bar
        )
        return epath.Path(str(folder))
    except Exception as error:  # The HTTP library and its errors change with the hub's version.
        errors = huggingface_hub.errors
        if any(isinstance(each, errors.GatedRepoError) for each in (error, error.__cause__)):
            raise UserError(
                f"{name} is gated. Accept its terms on the Hugging Face hub, and set HF_TOKEN to "
                "a token of that account."
            ) from error
        raise UserError(
            f"{name} is not a folder, and the Hugging Face hub did not give it "
            f"({first_line(error)}). Check the path, name or revision, and the network. "
            "A private model needs HF_TOKEN."
        ) from error
