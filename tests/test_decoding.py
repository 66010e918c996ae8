"""The compiled loop against a plain Python one, written from the description of the method."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from support import (
    ENCODER,
    ROOT,
    SPECIAL,
    VOCABULARY,
    bison,
    decoded,
    decoder_of,
    plain_logits,
    random_params,
    scripted,
)

import bison_jax
from bison_jax import UserError
from bison_jax.data.batches import pad
from bison_jax.decoding import strategies
from bison_jax.inference import program
from bison_jax.inference.jobs import Job
from bison_jax.method.layouts.block import BlockLayout
from bison_jax.method.layouts.full import FullLayout
from bison_jax.runtime import devices, runner

T, V = 6, len(VOCABULARY)
SEP, MASK = SPECIAL.sep, SPECIAL.mask
NAMES = [*strategies.STRATEGIES, "confidence@0.2"]
FULL = FullLayout(T)


def plain_decode(logits_of, name, block_size=T):
    """`logits_of` takes the list of slots that exist, and gives a row of logits for each."""
    slots, order, step = [MASK] * T, {}, 0
    while covered := [i for i, token in enumerate(slots) if token == MASK]:
        block_end = (covered[0] // block_size + 1) * block_size
        covered = [i for i in covered if i < block_end]
        seen = slots[: covered[0] + 1 if name == "no_look_ahead" else block_end]
        logits = np.array(logits_of(seen), np.float64)
        logits[:, [MASK, SPECIAL.pad, SPECIAL.cls]] = -np.inf
        p = np.exp(logits - logits.max(-1, keepdims=True))
        p /= p.sum(-1, keepdims=True)
        if name == "highest_probability":
            covered = [covered[p[covered].max(-1).argmax()]]
        elif name == "lowest_entropy":
            covered = [covered[(-p * np.log(p + 1e-300)).sum(-1)[covered].argmin()]]
        elif name.startswith("confidence"):
            threshold = float(name.partition("@")[2] or 0.999)
            surest = covered[p[covered].max(-1).argmax()]
            covered = [i for i in covered if p[i].max() > threshold] or [surest]
        elif name == "margin":
            second, best = np.sort(p[covered])[:, -2:].T
            covered = [covered[(best - second).argmax()]]
        elif name != "one_step_greedy":
            covered = [covered[-1 if name == "right_to_left" else 0]]
        for i in covered:
            slots[i], order[i] = int(p[i].argmax()), step
        if SEP in slots:
            slots = slots[: slots.index(SEP) + 1]
        step += 1
    tokens = [token for token in slots if token != SEP]
    return tokens, [order[i] for i in range(len(tokens))]


def script(*slots):
    """Logits [T, V] from each slot's best token and its lead."""
    logits = np.zeros((T, V), np.float32)
    for slot, (token, lead) in enumerate(slots):
        logits[slot, token] = lead
    return logits


SCRIPTS = {
    "no sep": script((1, 2), (2, 6), (3, 4), (4, 5), (5, 1), (6, 3)),
    "sep first": script((SEP, 1), (2, 6), (3, 4), (4, 5), (5, 2), (6, 3)),
    "second sep further left": script((1, 3), (2, 4), (SEP, 2), (4, 5), (SEP, 9), (6, 8)),
    "sep last": script((1, 3), (2, 4), (3, 2), (4, 5), (5, 9), (SEP, 8)),
    "ties": script(*[(1, 2)] * T),
    "banned tokens lead": script((MASK, 9), (SPECIAL.pad, 9), (SPECIAL.cls, 9), *[(SEP, 3)] * 3),
}


def run_scripts(tables, strategy, **options):
    found = scripted(tables, strategy, **options)
    return [
        (found.slot_ids[i, :length].tolist(), found.order[i, :length].tolist())
        for i, length in enumerate(found.length[: len(tables)])
    ]


@pytest.mark.parametrize("block_size", [T, 4])
@pytest.mark.parametrize("name", NAMES)
def test_scripted_edge_cases_equal_the_plain_loop(name, block_size):
    outputs = run_scripts(list(SCRIPTS.values()), name, block_size=block_size)
    outputs = dict(zip(SCRIPTS, outputs, strict=True))
    for case, table in SCRIPTS.items():
        assert outputs[case] == plain_decode(
            lambda seen, t=table: t[: len(seen)], name, block_size
        ), case
    assert outputs["no sep"][0] == [1, 2, 3, 4, 5, 6]
    assert outputs["sep first"] == ([], [])
    assert outputs["second sep further left"][0] == [1, 2]
    assert outputs["banned tokens lead"][0] == [0, 0, 0]


def test_order_counts_steps_spent_on_slots_that_were_dropped_later():
    strategy = "highest_probability"
    assert run_scripts([SCRIPTS["second sep further left"]], strategy) == [([1, 2], [3, 2])]


def test_confidence_uncovers_all_that_is_sure_or_else_the_surest():
    # Leads of 5 and 6 are probabilities of 0.87 and 0.95.
    for name, order in (("confidence", [4, 0, 2, 1, 5, 3]), ("confidence@0.8", [3, 0, 1, 0, 4, 2])):
        assert run_scripts([SCRIPTS["no sep"]], name)[0][1] == order


def test_a_finished_row_takes_the_next_example():
    steps = []
    tables = [SCRIPTS["no sep"], *[SCRIPTS["sep first"]] * T]
    run_scripts(tables, "left_to_right", on_step=lambda: steps.append(1))
    jax.effects_barrier()
    assert len(steps) == T  # In fixed batches of two it would be T + 3.


def test_a_strategy_that_chooses_nothing_or_the_uncovered_still_advances():
    def strategy(log_probs, covered):
        return ~covered

    assert run_scripts([SCRIPTS["no sep"]], strategy) == [([1, 2, 3, 4, 5, 6], list(range(T)))]


def test_nan_logits_end_the_output_and_never_write_a_banned_token():
    # Sampled from NaN, no token is left, and argmax names the id 0: [PAD] in BERT's vocabulary.
    table, options = np.full((T, V), np.nan, np.float32), {"temperature": 1.0}
    special = SPECIAL._replace(pad=0)
    assert run_scripts([table], "left_to_right", special=special, **options) == [([], [])]


@dataclasses.dataclass
class Threshold:
    """It has `__eq__`, and so no hash."""

    least: object

    def __call__(self, log_probs, covered):
        return log_probs.max(axis=1) > self.least


@pytest.mark.parametrize("wrap", [float, lambda least: np.full(5, least)], ids=["number", "array"])
def test_a_strategy_may_be_a_dataclass_and_may_change_between_calls(paper, wrap):
    model, strategy = bison_jax.load(paper), Threshold(wrap(-99))

    def order():
        return model.generate(["a b"], strategy=strategy, min_length=3)[0].order[:3]

    assert order() == [0, 0, 0]
    strategy.least = wrap(1)
    assert order() == [0, 1, 2]
    assert (strategies.resolve(strategy) == strategies.resolve(strategy)) == (wrap is float)


def test_the_strategy_in_the_docs_runs():
    namespace = {}
    exec((ROOT / "docs/research.md").read_text().split("```python")[1].split("```")[0], namespace)
    outputs = run_scripts([SCRIPTS["no sep"]], namespace["widest_margin"])
    assert outputs == [([1, 2, 3, 4, 5, 6], [4, 0, 2, 1, 5, 3])]


@pytest.mark.parametrize(
    ("strategy", "message"),
    [
        ("left_to_rigt", "Did you mean left_to_right"),
        ("confidence@90", "needs a threshold"),
        ("confidence@high", "needs a threshold"),
        ("no_such_module:choose", "Cannot import"),
        (lambda log_probs, covered: covered.argmax(), "6 booleans"),
        (lambda log_probs, covered: covered if covered[0] else ~covered, "jax.numpy"),
    ],
)
def test_a_faulty_strategy_is_explained(strategy, message):
    with pytest.raises(UserError, match=message):
        strategies.check(strategies.resolve(strategy), T, V)


@functools.cache
def model_params(in_blocks=False):
    params = random_params(0.25)
    params["positions"]["embedding"] *= 3
    params["head"]["bias"][SEP] = 0.5 if in_blocks else 2  # so that outputs of every length occur
    return params


padded_logits = jax.jit(plain_logits)


def model_logits(source, slots, block_size=None):
    ids = np.array([source + slots + [SPECIAL.pad] * (32 - len(source + slots))])
    segments = np.int32(np.arange(32) >= len(source))[None]
    mask = np.tile(np.arange(32) < len(source + slots), (32, 1))
    if block_size:
        block = np.maximum((np.arange(32) - len(source)) // block_size, -1)
        mask &= block <= block[:, None]
    logits = padded_logits(model_params(bool(block_size)), ids, segments, mask[None])
    return np.asarray(logits)[0, len(source) :][: len(slots)]


def make_sources(lengths):
    generator = np.random.default_rng(1)
    return [[SPECIAL.cls, *generator.integers(0, 12, n).tolist(), SEP] for n in lengths]


def decode_all(name, sources, batch_size, source_limit=24, layout=FULL):
    decoder = decoder_of(bison(layout), name, T, source_limit, batch_size=batch_size)
    return [output[:2] for output in decoded(decoder, model_params(layout is not FULL), sources)]


@pytest.mark.parametrize("name", NAMES)
def test_decoding_with_a_model_equals_the_plain_loop(name):
    sources = make_sources(list(range(1, 14)) * 2)
    expected = [plain_decode(functools.partial(model_logits, source), name) for source in sources]
    assert len({len(tokens) for tokens, _ in expected}) > 1
    assert decode_all(name, sources, batch_size=4) == expected


@pytest.mark.parametrize(
    ("name", "block_size", "rows"),
    [
        *((name, 4, 4) for name in NAMES if name != "confidence"),
        ("left_to_right", 1, 1),
        ("right_to_left", 2, 32),  # enough rows for several sources to be encoded at once
        ("lowest_entropy", T, 4),
    ],
)
def test_the_cached_decoder_equals_uncached_passes_under_the_block_mask(name, block_size, rows):
    sources = make_sources(list(range(1, 14)) * 3)
    expected = [
        plain_decode(
            functools.partial(model_logits, source, block_size=block_size), name, block_size
        )
        for source in sources
    ]
    lengths = {len(tokens) for tokens, _ in expected}
    assert min(lengths) < 4 < max(lengths)  # Some end in the first block, and some do not.
    assert decode_all(name, sources, rows, layout=BlockLayout(block_size)) == expected


def test_the_cached_decoder_encodes_sources_of_one_bucket_at_several_widths():
    sources = make_sources([3, 14, 15, 22, 9, 20])  # Up to 14 words fit the width of 16.
    logits = functools.partial(model_logits, block_size=4)
    expected = [plain_decode(functools.partial(logits, s), "left_to_right", 4) for s in sources]
    for rows in (1, 4):
        assert decode_all("left_to_right", sources, rows, layout=BlockLayout(4)) == expected


@pytest.mark.parametrize(
    ("encoder_width", "layout", "rows", "width", "narrower"),
    [
        (768, FULL, 4, 96, (84, 88, 92)),
        (768, FULL, 2, 160, (136, 144, 152)),
        (768, FULL, 32, 16, (4, 8, 12)),
        (768, FULL, 4, 194, (193,)),  # the limit, just past a bucket
        (768, FULL, 1, 96, ()),
        (128, FULL, 4, 96, ()),
        (768, BlockLayout(1), 4, 128, (32, 64, 96)),  # for its new sources
    ],
)
def test_only_a_large_encoders_full_buckets_get_further_widths(
    encoder_width, layout, rows, width, narrower
):
    network = bison(layout, dataclasses.replace(ENCODER, width=encoder_width))
    assert (
        decoder_of(network, "left_to_right", T, 194).plan.narrower_widths(rows, width) == narrower
    )


@pytest.mark.parametrize(("lengths", "width"), [([1, 4], 4), ([5, 2], 8), ([3, 9], 16)])
def test_a_step_runs_at_the_first_width_that_all_its_sources_fit(lengths, width):
    def seen(sources):
        return np.int32(sources.ids.shape[1])

    sources = jax.device_put(pad([[1] * n for n in lengths], 2, 16))
    assert program.at_narrowest(seen, sources, (4, 8), lambda _, x: x) == width


def test_an_output_does_not_depend_on_batch_size_neighbours_or_padding():
    sources = make_sources(list(range(1, 15)) * 3 + [18, 20])  # two buckets, and two chunks at 1
    alone = decode_all("lowest_entropy", sources, batch_size=1)
    assert decode_all("lowest_entropy", sources[::-1], batch_size=4, source_limit=30) == alone[::-1]


@pytest.mark.parametrize("lengths", [[5], [5, 20], [*range(1, 23), *[3] * 400]])
def test_lanes_change_no_output(lengths, monkeypatch):
    sources, run, lanes_used = make_sources(lengths), runner.run, []
    monkeypatch.setattr(devices, "max_lanes", lambda: 1)
    alone = decode_all("left_to_right", sources, None)
    monkeypatch.setattr(devices, "max_lanes", lambda: 3)
    monkeypatch.setattr(runner, "run", lambda x, n: lanes_used.append(min(len(x), n)) or run(x, n))
    assert decode_all("left_to_right", sources, None) == alone
    assert max(lanes_used) == min(len(lengths), 3)


@pytest.mark.parametrize(("layers", "width", "plan"), [(2, 128, (8, 32)), (12, 768, (3, 8))])
def test_many_cores_do_not_multiply_a_large_models_cache(layers, width, plan, monkeypatch):
    monkeypatch.setattr(devices, "max_lanes", lambda: 8)
    config = dataclasses.replace(ENCODER, layers=layers, width=width)
    network = bison(BlockLayout(1), config)
    assert decoder_of(network, "left_to_right", T, 512).plan.lanes_and_rows(8192, 512) == plan


def test_more_sources_need_no_more_compilations():
    decode_all("left_to_right", make_sources([5] * 4), batch_size=4)
    compilations = []

    def listen(event, duration, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            compilations.append(details.get("fun_name", ""))

    decoder = decoder_of(bison(FULL), "left_to_right", T, batch_size=4)
    decoder = dataclasses.replace(decoder, params=runner.place(model_params()))
    jax.monitoring.register_event_duration_secs_listener(listen)
    list(decoder.decode(list(map(Job, make_sources(list(range(1, 14)) * 11)))))
    assert not compilations
    list(decoder.decode(list(map(Job, make_sources([3, 4])))))  # fewer rows
    assert len(compilations) == 1
