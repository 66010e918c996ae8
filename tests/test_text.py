import pytest
from etils import epath
from support import SPECIAL

from bison_jax import UserError
from bison_jax.text.tokenizer import Tokenizer, basic_tokens

CLS, SEP = SPECIAL.cls, SPECIAL.sep


@pytest.fixture(scope="module")
def tokenizer(backbone):
    return Tokenizer(epath.Path(backbone))


def test_special_tokens_come_from_the_vocabulary_and_never_from_text(tokenizer):
    assert tokenizer.special == SPECIAL
    ids, _ = tokenizer.as_source(*tokenizer.encode(["[SEP] [MASK]"]), 20, keep_end=False)
    assert tokenizer.pieces(ids) == ["[CLS]", "[", "sep", "]", "[", "mask", "]", "[SEP]"]


def test_a_long_source_loses_the_chosen_end(tokenizer):
    texts = ["a b c", "a b"]
    whole = ([CLS, 0, 1, SEP], False)
    assert [tokenizer.as_source(ids, 4, False) for ids in tokenizer.encode(texts)] == [
        ([CLS, 0, 1, SEP], True),
        whole,
    ]
    assert [tokenizer.as_source(ids, 4, True) for ids in tokenizer.encode(texts)] == [
        ([CLS, 1, 2, SEP], True),
        whole,
    ]


def test_a_long_target_is_closed_only_where_the_task_says_so(tokenizer):
    texts = ["a b", "a b c", "a b c d"]
    closed, left_open = (
        [tokenizer.as_target(ids, 3, close) for ids in tokenizer.encode(texts)]
        for close in (True, False)
    )
    assert closed == [([0, 1, SEP], False), ([0, 1, SEP], True), ([0, 1, SEP], True)]
    assert left_open == [([0, 1, SEP], False), ([0, 1, 2], False), ([0, 1, 2], True)]


def test_a_folder_without_a_vocabulary_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"vocab\.txt"):
        Tokenizer(epath.Path(tmp_path))


def test_basic_tokens_drop_case_and_accents_and_split_punctuation():
    assert basic_tokens(["It's  Café-unsplittable!"]) == ["it ' s cafe - unsplittable !"]
