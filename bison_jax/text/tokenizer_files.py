"""Opening and saving a tokeniser: a backbone's, or the copy that a trained model keeps."""

import functools
import json
import logging
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import tokenizers
from etils import epath

from bison_jax.errors import UserError, first_line
from bison_jax.runtime import storage

_log = logging.getLogger(__name__)
_RULES_FILE, _CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
_ROLES = ("cls", "sep", "mask", "pad", "unk", "eos")
_CASED_SHARE = 0.02  # of the words; an uncased vocabulary may have a few


class Opened(NamedTuple):
    backend: Any  # of the tokenizers library
    ids: dict[str, int | None]  # of the special tokens, by role
    save: Callable[[epath.Path], None]


def of_backbone(folder: epath.Path, usual_class: str) -> Opened:
    # Without this check transformers builds a tokeniser that knows no word.
    if not any((folder / name).exists() for name in (_RULES_FILE, "vocab.txt", "vocab.json")):
        raise UserError(f"{folder} has no tokenizer.json or vocab.txt. Add the model's own.")
    try:
        kind = getattr(transformers(), _class_name(folder) or usual_class)
        tokenizer = kind.from_pretrained(os.fspath(folder))
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # The tokenizers library raises the base class.
        raise _unreadable(folder, error) from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(
            f"{kind.__name__} finds no vocabulary in {folder}. Add the model's tokenizer.json, "
            "or name the right tokenizer_class in its tokenizer_config.json."
        )
    _warn_if_cased(folder, backend)
    ids = {role: getattr(tokenizer, f"{role}_token_id") for role in _ROLES}
    return Opened(backend, ids, functools.partial(_save, tokenizer))


def of_trained_model(folder: epath.Path) -> Opened:
    """Its two files say all that transformers has worked out, so that need not be imported."""
    config = storage.read_json(folder / _CONFIG_FILE)
    try:
        backend = tokenizers.Tokenizer.from_file(os.fspath(folder / _RULES_FILE))
        ids = {role: backend.token_to_id(config.get(f"{role}_token") or "") for role in _ROLES}
    except Exception as error:  # as above
        raise _unreadable(folder, error) from error
    return Opened(backend, ids, functools.partial(_save_again, backend, config))


@functools.cache
def transformers() -> ModuleType:
    """Imported late, since it takes seconds, and without its advice to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _unreadable(folder: epath.Path, error: Exception) -> UserError:
    return UserError(f"Cannot read the tokeniser in {folder}: {first_line(error)}. Copy it again.")


def _save(tokenizer: Any, folder: epath.Path) -> None:
    try:
        tokenizer.save_pretrained(os.fspath(folder))
    except Exception as error:  # as above, also for a full disk
        raise OSError(first_line(error)) from error
    # transformers 4 knows the generic class by its old name alone, and 5 by both.
    path = folder / _CONFIG_FILE
    old, new = b'"PreTrainedTokenizerFast"', b'"TokenizersBackend"'
    path.write_bytes(path.read_bytes().replace(new, old))


def _save_again(backend: Any, config: dict[str, Any], folder: epath.Path) -> None:
    storage.write_text(folder / _RULES_FILE, backend.to_str())
    storage.write_json(folder / _CONFIG_FILE, config)


def _class_name(folder: epath.Path) -> str | None:
    """As AutoTokenizer has it, which would take seconds longer to import."""
    for path in (folder / _CONFIG_FILE, folder / "config.json"):
        name = str(json.loads(path.read_bytes()).get("tokenizer_class")) if path.exists() else ""
        if "Tokenizer" in name:
            return name
    return None


def _warn_if_cased(folder: epath.Path, backend: Any) -> None:
    """Without being told otherwise, transformers takes BERT's vocabulary for an uncased one."""
    path = folder / _CONFIG_FILE
    is_told = path.exists() and "do_lower_case" in json.loads(path.read_bytes())
    if is_told or not getattr(backend.normalizer, "lowercase", False):
        return
    words = [piece for piece in backend.get_vocab() if piece.isalpha()]
    if sum(word != word.lower() for word in words) > _CASED_SHARE * len(words):
        _log.warning(
            f"The vocabulary in {folder} has capitals, but its tokeniser lower-cases all text. If "
            'the model is a cased one, put {"do_lower_case": false} in its tokenizer_config.json.'
        )
