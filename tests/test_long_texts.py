"""No text is cut or left unfinished without a word, and long documents go piece by piece."""

import json
import random
from dataclasses import replace

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st
from support import WORDS, make_config, write_table

import bison_jax
from bison_jax import UserError
from bison_jax.inference.decoder import Decoder
from bison_jax.inference.jobs import Output
from bison_jax.tasks import load_splits
from bison_jax.text import pieces
from bison_jax.training.running.preparing import choose_and_prepare
from bison_jax.training.workdir.identity import Identity

LONG = " ".join(WORDS[1:] * 6)  # 66 tokens, for an encoder with 64 positions


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(generator.sample(WORDS, generator.randint(3, 6))) + "?" for _ in range(count)]


def config_for(backbone, folder, rows):
    config = bison_jax.Config()
    config.model.name, config.data.eval_limit = backbone, 0
    config.data.train = write_table(folder / "train.csv", [("source", "target"), *rows])
    return config


@pytest.fixture(scope="module")
def folder(backbone, tmp_path_factory):
    """Of a model that has learnt to write "A" for "a", and to keep all else."""
    folder = tmp_path_factory.mktemp("editor")
    config = config_for(backbone, folder, [(x, x.replace("a", "A")) for x in sentences(300)])
    config.train.steps, config.train.batch_size = 200, 8
    bison_jax.train_and_evaluate(config, folder / "run")
    return folder / "run"


@pytest.fixture(scope="module")
def editor(folder):
    return bison_jax.load(folder)


def with_statistics(model, **statistics):
    return model.with_codec(
        replace(model.codec, statistics=replace(model.codec.statistics, **statistics))
    )


@given(st.lists(st.sampled_from([*' \n\r\t.?。"a', "Mr.", "word"])).map("".join), st.integers(0, 9))
def test_pieces_and_their_gaps_are_the_text(text, most):
    if text.strip():
        parts = list(pieces.split(text, most))
        assert "".join(parts) == text and not "".join(parts[::2]).strip()
        assert all(piece == piece.strip() != "" for piece in parts[1::2])
        assert all(len(piece) <= most or not pieces.has_breaks(piece) for piece in parts[1::2])


def test_a_text_comes_apart_at_lines_and_sentences_but_not_at_a_title_or_number():
    found = list(pieces.split('Dr. Li paid 3.50, e.g. "today." No!\n\tA 你好。再见', 0))[1::2]
    assert found == ['Dr. Li paid 3.50, e.g. "today."', "No!", "A 你好。", "再见"]


@pytest.mark.parametrize(
    ("source", "target", "follows"),
    [
        ("{}", "{}.", True),
        ("{}", '{{"text": "{}"}}', False),
        ("fix: {}", "{}", False),
        ("{}", "yes", False),
        ("{0} {0} {0}", "{}", False),
    ],
)
def test_only_a_task_that_edits_goes_piece_by_piece(source, target, follows):
    texts = [f"{a} {b} {c}" for a, b, c in zip(*(sentences(40, x) for x in range(3)), strict=True)]
    found = pieces.follow_piece_by_piece([*map(source.format, texts)], [*map(target.format, texts)])
    assert found == follows


def test_a_document_keeps_the_white_space_between_its_pieces(editor, monkeypatch):
    monkeypatch.setattr("bison_jax.inference.writing.WINDOW_SIZE", 16)
    gaps = random.Random(0).choices([" ", "\n", "\r\n\r\n", " \n\t", "  "], k=40)
    document = "\t" + "".join(x + gap for x, gap in zip(sentences(40, 1), gaps, strict=True))
    long, blank, short = editor.generate([document, " \n", "b a c?"])
    assert (long.text, long.finished, long.truncated) == (document.replace("a", "A"), True, False)
    assert long.order == list(range(len(long.token_ids)))
    assert (blank.text, blank.finished, short.text) == ("", True, "b A c?")
    (stopped,) = editor.generate([document], max_length=20)
    assert len(stopped.token_ids) == 20 and not stopped.finished
    assert long.text.startswith(stopped.text)


def test_a_source_that_cannot_be_read_whole_is_refused_unless_it_may_be_cut(editor):
    whole = with_statistics(editor, split_above=0)
    with pytest.raises(
        UserError, match=r"index 1\): The source has a sentence of more than the 62"
    ):
        editor.generate(["b c?", f"b c? {LONG}"])
    with pytest.raises(UserError, match="The source has more than the 62 tokens"):
        whole.generate([" ".join(sentences(20))])
    with pytest.raises(UserError, match="--cut"):
        editor.score([LONG], ["b"])
    assert editor.score([LONG], ["b"], cut=True)[0].truncated


def test_the_other_rows_are_written_and_the_status_is_2(folder, tmp_path, command):
    (tmp_path / "in.txt").write_text(f"b a c?\n{LONG}\n\nc d e?\n")
    words = ["generate", "--model", folder, "--input", tmp_path / "in.txt"]
    status, _, error = command(*words, "--output", tmp_path / "out.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").open()]
    assert [row["output"] for row in rows] == ["b A c?", None, "", "c d e?"]
    assert [("error" in row, row["finished"]) for row in rows[:2]] == [(False, True), (True, False)]
    assert (status, "The first is row 2: " in error) == (2, True)
    status, output, error = command(*words, "--cut", "--max_length", 2)
    assert [json.loads(line)["truncated"] for line in output.splitlines()[:2]] == [False, True]
    assert (status, "3 outputs reached a limit" in error) == (0, True)


@pytest.mark.parametrize("controls", [{}, {"beams": 2}])
def test_an_output_that_outgrows_the_usual_slots_is_that_of_all_slots(editor, controls):
    whole, text = with_statistics(editor, split_above=0), " ".join(WORDS * 2) + "?"
    assert whole.decoder().plan.slot_count == 16
    staged, plain = (
        model.generate([text, "b c d?"], min_length=4, **controls)
        for model in (whole, with_statistics(whole, target_length=0))
    )
    assert staged == plain and len(staged[0].token_ids) > 16
    assert staged[0].text.count("b c d e") > 1  # More slots alone ban no repeats.


@pytest.mark.parametrize(
    ("first", "second", "kept"),
    [
        ([1, 2] * 32, [1, 2, 1], "second"),
        ([1, 2] * 32, [3] * 64, "first"),  # The second try has no end either.
        (list(range(64)), [1], "first"),  # It is long, and does not loop.
    ],
)
def test_an_output_that_loops_gets_a_second_try(editor, monkeypatch, first, second, kept):
    def scripted(decoder, chunks):
        rules = decoder.request.rules
        ids = second if rules.no_repeat_ngram and rules.bans_repeats else first
        calls = decoder.empty_calls(chunks)
        programs.update(call.program() for call in calls)
        ids, count = ids[: decoder.plan.slot_count], decoder.plan.slot_count
        output = Output(ids, ids, ids, len(ids), 0.0, len(ids) < count)
        return [[output] for jobs, _, _ in chunks for _ in jobs]

    programs = set()
    monkeypatch.setattr(Decoder, "run_chunks", scripted)
    (found,) = editor.generate(["b c?"])
    wanted = {"first": (first, False), "second": (second, True)}[kept]
    assert (found.token_ids, found.finished) == wanted
    assert len(programs) == 2  # All later tries share one.


def test_rows_that_do_not_fit_are_left_out_or_refused_and_cut_only_if_asked(
    backbone, tmp_path, caplog
):
    def prepared(long_rows, **data):
        config = config_for(backbone, tmp_path, [(x, x) for x in sentences(60)] + long_rows)
        config.data = replace(config.data, phrases=False, **data)
        return choose_and_prepare(config, load_splits(config.data))

    fitting = " ".join(WORDS * 5)
    run = prepared([(LONG, "b"), ("b", LONG), (fitting, fitting)])
    assert (run.config.data.max_source_length, run.config.data.max_target_length) == (64, 64)
    assert len(run.splits["train"].sources) == 61
    assert "1 have a source of more than 62 tokens (the first is number 61)" in caplog.text
    with pytest.raises(UserError, match=r"4 have a target .*--config\.data\.cut=both"):
        prepared([("b", LONG)] * 4, max_source_length=20)
    assert prepared([(LONG, LONG)] * 4, cut="both").splits["train"].targets.cut == 4
    assert prepared([(LONG, "b")] * 4, max_source_length=20).model.settings.cuts_sources
    assert not prepared([("", "b")]).model.codec.statistics.reads_blanks
    assert prepared([("", "b")] * 3).model.codec.statistics.reads_blanks


def test_a_child_starts_from_its_parents_layout_and_limits(paper, backbone, pairs):
    config = make_config(backbone, pairs)
    config.train.init_from, config.data.max_source_length = paper, None
    config.data.max_target_length = None
    found = choose_and_prepare(config, load_splits(config.data)).model.settings
    assert found.layout == "full" and found.max_target_length >= 5 and found.max_source_length > 12


def test_a_child_that_took_its_parents_block_size_can_be_resumed(paper, config, tmp_path):
    config.train.init_from = paper
    run = choose_and_prepare(config, load_splits(config.data))
    assert run.recipe.chosen["model.block_size"] == 8
    identity = Identity(config, {})
    identity.write(epath.Path(tmp_path), run, weights=None)
    identity.check(epath.Path(tmp_path))
    assert bison_jax.get_config(tmp_path) == config
