"""Opening and saving a tokeniser: a backbone's, or the copy that a trained model keeps."""

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import tokenizers
from etils import epath

from bison_jax.errors import UserError, first_line
from bison_jax.runtime import storage

_RULES_FILE, _CONFIG_FILE = "tokenizer.json", "tokenizer_config.json"
# By role, the special tokens of a tokeniser whose files do not name them.
_USUAL_TOKENS = {
    "cls": ("[CLS]", "<s>"),
    "sep": ("[SEP]", "</s>"),
    "mask": ("[MASK]", "<mask>"),
    "pad": ("[PAD]", "<pad>"),
    "unk": ("[UNK]", "<unk>"),
    "eos": ("<|endoftext|>", "</s>"),
}
_CASED_SHARE = 0.02  # of the words; an uncased vocabulary may have a few


class Opened(NamedTuple):
    backend: Any  # of the tokenizers library
    ids: dict[str, int | None]  # of the special tokens, by role
    save: Callable[[epath.Path], None]


def opened(folder: epath.Path, usual_class: str) -> Opened:
    """From tokenizer.json where there is one: a class may rebuild it with rules that do not fit."""
    # Without this check transformers builds a tokeniser that knows no word.
    if not any((folder / name).exists() for name in (_RULES_FILE, "vocab.txt", "vocab.json")):
        raise UserError(f"{folder} has no tokenizer.json or vocab.txt. Add the model's own.")
    config = _read(folder / "special_tokens_map.json") | _read(folder / _CONFIG_FILE)
    try:
        if (folder / _RULES_FILE).exists():
            backend = tokenizers.Tokenizer.from_file(os.fspath(folder / _RULES_FILE))
        else:
            backend = _built(folder, config, usual_class)
        names = {role: _special_token(backend, config, role) for role in _USUAL_TOKENS}
    except Exception as error:  # The tokenizers library raises the base class.
        raise UserError(
            f"Cannot read the tokeniser in {folder}: {first_line(error)}. Copy it again."
        ) from error
    if backend.get_vocab_size() <= len(set(names.values())):
        raise UserError(
            f"The tokeniser finds no vocabulary in {folder}. Add the model's tokenizer.json, "
            "or name the right tokenizer_class in its tokenizer_config.json."
        )
    ids = {role: backend.token_to_id(name) if name else None for role, name in names.items()}
    return Opened(backend, ids, functools.partial(_save, backend, names))


@functools.cache
def transformers() -> ModuleType:
    """Imported late, since it takes seconds, and without its advice to install PyTorch."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    import transformers

    return transformers


def _read(path: epath.Path) -> dict[str, Any]:
    return storage.read_json(path) if path.exists() else {}


def _built(folder: epath.Path, config: dict[str, Any], usual_class: str) -> Any:
    """From a bare vocabulary, which transformers takes for an uncased one unless it is told."""
    name = str((_read(folder / "config.json") | config).get("tokenizer_class"))
    kind = getattr(transformers(), name if "Tokenizer" in name else usual_class)
    backend = kind.from_pretrained(os.fspath(folder)).backend_tokenizer
    if "do_lower_case" not in config and getattr(backend.normalizer, "lowercase", False):
        words = [piece for piece in backend.get_vocab(False) if piece.isalpha()]
        if sum(word != word.lower() for word in words) > _CASED_SHARE * len(words):
            backend.normalizer.lowercase = False
    return backend


def _special_token(backend: Any, config: dict[str, Any], role: str) -> str | None:
    named = config.get(f"{role}_token")
    named = named.get("content") if isinstance(named, dict) else named
    names = (named,) if named else _USUAL_TOKENS[role]
    return next((name for name in names if backend.token_to_id(name) is not None), None)


def _save(backend: Any, names: dict[str, str | None], folder: epath.Path) -> None:
    """Under the class that reads tokenizer.json as it is, in transformers 4 and 5."""
    storage.write_text(folder / _RULES_FILE, backend.to_str())
    config = {f"{role}_token": name for role, name in names.items() if name}
    storage.write_json(
        folder / _CONFIG_FILE, config | {"tokenizer_class": "PreTrainedTokenizerFast"}
    )
