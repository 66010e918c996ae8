"""A tokeniser is loaded from its files, and cuts sources and targets to their limits."""

import json
import shutil

import pytest
from etils import epath
from support import SPECIAL, VOCABULARY
from transformers import AutoTokenizer

from bison_jax import UserError
from bison_jax.codec.spelled.detokenize import detokenize
from bison_jax.codec.spelled.spelling import Spelling
from bison_jax.text.tokenizer import Tokenizer, basic_tokens

CLS = SPECIAL.cls
SEP = SPECIAL.sep


@pytest.fixture(scope="module")
def tokenizer(backbone):
    return Tokenizer(epath.Path(backbone))


def test_special_tokens_come_from_the_vocabulary_and_never_from_text(tokenizer):
    assert tokenizer.special == SPECIAL
    (typed_ids,) = tokenizer.encode(["[SEP] [MASK]"])
    ids = tokenizer.as_source(typed_ids, 20, keep_end=False).ids
    assert tokenizer.pieces(ids) == ["[CLS]", "[", "sep", "]", "[", "mask", "]", "[SEP]"]


def test_a_long_source_loses_the_chosen_end(tokenizer):
    long, short = tokenizer.encode(["a b c", "a b"])
    assert tokenizer.as_source(long, 4, keep_end=False) == ([CLS, 0, 1, SEP], True)
    assert tokenizer.as_source(long, 4, keep_end=True) == ([CLS, 1, 2, SEP], True)
    assert tokenizer.as_source(short, 4, keep_end=False) == ([CLS, 0, 1, SEP], False)
    assert tokenizer.as_source(short, 4, keep_end=True) == ([CLS, 0, 1, SEP], False)


def test_a_long_target_is_closed_only_where_the_task_says_so(tokenizer):
    targets = tokenizer.encode(["a b", "a b c", "a b c d"])
    closed = [tokenizer.as_target(ids, 3, close_cut=True) for ids in targets]
    left_open = [tokenizer.as_target(ids, 3, close_cut=False) for ids in targets]
    assert closed == [([0, 1, SEP], False), ([0, 1, SEP], True), ([0, 1, SEP], True)]
    assert left_open == [([0, 1, SEP], False), ([0, 1, 2], False), ([0, 1, 2], True)]


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"vocab\.txt"):
        Tokenizer(epath.Path(tmp_path))


def test_basic_tokens_drop_case_and_accents_and_split_punctuation():
    assert basic_tokens(["It's  Café-unsplittable!"]) == ["it ' s cafe - unsplittable !"]


@pytest.mark.parametrize(
    "files",
    [
        {"config.json": {"model_type": "roberta", "tokenizer_class": "BertTokenizer"}},
        {"added_tokens.json": {"<br>": len(VOCABULARY) + 1, "Zed": len(VOCABULARY)}},
        {"tokenizer_config.json": {"do_lower_case": False}},
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_tokeniser_loads_as_transformers_would_load_it(files, backbone, tmp_path):
    folder = shutil.copytree(backbone, tmp_path / "encoder")
    text = "A b<br>Zed it's zed"
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    usual = "RobertaTokenizer" if "config.json" in files else "BertTokenizer"
    ours = Tokenizer(epath.Path(folder), usual)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert ours.encode([text]) == [theirs.encode(text, add_special_tokens=False)]
    assert ours.size == len(theirs)


def test_a_bare_vocabulary_keeps_its_capitals_and_one_that_is_misread_is_named(backbone, tmp_path):
    with pytest.raises(UserError, match="finds no vocabulary"):
        Tokenizer(epath.Path(backbone), "RobertaTokenizer")
    (tmp_path / "vocab.txt").write_text("\n".join([*VOCABULARY, "The", "It"]))
    cased = Tokenizer(epath.Path(tmp_path))
    assert cased.pieces(*cased.encode(["It it"])) == ["It", "it"]


@pytest.mark.parametrize("name", ["RobertaTokenizerFast", "XLMRobertaTokenizer", "BertTokenizer"])
def test_tokenizer_json_is_the_truth_whatever_class_is_named(backbone, tmp_path, name):
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    shutil.copy(backbone / "vocab.txt", tmp_path)
    Tokenizer(epath.Path(tmp_path)).save(epath.Path(tmp_path))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": name}))
    loaded = Tokenizer(epath.Path(tmp_path))
    assert loaded.pieces(*loaded.encode(["its mask A"])) == ["it", "##s", "mask", "[UNK]"]
    assert loaded.special == SPECIAL


def test_a_word_keeps_its_last_accent_under_the_rules_of_spelling(tokenizer):
    source = "b a\u0301 c"
    (ids,) = tokenizer.encode([source])
    assert detokenize(tokenizer, ids, Spelling(), source) == source
