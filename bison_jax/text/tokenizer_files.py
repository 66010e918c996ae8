"""This module loads and saves a tokeniser: a backbone's, or the copy that a trained model keeps.

A backend is a `Tokenizer` of the tokenizers library.
"""

import functools
import os
from types import ModuleType
from typing import Any

import tokenizers
from etils import epath

from bison_jax.errors import UserError, first_line
from bison_jax.runtime import storage

_TOKENIZER_FILE = "tokenizer.json"
_CONFIG_FILE = "tokenizer_config.json"
_FILES_WITH_VOCABULARY = (_TOKENIZER_FILE, "vocab.txt", "vocab.json")

# By role, the special tokens to look for in a tokeniser whose files do not name them.
_USUAL_SPECIAL_PIECES = {
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("<|endoftext|>", "</s>"),
}

# Even an uncased vocabulary may have capitals in this share of its words.
_MAX_CASED_SHARE_IF_UNCASED = 0.02

# By role, the text of each special token, or None if the vocabulary has none.
SpecialPieces = dict[str, str | None]


def load(folder: epath.Path, usual_class: str) -> tuple[Any, SpecialPieces]:
    """Returns the backend in a folder, and its special tokens.

    If there is a tokenizer.json, it is read as it is, since a class of transformers may rebuild
    it with rules that do not fit.
    """
    # Without this check transformers builds a tokeniser that knows no word.
    if not any((folder / name).exists() for name in _FILES_WITH_VOCABULARY):
        raise UserError(f"{folder} has no tokenizer.json or vocab.txt. Add the model's own.")
    config = _optional_json(folder / "special_tokens_map.json")
    config |= _optional_json(folder / _CONFIG_FILE)
    try:
        if (folder / _TOKENIZER_FILE).exists():
            backend = tokenizers.Tokenizer.from_file(os.fspath(folder / _TOKENIZER_FILE))
        else:
            backend = _build_from_vocabulary(folder, config, usual_class)
        special = {role: _special_piece(backend, config, role) for role in _USUAL_SPECIAL_PIECES}
    except Exception as error:  # The tokenizers library raises the base class.
        raise UserError(
            f"Cannot read the tokeniser in {folder}: {first_line(error)}. Copy it again."
        ) from error
    has_only_special_tokens = backend.get_vocab_size() <= len(set(special.values()))
    if has_only_special_tokens:
        raise UserError(
            f"The tokeniser finds no vocabulary in {folder}. Add the model's tokenizer.json, "
            "or name the right tokenizer_class in its tokenizer_config.json."
        )
    return backend, special


def save(backend: Any, special: SpecialPieces, folder: epath.Path) -> None:
    storage.write_text(folder / _TOKENIZER_FILE, backend.to_str())
    config = {f"{role}_token": piece for role, piece in special.items() if piece}
    # This class reads tokenizer.json as it is, in transformers 4 and 5.
    config["tokenizer_class"] = "PreTrainedTokenizerFast"
    storage.write_json(folder / _CONFIG_FILE, config)


@functools.cache
def import_transformers() -> ModuleType:
    """Imports transformers, which takes seconds, without its advice to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _optional_json(path: epath.Path) -> dict[str, Any]:
    return storage.read_json(path) if path.exists() else {}


def _build_from_vocabulary(folder: epath.Path, config: dict[str, Any], usual_class: str) -> Any:
    """Returns the backend that transformers builds from a bare vocabulary."""
    both_configs = _optional_json(folder / "config.json") | config
    class_name = str(both_configs.get("tokenizer_class"))
    if "Tokenizer" not in class_name:
        class_name = usual_class
    tokenizer_class = getattr(import_transformers(), class_name)
    backend = tokenizer_class.from_pretrained(os.fspath(folder)).backend_tokenizer

    # Unless it is told, transformers takes any vocabulary for an uncased one.
    lowercases = getattr(backend.normalizer, "lowercase", False)
    if "do_lower_case" not in config and lowercases and _has_cased_vocabulary(backend):
        backend.normalizer.lowercase = False
    return backend


def _has_cased_vocabulary(backend: Any) -> bool:
    words = [piece for piece in backend.get_vocab(with_added_tokens=False) if piece.isalpha()]
    cased_count = sum(word != word.lower() for word in words)
    return cased_count > _MAX_CASED_SHARE_IF_UNCASED * len(words)


def _special_piece(backend: Any, config: dict[str, Any], role: str) -> str | None:
    """Returns the special token that the config names, or else a usual one, if it is known."""
    named = config.get(f"{role}_token")
    if isinstance(named, dict):
        named = named.get("content")
    candidates = (named,) if named else _USUAL_SPECIAL_PIECES[role]
    for piece in candidates:
        if backend.token_to_id(piece) is not None:
            return piece
    return None
