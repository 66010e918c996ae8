"""Finds a model's local folder from a path, a gs:// path or a name on the Hugging Face hub."""

import atexit
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import huggingface_hub
import huggingface_hub.errors
from etils import epath
from tqdm.auto import tqdm

from bison_jax.errors import UserError, first_line
from bison_jax.models import tensor_files
from bison_jax.runtime import storage

_log = logging.getLogger(__name__)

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
# The models that this package names are theirs. A local folder of such a name hides none of them.
_PUBLISHERS = (
    "FacebookAI",
    "almanach",
    "answerdotai",
    "cross-encoder",
    "distilbert",
    "google",
    "google-bert",
    "openai-community",
    "sentence-transformers",
)

# The hub has this long to answer. It has longer where there is no cached copy to fall back on.
_WAIT_SECONDS_IF_CACHED = 10.0
_WAIT_SECONDS = 30.0
_ANSWER_LIFETIME_SECONDS = 60.0  # A run asks for one model several times, and waits only once.
_REFUSALS = (huggingface_hub.errors.HfHubHTTPError, huggingface_hub.errors.HFValidationError)


class _Answer(NamedTuple):
    came_in_time: bool
    expiry: float  # in monotonic time


_answers: dict[str, _Answer] = {}  # by the model's name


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
    if revision and not _is_on_hub(name):
        raise UserError(f"model.revision is for a model on the hub, and not for {name}. Unset it.")
    if storage.is_remote(name):
        return _copy_to_temporary_folder(storage.reachable_path(name), with_weights)
    if not _is_on_hub(name):
        return _existing_folder(name)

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
    if not _is_on_hub(name):
        return None
    return folder.name  # The hub's cache names each folder after its commit.


def _is_on_hub(name: str) -> bool:
    """Tells whether a name is meant for the hub, and not as a path."""
    if storage.is_remote(name):
        return False
    path = os.path.expanduser(name)
    top_folder, _, rest = path.partition("/")
    if top_folder in _PUBLISHERS and rest and "/" not in rest:
        is_local_model = any(os.path.exists(f"{path}/{part}") for part in ("config.json", "model"))
        return not is_local_model
    # A name that starts with an existing folder is a mistyped path.
    return not (os.path.exists(path) or os.path.isdir(top_folder or "/"))


def _existing_folder(name: str) -> epath.Path:
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        return epath.Path(path)
    if os.path.exists(path):
        raise UserError(f"{name} is a file. Give the folder that holds the model.")
    raise UserError(f"There is no folder {name}. Check the path.")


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
    is_stalled = False
    try:
        cached_file = huggingface_hub.try_to_load_from_cache(name, patterns[0], revision=revision)
        is_cached = isinstance(cached_file, str)
        is_stalled = not _answers_in_time(name, revision, is_cached)
        # A progress bar is for a download, not for a look at what is there already.
        bar_class = _HiddenProgressBar if is_cached else None
        folder = huggingface_hub.snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            tqdm_class=bar_class,
            local_files_only=is_stalled,
        )
        return epath.Path(str(folder))
    except Exception as error:  # The HTTP library and its errors change with the hub's version.
        _answers.pop(name, None)  # The user may mend the network, and try again at once.
        if is_stalled:
            raise UserError(
                f"The Hugging Face hub does not answer, and the cache has no whole copy of {name}. "
                "Check the network and try again, or give a local folder."
            ) from error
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


def _answers_in_time(name: str, revision: str | None, is_cached: bool) -> bool:
    """Tells whether the hub describes a model, or refuses to, within the time limit.

    The library limits the wait for a file, but not for these two requests, which precede any
    download. So they are first tried in a thread that can be left behind. Without a network they
    fail at once, which is no answer either: the library would then not use its cache for a commit.
    """
    if name in _answers and time.monotonic() < _answers[name].expiry:
        return _answers[name].came_in_time

    answered = threading.Event()

    def ask() -> None:
        try:
            huggingface_hub.model_info(name, revision=revision)
            huggingface_hub.list_repo_files(name, revision=revision)
        except _REFUSALS:
            pass  # The download meets the same error, and reports it.
        except Exception:  # The HTTP library and its errors change with the hub's version.
            return
        answered.set()

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(_WAIT_SECONDS_IF_CACHED if is_cached else _WAIT_SECONDS)
    came_in_time = answered.is_set()
    if is_cached and not came_in_time and not huggingface_hub.is_offline_mode():
        _log.warning("The Hugging Face hub does not answer, so the cached %s is used.", name)
    _answers[name] = _Answer(came_in_time, time.monotonic() + _ANSWER_LIFETIME_SECONDS)
    return came_in_time
