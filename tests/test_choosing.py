"""The rules that make a recipe. Nothing is trained, and most tests make the facts up."""

import json
import math
import random
from types import SimpleNamespace

import pytest
from support import ROOT, TINY

from bison_jax import Config, UserError, get_config
from bison_jax.config import AUTO, BERT_BASE, values_of, with_values
from bison_jax.data.examples import Example
from bison_jax.settings import Settings
from bison_jax.training.choosing import encoders
from bison_jax.training.choosing.choose import choose
from bison_jax.training.choosing.facts import Machine, Timing
from bison_jax.training.choosing.profile import EncoderFacts, Profile, measure
from bison_jax.training.start import start_folder

CPU = Machine(peak_operations=1e11)
WIDTHS = {each.name: each.width for row in encoders.ENCODERS.values() for each in row}
# English sentences that are edited a little.
FACTS = {
    "chat_parts": "last",
    "record_share": 0.0,
    "median_target_characters": 60,
    "long_characters": 120,
    "median_source_words": 12,
    "median_target_words": 12,
    "distinct_target_share": 1.0,
    "targets_are_edits": True,
    "are_of_few_symbols": False,
    "targets_have_fixed_places": False,
    "is_english": True,
    "uncopied_share": 0.1,
    "uncopied_per_target": 1.5,
    "phrase_saving": 0.03,
    "mean_lengths": (16, 16),
    "long_length": 30,
    "target_length_at": lambda percentage: 41 if percentage == 100 else 30,
}
WORD_FORMS = {"long_characters": 20, "median_source_words": 1, "uncopied_share": 0.9}


def profile_of(rows=5000, held_out=None, **facts):
    def encoder(config):
        width = WIDTHS.get(config.model.name, 768)
        return EncoderFacts(width, config.model.layers or 12, positions=512, commit=None)

    made_up = SimpleNamespace(source_count=rows, **FACTS | facts)
    return Profile(rows, held_out or {}, made_up, lambda config: made_up, encoder)


def recipe_of(keys=None, machine=CPU, parent=None, **facts):
    return choose(with_values(Config(), keys or {}), profile_of(**facts), machine, parent)


def chosen(keys=None, machine=CPU, parent=None, **facts):
    """Returns the whole config of a five-minute run, by key."""
    recipe = recipe_of({"train.minutes": 5} | (keys or {}), machine, parent, **facts)
    return values_of(recipe.config)


def encoder_of(*arguments, **facts):
    values = chosen(*arguments, **facts)
    return values["model.name"].split("/")[1], values["model.layers"], values["model.slot_layers"]


@pytest.mark.parametrize("file", sorted((ROOT / "configs").glob("*.py")), ids=lambda x: x.stem)
def test_a_recipe_leaves_nothing_open_changes_no_set_key_and_gives_its_reasons(file):
    config = get_config(file)
    given = values_of(config)
    recipe = choose(config, profile_of(), CPU, None)
    assert values_of(config) == given
    assert recipe == choose(config, profile_of(), CPU, None)

    values = values_of(recipe.config)
    changed = {key: value for key, value in values.items() if value != given[key]}
    assert changed == recipe.chosen
    assert all(given[key] in (None, AUTO) for key in changed)
    assert all(choice.values and choice.reason.endswith(".") for choice in recipe.choices)
    needed = "model.name model.layout data.cut data.letters data.phrases data.max_source_length"
    needed += " data.max_target_length train.batch_size train.learning_rate train.optimizer"
    assert all(values[key] not in (None, AUTO) for key in needed.split())


def test_the_papers_configs_get_none_of_the_aids():
    for name in ("dd", "sharc"):
        recipe = choose(get_config(name), profile_of(phrase_saving=0.9, **WORD_FORMS), CPU, None)
        assert recipe.chosen == {
            "model.character_pointer": False,
            "data.marks": False,
            "data.cut": "both",
            "data.chat": "last",
            "data.records": False,
            "data.letters": False,
            "data.phrases": False,
            "data.varied_rows": False,
            "train.folds": 0,
            "train.head_rate_factor": 1.0,
            "train.freeze_rare": True,
            "train.optimizer": "adam",
        }


@pytest.mark.parametrize(
    ("facts", "has_letters"),
    [
        ({}, True),
        ({"long_characters": 49}, False),
        ({"median_source_words": 4}, False),
        ({"distinct_target_share": 0.4}, False),
        ({"uncopied_share": 0.5}, False),
    ],
)
def test_letters_need_short_texts_that_are_neither_labels_nor_copies(facts, has_letters):
    assert chosen(**WORD_FORMS | facts)["data.letters"] is has_letters


def test_phrases_must_save_a_fifth_and_need_the_default_layout():
    assert chosen(phrase_saving=0.2)["data.phrases"] is True
    assert chosen(phrase_saving=0.19)["data.phrases"] is False
    assert chosen({"model.layout": "block"}, phrase_saving=0.9)["data.phrases"] is False
    assert chosen({"data.phrases": False}, phrase_saving=0.9)["data.phrases"] is False


def test_records_need_most_targets_and_the_default_recipe():
    values = chosen(record_share=0.7, phrase_saving=0.9, held_out={"dev": 9}, **WORD_FORMS)
    keys = ["data.records", "data.phrases", "data.letters", "train.select"]
    assert [values[key] for key in keys] == [True, False, False, "exact_match"]
    assert not chosen(record_share=0.3)["data.records"]
    assert not chosen({"model.layout": "full"}, record_share=1)["data.records"]
    with pytest.raises(UserError, match="Records need one stream"):
        chosen({"model.pointer": False, "data.records": True})
    with pytest.raises(UserError, match="only if its parent did"):
        chosen({"data.records": True}, parent=Settings.from_config(recipe_of().config))


def test_the_kind_of_text_picks_the_row_of_encoders():
    slow = Machine(peak_operations=1e9)
    assert "L-2_H-128" in encoder_of({}, slow)[0]
    assert "multilingual" in encoder_of({}, slow, is_english=False)[0]
    assert "L-2_H-128" in encoder_of({}, slow, is_english=False, **WORD_FORMS)[0]
    assert "ModernBERT" in encoder_of({}, slow, long_length=600)[0]
    assert "L-2_H-128" in encoder_of({"data.cut": "both"}, slow, long_length=600)[0]


def test_more_time_or_a_faster_device_gets_a_larger_encoder():
    machines = [Machine(peak_operations=peak) for peak in (1e10, 2e11, 4e11, 1e14)]
    depths = [encoder_of({}, machine)[1:] for machine in machines]
    assert depths == [(2, None), (3, 1), (6, 2), (12, None)]
    assert encoder_of({"train.minutes": 72}, machines[0])[1:] == (3, 1)
    dropouts = [chosen({}, machine, rows=2000)["model.dropout"] for machine in machines]
    assert dropouts == [0.0, 0.1, 0.1, 0.1]


def test_without_minutes_a_cpu_gets_the_smallest_and_an_accelerator_the_largest():
    assert recipe_of().config.model.name == TINY
    assert recipe_of(machine=Machine("gpu")).config.model.name == BERT_BASE
    assert recipe_of({"model.layers": 3}).config.model.name == BERT_BASE


@pytest.mark.parametrize(
    ("facts", "examples"),
    [
        ({"rows": 100}, "2,500"),
        ({"rows": 1500}, "15,000"),
        ({"rows": 40_000}, "20,000"),
        ({"rows": 40_000, **WORD_FORMS}, "100,000"),
        ({"rows": 40_000, "uncopied_per_target": 9}, "400,000"),
        ({"rows": 1_000_000, "uncopied_per_target": 9}, "500,000"),
        ({"rows": 100, "targets_are_edits": False}, "3,000"),
        ({"rows": 40_000, "targets_are_edits": False}, "8,000"),
        ({"rows": 40_000, "targets_are_edits": False, "phrase_saving": 0.5}, "20,000"),
        ({"rows": 40_000, "targets_are_edits": False, "median_target_words": 4}, "20,000"),
    ],
)
def test_the_task_says_how_many_examples_an_encoder_must_see(facts, examples):
    recipe = recipe_of({"train.minutes": 5}, Machine(peak_operations=1e15), **facts)
    assert any(f"can see {examples} examples" in choice.reason for choice in recipe.choices)


def test_a_long_run_gets_a_larger_batch_and_rate_unless_either_is_set():
    facts = {"rows": 12_000, "uncopied_per_target": 12}
    keys = ("model.layers", "train.batch_size", "train.learning_rate")
    machine = Machine(peak_operations=5e10)
    free = chosen({"train.minutes": 30}, machine, **facts)
    assert [free[key] for key in keys] == [2, 64, 2 * 1.5e-3]
    bound = chosen({"train.minutes": 30, "train.learning_rate": 1e-3}, machine, **facts)
    assert [bound[key] for key in keys] == [2, 16, 1e-3]


@pytest.mark.parametrize(
    ("machine", "rows", "size"),
    [
        (Machine("cpu", 8, 1), 10**6, 16),
        (Machine("gpu", 1, 1), 10**6, 16),
        (Machine("gpu", 1, 4), 10**6, 64),
        (Machine("tpu", 8, 1), 10**6, 128),
        (Machine("tpu", 64, 2), 10**6, 256),
        (Machine("tpu", 8, 1), 5000, 48),
        (Machine("tpu", 8, 1), 200, 16),
    ],
)
def test_the_batch_grows_with_the_devices(machine, rows, size):
    assert recipe_of(machine=machine, rows=rows).config.train.batch_size == size
    assert choose(get_config("dd"), profile_of(rows), machine, None).config.train.batch_size == 15


def test_the_optimiser_and_its_rate_follow_the_encoder():
    def optimiser(keys):
        train = recipe_of(keys).config.train
        return train.optimizer, train.learning_rate

    assert optimiser({}) == ("muon", 1.5e-3)
    assert optimiser({"model.layout": "block"}) == ("adam", 1.5e-3)
    assert optimiser({"model.name": BERT_BASE}) == ("adam", 1e-4)
    assert optimiser({"model.name": BERT_BASE, "model.lora_rank": 8}) == ("adam", 4e-4)


@pytest.mark.parametrize(
    ("keys", "limits"),
    [
        ({}, (512, 512, "nothing")),
        ({"data.max_target_length": 9}, (512, 9, "targets")),
        ({"model.layout": "full"}, (480, 32, "nothing")),
        ({"model.layout": "block"}, (464, 48, "nothing")),
        ({"model.layout": "block", "data.max_source_length": 500}, (500, 12, "sources")),
    ],
)
def test_the_layout_shares_out_the_positions(keys, limits):
    data = recipe_of(keys).config.data
    assert (data.max_source_length, data.max_target_length, data.cut) == limits


def test_a_child_takes_after_its_parent_unless_told_otherwise():
    parent = Settings.from_config(choose(get_config("dd_fast"), profile_of(), CPU, None).config)
    child = chosen({"train.update": "run"}, parent=parent, phrase_saving=0.9)
    keys = ["model.layout", "model.block_size", "data.max_target_length", "data.phrases"]
    assert [child[key] for key in keys] == ["block", 8, 104, False]
    assert (child["model.name"], child["train.init_from"]) == (AUTO, "run")
    assert chosen({"model.layout": "stream"}, parent=parent)["model.block_size"] == 1


def timed(minutes, steps_per_epoch, held_out):
    timing = Timing(0.1, compile_seconds=8, spent_seconds=40, steps_per_epoch=steps_per_epoch)
    keys = {"train.minutes": minutes, "train.batch_size": 16}
    assert recipe_of(keys, held_out=held_out).needs_timing
    return recipe_of(keys, Machine(peak_operations=1e11, timing=timing), held_out=held_out).config


@pytest.mark.parametrize(("epoch", "dev"), [(10_000, 500), (100, 500), (10_000, 100_000)])
def test_the_steps_fill_the_minutes(epoch, dev):
    config = timed(5, epoch, {"dev": dev})
    scored = config.data.eval_limit or dev
    scorings = math.ceil(config.train.steps / config.train.eval_every)
    assert 240 < 40 + 8 + 0.1 * config.train.steps + scorings * (1 + 0.1 * scored / 16) < 310
    assert (scorings > 1) == (epoch == 100)
    assert (scored < dev) == (dev > 500)


@pytest.mark.parametrize(
    ("rows", "step_seconds", "folds", "epochs"),
    [(50, 0.1, 4, 75), (200, 0.1, 4, 40), (200, 0.4, 2, 18), (400, 0.1, 2, 40), (1000, 0.1, 1, 22)],
)
def test_a_small_file_gets_as_many_folds_as_the_time_allows(rows, step_seconds, folds, epochs):
    steps_per_epoch = math.ceil(rows / 16)
    timing = Timing(step_seconds, 12, spent_seconds=25, steps_per_epoch=steps_per_epoch)
    machine = Machine(peak_operations=5e11, timing=timing)
    values = chosen({}, machine, rows=rows - 10, held_out={"dev": 5, "test": 5})
    assert (values["train.folds"], values["train.steps"] // steps_per_epoch) == (folds, epochs)
    assert (values["model.name"], values["train.eval_every"]) == ("intfloat/e5-small-v2", None)
    assert values["train.steps"] * (1 + 0.75 * folds) * step_seconds < 300 - 25


@pytest.mark.parametrize(
    "keys",
    [{"data.dev": "a.csv"}, {"data.eval_limit": 0}, {"train.patience": 2}, {"train.folds": 0}],
)
def test_folds_give_way_to_what_the_user_asks_for(keys):
    assert chosen(rows=200)["train.folds"] == 2
    assert chosen(keys, rows=200)["train.folds"] == chosen(rows=1500)["train.folds"] == 0


@pytest.mark.parametrize(
    ("facts", "score"),
    [
        ({"record_share": 1}, "exact_match"),
        ({"median_target_characters": 30}, "exact_match"),
        ({}, "sari"),
        ({"targets_are_edits": False}, "sacrebleu"),
    ],
)
def test_the_score_that_suits_the_targets_picks_the_model(facts, score):
    assert chosen(held_out={"dev": 100}, **facts)["train.select"] == score


def test_few_rows_get_a_deep_encoder_with_rates_that_suit_their_targets():
    def recipe(keys=None, **facts):
        values = chosen(keys, Machine(peak_operations=1e14), **facts)
        name = values["model.name"].split("/")[1]
        return name, values["train.learning_rate"], values["train.head_rate_factor"]

    assert recipe(rows=200) == ("e5-small-v2", 2.5e-4, 8)
    assert recipe(rows=200, record_share=1) == ("e5-small-v2", 1e-4, 5)
    assert recipe({"train.learning_rate": 1e-3}, rows=200) == ("e5-small-v2", 1e-3, 1)
    assert "multilingual" in recipe(rows=200, is_english=False)[0]
    assert recipe(rows=2000) == ("bert-base-uncased", 1e-4, 1)


@pytest.mark.parametrize(
    ("keys", "facts", "sees_characters"),
    [
        ({}, {}, True),
        ({}, {"rows": 2000}, False),
        ({}, {"targets_are_edits": False}, False),
        ({}, {"record_share": 1}, False),
        ({}, WORD_FORMS, False),
        ({"model.pointer": False}, {}, False),
        ({"model.pretrained": False}, {}, False),
    ],
)
def test_the_character_pointer_is_for_few_edits(keys, facts, sees_characters):
    assert chosen(keys, **{"rows": 200} | facts)["model.character_pointer"] is sees_characters


def test_records_are_varied_only_where_they_are_few():
    assert chosen(rows=200, record_share=1)["data.varied_rows"] is True
    assert chosen(rows=2000, record_share=1)["data.varied_rows"] is False


def test_only_the_default_layout_trains_in_bfloat16_and_only_where_that_is_faster():
    fast, slow = (Machine(peak_operations=1e11, bfloat16_speedup=x) for x in (1.9, 1.0))
    assert chosen({}, fast)["train.dtype"] == "bfloat16"
    assert (
        chosen({}, slow)["train.dtype"]
        is chosen({"model.layout": "full"}, fast)["train.dtype"]
        is None
    )


def test_a_small_file_is_not_learnt_by_heart():
    assert timed(600, 10, {}).train.steps == 400


def test_a_longer_run_has_more_shapes():
    counts = [recipe_of({"train.minutes": minutes}).bucket_count for minutes in (0.1, 5, 30, 600)]
    assert counts == [1, 5, 9, 12]
    assert recipe_of().bucket_count == 4
    assert recipe_of({"train.steps": 20}).bucket_count == 1
    assert recipe_of({"model.name": BERT_BASE}, rows=100).bucket_count == 4
    assert recipe_of({"model.name": BERT_BASE}, rows=1000).bucket_count == 7
    assert recipe_of({"model.name": BERT_BASE}).bucket_count == 12


# From here on the facts are measured, with the real tokeniser of the smallest encoder.

WORDS = ["house", "river", "garden", "table", "window", "letter", "winter", "market", "doctor"]
COLOURS = ["red", "green", "blue", "black", "white", "pink", "brown", "grey", "yellow"]


def rows_of(make, count=300):
    generator = random.Random(0)
    return [Example(*make(generator.sample(WORDS, 6), number)) for number in range(count)]


def as_record(words, number):
    return " ".join(words), json.dumps({"first_word": words[0], "last_word": words[5]})


def spelt_out(words, number):
    word = words[0][:3] + words[1]
    return word, " ".join(word).upper() + str(number)


def reworded(words, number):
    return " ".join(words), " ".join(COLOURS[WORDS.index(word)] for word in words)


ROWS = {
    "edits": rows_of(lambda words, _: (" ".join(words), " ".join(words).capitalize())),
    "reworded": rows_of(reworded),
    "records": rows_of(as_record),
    "spellings": rows_of(spelt_out),
    "labels": rows_of(lambda words, n: (f"{words[0]} {words[1]}", "odd" if n % 2 else "even")),
    "German": rows_of(lambda _, n: (f"Die Häuser gehören zu den Flüssen {n}", "Schöne Grüße"), 4),
    "long": rows_of(lambda words, _: (" ".join(words * 100), words[0]), 20),
}


@pytest.mark.parametrize(
    ("kind", "letters", "phrases", "examples"),
    [
        ("edits", False, False, "3,000"),
        ("reworded", False, False, "3,000"),
        ("records", False, False, "3,000"),
        ("spellings", True, False, "15,000"),
        ("labels", False, False, "3,000"),
    ],
)
def test_real_rows_get_their_tokens(kind, letters, phrases, examples):
    config = with_values(Config(), {"train.minutes": 5})
    recipe = choose(config, measure(ROWS[kind], {}, None), CPU, None)
    assert (recipe.config.data.letters, recipe.config.data.phrases) == (letters, phrases)
    assert recipe.config.data.records == (kind == "records")
    assert any(f"can see {examples} examples" in choice.reason for choice in recipe.choices)


@pytest.mark.parametrize(
    ("facts", "keys", "pointer", "far_share"),
    [
        ({}, {}, True, 0.1),
        ({"targets_have_fixed_places": True}, {}, True, 0.1),  # Word pieces differ in length.
        ({"are_of_few_symbols": True}, {}, False, 0.1),
        ({"are_of_few_symbols": True, "targets_have_fixed_places": True}, {}, False, 1.0),
        ({"are_of_few_symbols": True}, {"placeholders.far_share": 0.5}, True, 0.5),
    ],
)
def test_in_any_order_the_texts_choose_the_pointer_and_the_loss(facts, keys, pointer, far_share):
    values = chosen({"model.layout": "any"} | keys, **facts)
    assert (values["model.pointer"], values["placeholders.far_share"]) == (pointer, far_share)
    assert values["data.letters"] == facts.get("are_of_few_symbols", False)


def test_real_rows_show_their_language_and_their_length():
    config = recipe_of({"model.name": TINY}).config
    english, german, long = (
        measure(ROWS[kind], {}, None).tokens(config) for kind in ("edits", "German", "long")
    )
    assert (english.is_english, german.is_english) == (True, False)
    assert english.mean_lengths == (8, 8)
    assert english.target_length_at(100) == 6
    assert long.long_length == pytest.approx(602, rel=0.02)  # though only its start is read


def test_a_run_keeps_to_the_hubs_commit():
    config = choose(Config(), measure(ROWS["edits"], {}, None), CPU, None).config
    assert len(config.model.revision) == 40
    assert start_folder(config, None).name == config.model.revision
