import functools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from bison_jax.data import swapped_values
from bison_jax.data.batches import Batches
from bison_jax.data.buckets import MAX_BUCKETS, MIN_BUCKETS


def make(lengths, batch_size=15, seed=0, **more):
    """Example number i has the target [i]."""
    sources, targets = [[1] * n for n in lengths], [[i] for i in range(len(lengths))]
    return Batches(
        sources, targets, batch_size=batch_size, source_limit=410, slot_count=3, seed=seed, **more
    )


@given(
    lengths=st.lists(st.integers(2, 410), min_size=1, max_size=60),
    batch_size=st.integers(1, 20),
    devices=st.integers(1, 8),
    passes=st.integers(1, 3),
)
def test_an_epoch_shows_each_example_once_on_any_devices(lengths, batch_size, devices, passes):
    batches, seen, widths = make(lengths, batch_size), [], set()
    for step in range(batches.steps_per_epoch, 2 * batches.steps_per_epoch):
        batch = batches.batch_at(step, devices=devices, passes=passes)
        real = batch.targets.lengths > 0
        examples = batch.targets.ids[real][:, 0]
        assert batch.sources.ids.shape[:2] == (devices, passes)
        assert examples.tolist() == make(lengths, batch_size).examples_at(step).tolist()
        assert batch.places[real].tolist() == list(range(len(examples)))
        assert batch.sources.lengths[real].tolist() == [lengths[i] for i in examples]
        seen += examples.tolist()
        widths.add(batch.sources.ids.shape[-1])
    assert sorted(seen) == list(range(len(lengths)))
    assert len(widths) <= MIN_BUCKETS
    assert max(widths) <= 410


def test_the_first_epoch_takes_up_its_shapes_one_by_one():
    lengths = np.random.default_rng(0).lognormal(4.4, 0.6, 3000).clip(3, 410).astype(int)
    usual, delayed = make(lengths), make(lengths, shape_delay=10)
    epoch = range(usual.steps_per_epoch)
    widths = [delayed.width_at(step) for step in epoch]
    first_uses = sorted(widths.index(width) for width in set(widths))
    assert len(first_uses) == 4 and all(step >= 10 * n for n, step in enumerate(first_uses))
    seen = np.concatenate([delayed.examples_at(step) for step in epoch])
    assert sorted(seen) == list(range(3000))
    assert (usual.examples_at(len(epoch)) == delayed.examples_at(len(epoch))).all()


def test_the_room_for_stray_tokens_does_not_count_as_work():
    batches = make([40] * 15, adds_stray_tokens=True)
    assert (batches.sizes_at(0), batches.width_at(0) > 50) == ((15, 600, 15), True)


def test_a_long_run_gets_more_buckets_and_less_padding():
    lengths = np.random.default_rng(0).lognormal(4.4, 0.6, 6000).clip(3, 410).astype(int)
    for by_target in (False, True):
        batches = make(lengths, bucket_count=MAX_BUCKETS, by_target=by_target)
        widths = [batches.width_at(step) for step in range(batches.steps_per_epoch)]
        assert len(set(widths)) <= MAX_BUCKETS
        assert np.mean(widths) < 1.15 * lengths.mean()


def test_buckets_save_padding_and_stay_well_shuffled():
    lengths = np.sort(np.random.default_rng(0).lognormal(4.4, 0.6, 6000).clip(3, 410).astype(int))
    batches = make(lengths)
    steps = range(batches.steps_per_epoch)
    widths = np.array([batches.width_at(step) for step in steps])
    assert widths.mean() < 1.45 * lengths.mean()
    assert abs(np.corrcoef(widths, steps)[0, 1]) < 0.15
    assert abs(np.corrcoef(widths[1:], widths[:-1])[0, 1]) < 0.15
    first = [frozenset(batches.examples_at(step)) for step in steps]
    second = [frozenset(batches.examples_at(len(steps) + step)) for step in steps]
    assert max(len(a & b) for a in first[:50] for b in second) <= 5
    assert frozenset(make(lengths, seed=1).examples_at(0)) != first[0]


def test_source_dropout_thins_each_source_anew_and_keeps_its_ends():
    def source_at(step, devices=1):
        sizes = {"batch_size": 1, "source_limit": 410, "slot_count": 3}
        batches = Batches([list(range(402))], [[1]], **sizes, seed=0, source_dropout=0.25)
        ids, lengths = batches.batch_at(step, devices=devices, passes=1).sources
        return ids[0, 0, 0, : lengths[0, 0, 0]].tolist()

    first = source_at(0)
    assert first == sorted({0, *first, 401}) and 270 < len(first) < 330
    assert first == source_at(0, devices=4) != source_at(1)


def test_stray_tokens_fill_only_padding_and_leave_the_values_alone():
    sources = [[1, *range(10, 24), 2], [1, *range(30, 60), 2]]
    targets = [[99, 14, 15, 2], [99, 30, 2]]
    sizes = {"batch_size": 2, "source_limit": 32, "slot_count": 4, "seed": 0}
    batches = Batches(sources, targets, **sizes, adds_stray_tokens=True)
    lengths = set()
    for step in range(100):
        batch = batches.batch_at(step, devices=1, passes=1)
        place = list(batches.examples_at(step)).index(0)
        ids = batch.sources.ids[0, 0, place, : batch.sources.lengths[0, 0, place]].tolist()
        assert batch.sources.lengths[0, 0, 1 - place] == 32
        assert (ids[0], ids[-1], ids.count(14), ids.count(15)) == (1, 2, 1, 1)
        assert ids[ids.index(14) - 1 :][:4] == [13, 14, 15, 16]
        lengths.add(len(ids))
    assert lengths == set(range(16, 23))


def test_a_fold_is_shown_no_token_of_the_rows_that_it_holds_out():
    field = 999
    sources = [[1, *range(100 * row + 10, 100 * row + 40), 2] for row in range(4)]
    targets = [[field, source[1], 2] for source in sources]
    sizes = {"batch_size": 2, "source_limit": 48, "slot_count": 4, "seed": 0}
    swaps = functools.partial(swapped_values.for_records, first_field=field)

    def rows_that_show_through(batches):
        shown = [batches.batch_at(step, devices=1, passes=1).sources.ids for step in range(100)]
        return {token // 100 for ids in shown for token in ids.ravel().tolist()}

    for noise in ({"adds_stray_tokens": True}, {"make_variation": swaps}):
        batches = Batches(sources, targets, **sizes, **noise)
        assert rows_that_show_through(batches.only(np.array([0, 1]))) == {0, 1}


def test_in_one_stream_each_side_is_padded_by_itself():
    sizes = {"batch_size": 1, "source_limit": 64, "slot_count": 64, "seed": 0, "by_target": True}
    batches = Batches([[1] * 10], [[1] * 5], **sizes, slot_cost=0.5, length_step=8)
    assert batches.batch_at(0, devices=1, passes=1).sources.ids.shape[-1] == 16
    assert (batches.width_at(0), batches.slots_at(0)) == (16, 8)
