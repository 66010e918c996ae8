"""A model that edits reads only what is like its training sources, and keeps the rest as it is."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest
import small_encoders
from browsing import untrained_editor
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from test_export import load_export, run_in_node, with_statistics

from bison_jax.codec.data_statistics import DataStatistics
from bison_jax.data.examples import Example
from bison_jax.exporting import folder as exporting
from bison_jax.inference import documents
from bison_jax.inference.jobs import Output
from bison_jax.text.caution import Caution, undo_doubtful_edits
from bison_jax.text.splitting import Splitting, split_source
from bison_jax.text.template import Template
from bison_jax.text.tokenizer import Tokenizer

PASSES_ALL = {name: True for name in Splitting._fields if name.startswith("passes")}
BY_SENTENCE = Splitting(60, 0, by_line=True, by_sentence=True, **PASSES_ALL)
OF_PARAGRAPHS = Splitting(60, 30, **PASSES_ALL)
CAUTION = Caution(doubt_above=30, alphabet=" \n?abcdefghijkl", keeps_lines=True)
LONG = "a b c d e f g h i j k l ab cd ef gh"

PARTS = [
    *" \n\r\t\u2028.?…。-•😀é北²a1",
    "  ",
    ". ",
    "? ",
    "1. ",
    "(a) ",
    "[x] ",
    "Mr.",
    "Who",
    "42",
]


def pieces_of(source, splitting):
    return split_source(source, splitting, fits=lambda _: True)[1::2]


def measured(rows, may_split=True):
    examples = [Example(source, target) for source, target in rows]
    return DataStatistics.measure(examples, (np.ones(1), np.ones(1)), may_split)


def corrections(form="{}", count=200):
    """Returns rows whose targets drop a filler. Both sides stand in the form."""
    generator = random.Random(0)
    words = ["river", "mill", "town", "bridge", "north", "old", "road", "stone"]
    texts = [" ".join(generator.sample(words, 6)).capitalize() for _ in range(count)]
    return [(form.format(f"{text} um here?"), form.format(f"{text} here?")) for text in texts]


@pytest.fixture(scope="module")
def editor(backbone):
    return with_statistics(untrained_editor(backbone), **BY_SENTENCE._asdict(), **CAUTION._asdict())


# Splitting.


@pytest.mark.parametrize(
    ("source", "pieces"),
    [
        ("Who?\nWhy\r\n\n  How \u2028When", ["Who?", "Why", "How", "When"]),
        ("Who is it? Why? 你好。再见", ["Who is it?", "Why?", "你好。", "再见"]),
        ("who is it? why?", ["who is it?", "why?"]),
        ("1. Who?\n10) Why?\n  (a) How?\niv. When?", ["Who?", "Why?", "How?", "When?"]),
        ("## Who\n> - [x] Why\n• How\n✅ When\n1.2. Where", ["Who", "Why", "How", "When", "Where"]),
        ("1. Who? 2. Why? :)", ["Who?", "Why?"]),
        ("---\n42\n* * *\n1.\n", []),
    ],
)
def test_lines_and_sentences_are_read_alone_and_the_rest_passes(source, pieces):
    assert pieces_of(source, BY_SENTENCE) == pieces


@pytest.mark.parametrize(
    "source",
    [
        "Who is it? no wait, where is it?",
        "Who was... No, who is Rep. Li of Acme Inc. on Jan. 5?",
        "1.5 million of what?",
        "-5 is how cold?",
    ],
)
def test_one_sentence_stays_whole(source):
    assert pieces_of(source, BY_SENTENCE) == [source]


def test_a_paragraph_stays_whole_but_for_what_passes_through():
    paragraph = "One line. Two\nmore.\n \nEnd."
    assert pieces_of(paragraph, OF_PARAGRAPHS) == [paragraph]
    source = f"{paragraph}\n---\n1. A b\nc d\n2. E f"
    assert pieces_of(source, OF_PARAGRAPHS) == [paragraph, "A b\nc d", "E f"]


def test_an_older_model_splits_only_by_length():
    source = " 1. Who?\n---\nWhy? "
    assert pieces_of(source, Splitting(split_above=60)) == [source]
    assert pieces_of(source, Splitting(split_above=5)) == ["1.", "Who?", "---", "Why?"]


@given(st.lists(st.lists(st.sampled_from(PARTS)).map("".join), min_size=1))
def test_each_line_of_a_document_is_read_as_it_is_alone(lines):
    splitting = BY_SENTENCE._replace(split_above=12)
    document = "Who\n" + "\n".join(lines)
    assert "".join(split_source(document, splitting, fits=lambda _: True)) == document
    alone = [piece for line in lines if line.strip() for piece in pieces_of(line, splitting)]
    assert pieces_of(document, splitting) == ["Who", *alone]


# What the training rows decide.


def switched_off(statistics):
    names = [*Splitting._fields[2:], "keeps_lines"]
    return {name for name in names if not getattr(statistics, name)}


@pytest.mark.parametrize(
    ("more_rows", "names"),
    [
        ([], set()),
        # A few stray rows set no rule.
        (corrections("One. Two.\n{} ", 3) + [("---", "Who?"), ("1. Who", "Who")] * 2, set()),
        (corrections("One.\n{}", 20), {"by_line", "by_sentence"}),
        (corrections("One. {}", 20), {"by_sentence"}),
        (corrections("  {}", 20), {"passes_spaces"}),
        (corrections("- {}", 20), {"passes_markers"}),
        ([("- Who", "• Who")] * 3, {"passes_markers"}),
        ([(":)", "smile")] * 3, {"passes_symbols"}),
        ([("It is 5 now", "It is five now")] * 3, {"passes_numbers"}),
        ([("Dear Li, hello", "Dear Li,\nhello")], {"keeps_lines"}),
    ],
)
def test_what_training_shows_is_read(more_rows, names):
    assert switched_off(measured(corrections() + more_rows)) == names


def test_a_model_that_does_not_edit_gets_each_source_whole_and_nothing_is_undone():
    statistics = measured([(source, "yes") for source, _ in corrections()])
    assert replace(statistics, source_length=0, target_length=0) == DataStatistics(
        reads_blanks=False
    )


@pytest.mark.parametrize(("count", "reads_blanks"), [(1, False), (2, False), (3, True)])
def test_a_blank_is_read_only_if_several_rows_were_blank(count, reads_blanks):
    assert measured(corrections() + [(" ", "What?")] * count).reads_blanks == reads_blanks


def test_the_alphabet_has_only_what_three_distinct_sources_hold():
    rows = corrections() + [("Key §", "Key §")] * 5 + corrections("{} €", 3)
    alphabet = measured(rows).alphabet
    assert "€" in alphabet
    assert "§" not in alphabet


# Undoing edits. Here each byte is a code.


def after_caution(source, output, chances, caution=CAUTION):
    """`chances` has the probabilities that are not 1, by the index of the byte."""
    output = output if isinstance(output, bytes) else output.encode()
    log_probs = [math.log(chances.get(index, 1)) for index in range(len(output) + 1)]
    codes, kept_log_probs = undo_doubtful_edits(
        list(source.encode()), list(output), log_probs, lambda code: bytes([code]), caution
    )
    assert len(kept_log_probs) == len(codes)
    return bytes(codes).decode(errors="replace")


@pytest.mark.parametrize(
    ("source", "output", "chances", "kept"),
    [
        (LONG, LONG[:-6], {len(LONG) - 6: 0.6}, LONG),  # It ends early.
        (LONG, LONG[:-6], {len(LONG) - 6: 0.9}, LONG[:-6]),
        (LONG, LONG[:3], {3: 0.9}, LONG),  # That is not sure enough for so many words.
        (LONG, "k" + LONG[1:-3], {len(LONG) - 3: 0.6}, "k" + LONG[1:]),  # The sure edit stays.
        (LONG, f"{LONG} a", {len(LONG): 0.6}, LONG),
        ("a b c", "a c", {2: 0.1}, "a c"),  # Training has prepared the model for this source.
        ("a Жук b", "a ук b", {2: 0.6}, "a Жук b"),
        ("a Жук b", "a Жук", {8: 0.85}, "a Жук b"),
        ("a Жук b", "a b", {}, "a b"),
        ("a Жук b c d", "a Жук b c", {12: 0.6}, "a Жук b c"),
        ("a नम b", b"k \xa4\xae b", {}, "k नम b"),
        ("a\n\nb\nc", "a\nb\nd", {}, "a\n\nb\nd"),
    ],
)
def test_doubtful_edits_are_undone(source, output, chances, kept):
    assert after_caution(source, output, chances) == kept


def test_a_skip_to_a_repeated_phrase_is_judged_where_the_model_chose_it():
    source = "k cd a b c d e a b c f g h i j k l ab"
    output = "l cd a b c f g h i j k l ab"
    assert after_caution(source, output, {output.index("f"): 0.6}) == "l" + source[1:]


def test_an_older_model_keeps_all_of_its_edits():
    assert after_caution(LONG, "a", {1: 0.1}, Caution()) == "a"


def generation_with(codec, source, written, is_whole=False):
    """Returns the generation for a source of one piece, for which the model wrote unsurely."""
    codes = codec.forms.encode(written)
    output = Output(codes, list(range(len(codes))), [0.0] * len(codes), len(codes), -1.0, True)
    document = documents.read(codec, source, cut=True, is_whole=is_whole)
    return document.generation(codec, [output], Template([], {}), 0, None)


def test_a_generation_has_the_tokens_of_its_text_and_the_models_own_score(editor):
    generation = generation_with(editor.codec, f"1. {LONG}\n---", "a b c")
    assert generation.text == f"1. {LONG}\n---"
    assert generation.codes == editor.codec.forms.encode(LONG)
    assert generation.order == list(range(len(generation.log_probs)))
    assert generation.score == -1.0
    assert generation_with(editor.codec, LONG, "a b c", is_whole=True).text == "a b c"


# Bytes that make no character.


def test_bytes_that_make_no_character_are_left_out(editor):
    forms = editor.codec.forms
    assert forms.decode(forms.encode("a\ufffdन")[:-1]) == "a\ufffd"


def test_a_byte_level_tokenizer_writes_no_half_of_a_character(tmp_path):
    tokenizer = Tokenizer(epath.Path(small_encoders.write_encoder("roberta", tmp_path)))
    (tokens,) = tokenizer.encode(["aन"])
    assert tokenizer.raw_text(tokens[:-1]).strip() == "a"
    assert "\ufffd" not in "".join(tokenizer.labels(tokens))


# The exported programs.


@pytest.fixture(scope="module")
def folder(editor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    exporting.write(editor, epath.Path(folder))
    return folder


def drawn_texts(parts, count, max_parts):
    generator = random.Random(0)
    lengths = [generator.randint(1, max_parts) for _ in range(count)]
    return ["".join(generator.choices(parts, k=length)) for length in lengths]


def test_both_exported_programs_write_what_the_model_writes(editor, folder):
    sources = ["1. a b? 2. c d?\n---\n  - e f", "---", LONG, "a नम b", " "]
    expected = [(x.text, x.p_correct) for x in editor.generate(sources)]
    expected = [(text, pytest.approx(p_correct, abs=1e-3)) for text, p_correct in expected]
    assert [(x.text, x.p_correct) for x in load_export(folder).generate(sources)] == expected
    in_node = run_in_node(folder, "return model.generate(texts);", sources)
    assert [(x["text"], x["p_correct"]) for x in in_node] == expected


def test_javascript_splits_as_the_package_does(editor, folder):
    generator = random.Random(0)
    cases = []
    for source in drawn_texts(PARTS, count=2000, max_parts=25):
        switches = [generator.random() < 0.6 for _ in Splitting._fields[2:]]
        cases.append((source, Splitting(generator.choice([8, 99]), 6, *switches)))
    body = """
        return texts.map(([source, splitting]) => {
            model.splitter.splitting = splitting;
            return model.splitter.split(source);
        });
    """
    in_node = run_in_node(folder, body, [(source, how._asdict()) for source, how in cases])

    def fits(text):
        return editor.codec.token_count(text) <= documents.max_piece_tokens(editor.codec)

    assert in_node == [split_source(source, how, fits) for source, how in cases]


def test_javascript_undoes_the_edits_that_the_package_does(editor, folder):
    generator = random.Random(0)
    forms = editor.codec.forms
    caution = CAUTION._replace(doubt_above=12)
    cases = []
    expected = []
    for source in drawn_texts([" a", " b", " c", "d", "?", "\n", " é", "北", "\ufffd"], 500, 9):
        piece = forms.encode(source)[:30]
        output = [generator.choice(piece) if generator.random() < 0.1 else x for x in piece]
        output = [code for code in output if generator.random() < 0.9]
        log_probs = [generator.choice([0, 0, -0.2, -1]) for _ in range(len(output) + 1)]
        cases.append((source, [*output, editor.codec.special.sep], log_probs))
        codes, _ = undo_doubtful_edits(piece, output, log_probs, forms.bytes_of, caution)
        expected.append(forms.decode(codes))
    body = f"""
        model.settings.caution = {json.dumps(caution._asdict())};
        const outputs = [];
        for (const [source, codes, logProbs] of texts) {{
            const results = {{ codes: {{ data: codes }}, log_probs: {{ data: logProbs }} }};
            model.session = {{ run: () => results }};
            outputs.push((await model.write(source)).text);
        }}
        return outputs;
    """
    assert run_in_node(folder, body, cases) == expected
