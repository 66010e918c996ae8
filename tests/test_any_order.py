"""The model that writes in any order, its comparison with the default one, and Sudoku."""

import json
import re

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SPECIAL, scripted, train_arguments

import bison_jax
from bison_jax.config import ORDERS, DataConfig, PlaceholdersConfig, values_of, with_values
from bison_jax.data.batches import pad
from bison_jax.errors import UserError
from bison_jax.inference.jobs import Job
from bison_jax.method.layouts.any_order import AnyOrderLayout
from bison_jax.method.passes import Query, by_token
from bison_jax.method.placeholders import draw
from bison_jax.paper import comparing
from bison_jax.tasks import load_splits
from bison_jax.text.codes import form_of, token_of
from bison_jax.training.running.preparing import starting_point
from bison_jax.training.workdir import identity, place_of

CLS, SEP, MASK, PAD = SPECIAL
S = 8
T = 6


def test_the_slots_see_each_other_and_the_source_sees_none():
    slots = np.full((1, 3), MASK)
    tokens = AnyOrderLayout().training_sequence(pad([[CLS, SEP]], 1, 3), slots, slots)
    picture = ["".join(".x"[int(sees)] for sees in row) for row in np.asarray(tokens.mask[0])]
    assert picture == 3 * ["xx...."] + 3 * ["xx.xxx"]


def test_what_is_hidden_tells_nothing_of_the_length():
    @jax.jit
    @jax.vmap
    def draws(key):
        def with_length(length):
            is_token = np.arange(T) < length - 1
            keys = {
                "settings": PlaceholdersConfig(suffix=0.0, far_share=0.1),
                "layout": AnyOrderLayout(),
            }
            return draw(key, is_token=is_token, length=np.int32(length), **keys)

        return with_length(2), with_length(5), with_length(0)

    short, long, filler = jax.device_get(draws(jax.random.split(jax.random.key(0), 200)))
    assert (short.hidden == long.hidden).all()
    assert not filler.carries_loss.any()
    assert (short.carries_loss <= short.hidden & short.visible).all()
    follows_a_token = long.hidden[:, 1:4] & ~long.hidden[:, :3]
    assert long.carries_loss[:, 1:4][follows_a_token].all()
    for hidden, visible in zip(short.hidden, short.visible, strict=True):
        first_end = next((slot for slot in range(1, T) if not hidden[slot]), T)
        assert visible.tolist() == [slot <= first_end for slot in range(T)]


@pytest.fixture(scope="module")
def model(backbone):
    keys = {"model.name": backbone, "model.slot_layers": 1, "model.layout": "any"}
    keys |= {"data.max_source_length": S, "data.max_target_length": T}
    start = starting_point(with_values(bison_jax.Config(), keys)).model
    model = start.with_codec(start.codec.with_vocabulary([0, 1, 2, SEP]))
    random = np.random.default_rng(0)

    def weights(path, leaf):
        return np.float32(random.normal(path[-1].key == "scale", 0.3, leaf.shape))

    return model.with_params(jax.tree.map_with_path(weights, model.network.shapes))


@pytest.fixture(scope="module")
def whole_pass(model):
    """One pass without a cache. It gives the log-probability of a code in each slot."""

    @jax.jit
    def run(sources, slot_ids, codes):
        query = Query(slot_ids, np.ones((1, T), bool), np.arange(T)[None])
        prediction = model.network.run_pass(model.params, sources, query, None).prediction
        logits = model.decoder().request.rules.writable(prediction.logits[0], prediction.tokens[0])
        tokens = jax.nn.log_softmax(by_token(logits, prediction.tokens[0], model.codec.size))
        forms = prediction.forms(token_of(codes))[0]
        return tokens[np.arange(T), token_of(codes[0])] + forms[np.arange(T), form_of(codes[0])]

    return run


@settings(max_examples=10)
@given(st.lists(st.integers(0, 7), max_size=S - 2))
def test_each_token_has_the_probability_of_a_whole_pass_at_its_step(model, whole_pass, words):
    source = [CLS, *words, SEP]
    ((output,),) = model.decoder("margin", min_length=T).decode([Job(source)])
    codes, order = np.array([output.token_ids]), np.array([output.order])
    assert sorted(output.order) == list(range(T))
    for slot, step in enumerate(output.order):
        expected = whole_pass(pad([source], 1, S), np.where(order < step, codes, MASK), codes)
        assert output.log_probs[slot] == pytest.approx(float(expected[slot]), abs=1e-3)


def table_of(*slots):
    """Each slot has these probabilities for the first tokens."""
    table = np.full((len(slots), 26), 1e-9)
    for row, probabilities in zip(table, slots, strict=True):
        row[: len(probabilities)] = probabilities
    return np.log(table).astype(np.float32)


@pytest.mark.parametrize(
    ("strategy", "order"),
    [("margin", [2, 1, 0]), ("highest_probability", [1, 2, 0]), ("confidence", [1, 2, 0])],
)
def test_the_surest_slot_comes_first(strategy, order):
    table = table_of([0.52, 0.48], [0.4, 0.2, 0.2, 0.2], [0.7, 0.3])
    assert scripted([table], strategy).order[0].tolist() == order


def test_dev_picks_the_strategy_and_the_model_keeps_it(config, tmp_path, script_scores, command):
    config = with_values(config, {"train.epochs": 1, "train.select": "chrf"})
    script_scores(0.0, 10.0, 30.0, 30.0, 30.0)  # a check, two strategies, dev and test
    status, output, _ = command("train", *train_arguments(config, tmp_path), "--order", "any")
    first, second = ORDERS["any"]["decode.strategy"].split(",")
    assert status == 0
    assert json.loads(output)["dev"]["strategies"] == {first: 10, second: 30}
    model = bison_jax.load(tmp_path)
    assert model.settings.strategy == second
    (filled,) = model.generate(["a b c"], template="a _ c")
    assert re.fullmatch(r"a \S+ c", filled.text)


def test_folds_pick_the_strategy_too(config, tmp_path):
    values = {"data.dev": None, "data.test": None, "train.folds": 1, "train.epochs": 1}
    results = bison_jax.train_and_evaluate(with_values(config, values | ORDERS["any"]), tmp_path)
    scores = results["dev"]["strategies"]
    assert bison_jax.load(tmp_path).settings.strategy == results["dev"]["strategy"]
    assert scores[results["dev"]["strategy"]] == max(scores.values())


def test_an_unknown_order_is_refused():
    with pytest.raises(UserError, match="order cannot be 'every'"):
        bison_jax.fit([("a", "b")], order="every")


def test_compare_trains_two_models_that_differ_only_in_what_they_see(
    config, tmp_path, command, monkeypatch
):
    few = ["left_to_right", "highest_probability"]  # Each takes a program.
    monkeypatch.setattr("bison_jax.inference.model.strategy_names", lambda *_: few)
    monkeypatch.setattr(comparing, "_MIN_SCORED_EXAMPLES", 3)
    config.train.epochs = 1
    status, output, _ = command("compare", *train_arguments(config, tmp_path), "--json")
    assert status == 0
    comparison = json.loads(output)
    assert list(comparison) == ["left_to_right_model", "strategies"]
    assert list(comparison["strategies"]) == few
    for scores in comparison["strategies"].values():
        expected = scores["exact_match"] - comparison["left_to_right_model"]["exact_match"]
        assert scores["difference"]["exact_match"] == pytest.approx(expected, abs=0.02)
        assert scores["passes"] >= 1

    first, second = (
        values_of(identity.used_config(place_of(tmp_path / name).path))
        for name in ("any", "left_to_right")
    )
    different = [key for key in first if first[key] != second[key]]
    assert [key for key in different if key.startswith(("model", "data", "train"))] == [
        "model.layout"
    ]
    assert "the left-to-right model " in comparing.text(comparison, str(tmp_path))


@pytest.mark.parametrize(
    ("interval", "verdict"),
    [([2, 9], "helps here: by margin"), ([-9, -2], "does not help"), ([-2, 9], "show no gain")],
)
def test_the_verdict_goes_by_the_best_strategys_interval(interval, verdict):
    def scores(value, interval):
        return {"sari": value, "difference": {"sari": value - 50, "intervals": {"sari": interval}}}

    strategies = {"left_to_right": scores(10, [-50, -30]), "margin": scores(52, interval)}
    comparison = {"left_to_right_model": {"main_score": "sari"}, "strategies": strategies}
    assert verdict in comparing.verdict(comparison)


def solutions_of(grid, size):
    """Yields every solution, by plain backtracking."""
    if "." not in grid:
        yield grid
        return
    row, column = divmod(grid.index("."), size)
    width = size // 2
    seen = {
        grid[size * r + c]
        for r in range(size)
        for c in range(size)
        if r == row or c == column or (r // 2, c // width) == (row // 2, column // width)
    }
    for digit in set("123456"[:size]) - seen:
        yield from solutions_of(grid.replace(".", digit, 1), size)


@pytest.mark.parametrize(("size", "clues"), [(4, 5), (6, 13)])
def test_a_puzzle_has_one_solution_which_stands_in_one_split(size, clues):
    splits = load_splits(DataConfig(task="sudoku", size=size, clues=clues))
    train, dev, test = ({row.target for row in rows} for rows in splits.values())
    assert train.isdisjoint(test) and train.isdisjoint(dev) and dev.isdisjoint(test)
    for row in splits["test"][:30]:
        puzzle = row.source.replace("\n", "")
        assert len(puzzle) - puzzle.count(".") == clues
        assert list(solutions_of(puzzle, size)) == [row.target.replace("\n", "")]


@pytest.mark.parametrize(
    ("keys", "message"),
    [({"size": 5}, "one of 4, 6, 9"), ({"clues": 36}, "fewer"), ({"clues": 4}, "more data.clues")],
)
def test_puzzles_that_cannot_be_made_are_refused(keys, message):
    with pytest.raises(UserError, match=message):
        load_splits(DataConfig(task="sudoku", **keys))
