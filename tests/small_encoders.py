"""A tiny checkpoint of each family beside BERT, with its own kind of tokeniser."""

import json
import string

import numpy as np
import tokenizers
import transformers
from etils import epath
from support import DESCRIPTION, VOCABULARY, WORDS, network_of

from bison_jax.models import families, weights
from bison_jax.text.tokenizer import Tokenizer

FAMILIES = ("roberta", "xlm-roberta", "modernbert")
NEAR_BERT = ("distilbert", "electra", "camembert")  # which train through the same code as others
SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
_DETAILS = {
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"type_vocab_size": 1},
    "camembert": {"type_vocab_size": 1},
    "distilbert": {"dim": 32, "n_layers": 2, "n_heads": 2, "hidden_dim": 48},
    "electra": {"embedding_size": 12},
    # Two local layers, one of them the last, with a window that a short source outgrows.
    "modernbert": {"num_hidden_layers": 3, "local_attention": 6, "local_rope_theta": 100.0},
}


def tokenizer_of(folder, family):
    return Tokenizer(epath.Path(folder), families.FAMILIES[family].tokenizer_class)


def write_encoder(family, folder):
    if family in ("distilbert", "electra"):
        tokenizer = transformers.BertTokenizer({piece: i for i, piece in enumerate(VOCABULARY)})
    else:
        tokenizer = (
            _sentence_pieces() if family in ("xlm-roberta", "camembert") else _byte_pairs(family)
        )
    tokenizer.save_pretrained(folder)
    tokenizer_of(folder, family).save(epath.Path(folder))  # for the oracle's transformers
    ids = {f"{name}_token_id": 0 for name in ("bos", "cls")}
    ids |= {"pad_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}
    description = DESCRIPTION | ids | {"model_type": family, "vocab_size": len(tokenizer)}
    (folder / "config.json").write_text(json.dumps(description | _DETAILS[family]))
    network = network_of("bison", folder)
    params = network.complete_params({}, seed=0)
    weights.save(params, network.naming, epath.Path(folder / "model.safetensors"), {})
    return folder


def _byte_pairs(family):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    merges = [("\u0120", word) for word in WORDS]
    pieces = [*SPECIAL, *alphabet, *map("".join, merges)]
    roberta = transformers.RobertaTokenizer({p: i for i, p in enumerate(pieces)}, merges)
    if family == "roberta":
        return roberta
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=roberta.backend_tokenizer, **roberta.special_tokens_map
    )


def _sentence_pieces():
    pieces = ["\u2581", *string.printable[:94], *("\u2581" + word for word in [*WORDS, "?"])]
    scores = np.r_[np.zeros(len(SPECIAL)), np.full(len(pieces), -1.0)]
    return transformers.XLMRobertaTokenizer(list(zip(SPECIAL + pieces, scores, strict=True)))
