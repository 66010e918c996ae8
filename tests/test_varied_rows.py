"""Training varies what a task copies, on both sides alike."""

import functools

import numpy as np

from bison_jax.data import swapped_values, varied_rows
from bison_jax.text.codes import GLUED, code_of, form_of

CLS, SEP, FILLER, COMMON = 1, 2, 3, 4
# These are the tokens of fields. The last two are labels, which stand for a key with its value.
CITY, DAY, TRAIN, FLIGHT = 900, 901, 902, 903
for_records = functools.partial(swapped_values.for_records, first_field=CITY)


def varied(make, source, target, columns, shape=(99, 99)):
    vary, random = make(*columns), np.random.default_rng(0)
    rows = [vary((np.array(source), np.array(target)), shape, random) for _ in range(500)]
    return [(source.tolist(), target.tolist()) for source, target in rows]


def test_an_edit_stays_the_same_edit_or_needs_none():
    names = [code_of(token, 1) for token in range(10, 60)]
    sources = [[CLS, COMMON, FILLER, name, 100 + n, SEP] for n, name in enumerate(names)]
    targets = [[COMMON, name, 100 + n, SEP] for n, name in enumerate(names)]
    rows = varied(varied_rows.for_edits, sources[0], targets[0], (sources, targets))
    for source, target in rows:
        assert [code for code in source[1:] if code != FILLER] == target
        assert (target[0], form_of(target[1]), form_of(target[2])) == (COMMON, 1, 0)
    assert 0.1 < np.mean([FILLER not in source for source, _ in rows]) < 0.2
    assert 0.14 < np.mean([target[1] != names[0] for _, target in rows]) < 0.26


def test_a_rare_word_is_swapped_where_it_is_deleted_but_not_where_it_is_rewritten():
    sources = [[CLS, 200 + n, COMMON, 300 + n, 100 + n, SEP] for n in range(50)]
    targets = [[COMMON, 400 + n, 100 + n, SEP] for n in range(50)]
    rows = varied(varied_rows.for_edits, sources[0], targets[0], (sources, targets))
    edited = [(source, target) for source, target in rows if source[1:] != target]
    assert 0.14 < np.mean([source[1] != 200 for source, _ in edited]) < 0.26
    assert {(source[3], target[1]) for source, target in edited} == {(300, 400)}


def test_a_target_that_would_outgrow_the_batch_does_not_become_a_source():
    source, target = [CLS, 7, SEP], [8, 9, SEP]
    rows = varied(varied_rows.for_edits, source, target, ([source], [target]), shape=(3, 3))
    assert rows == [(source, target)] * len(rows)


def test_a_word_keeps_its_ends_and_its_form():
    def letters(word):
        return [code_of(ord(letter), GLUED) for letter in word]

    source, target = [CLS, *letters("wandern"), SEP], [*letters("gewandert"), SEP]
    rows = varied(varied_rows.for_letters, source, target, ([source], [target]))
    for new_source, new_target in rows:
        assert new_source[1:7] == new_target[2:8]
        assert (new_source[:2], new_source[5:]) == (source[:2], source[5:])
        assert (new_target[:2], new_target[8:]) == (target[:2], target[8:])
    assert 0.6 < np.mean([new_source != source for new_source, _ in rows]) < 0.8


def booking(label, city, day):
    return [CLS, COMMON, *city, FILLER, day, SEP], [label, CITY, *city, DAY, day, SEP]


def varied_bookings(rows, shape=(99, 99)):
    return varied(for_records, *rows[0], list(zip(*rows, strict=True)), shape)


def test_a_value_gives_way_to_one_of_its_field_from_a_row_with_the_same_labels():
    rows = [booking(TRAIN, [10], 20), booking(TRAIN, [11, 12], 21), booking(FLIGHT, [13], 22)]
    expected = [booking(TRAIN, city, day) for city in ([10], [11, 12]) for day in (20, 21)]
    made = varied_bookings(rows)
    assert all(row in expected for row in made)
    assert all(row in made for row in expected)


def test_a_swapped_value_never_outgrows_the_batch():
    rows = [booking(TRAIN, [10], 20), booking(TRAIN, [11, 12], 20)]
    for shape in [(6, 99), (99, 6)]:
        assert all(row == rows[0] for row in varied_bookings(rows, shape))


def test_a_value_that_could_come_from_two_places_stays():
    rows = [booking(TRAIN, [10], 10), booking(TRAIN, [11], 21)]
    assert all(row == rows[0] for row in varied_bookings(rows))
