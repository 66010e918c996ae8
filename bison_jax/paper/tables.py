"""Defines the paper's tables: what each row needs, and the figures that the paper gives for it."""

from typing import NamedTuple

from bison_jax.paper.runs import DATA_SETS, Run, Scale

TABLE_NUMBERS = ("1", "2", "3", "4", "5", "6", "7", "sweep")

# A measure is what a row wants of its runs. It is one of these four, or else the name of another
# strategy, with which the test set is generated and scored again.
TEST_SCORES = "test"  # the test scores that training saved
ALL_SCORES = "sweep"  # the dev and test scores that training saved
ATTENTION = "attention"
OFFICIAL_TEST = "official_test"

QuotedFigures = tuple[float | str, ...]


class Row(NamedTuple):
    """Says which runs and which measure fill a row of a table."""

    label: str
    runs: tuple[Run, ...]  # one for each seed
    quoted: QuotedFigures = ()  # from the paper, for the first columns
    measure: str = TEST_SCORES
    key_prefix: tuple[str, ...] = ()  # the keys under which a result has this row's scores


class Table(NamedTuple):
    """Describes one of the paper's tables for one data set."""

    number: str
    title: str
    columns: dict[str, str]  # each heading's score, with dots between nested keys: "novel.bleu_4"
    rows: list[Row]

    @property
    def data(self) -> str:
        """Returns the data set, which all of the table's runs share."""
        return self.rows[0].runs[0].data


_COLUMNS = {
    "sharc": {
        "micro accuracy": "micro_accuracy",
        "macro accuracy": "macro_accuracy",
        "B-1": "bleu_1",
        "B-4": "bleu_4",
        "pairs behind BLEU": "bleu_pairs",
    },
    "dd": {
        "B-1": "precision_1",
        "B-2": "precision_2",
        "B-3": "precision_3",
        "B-4": "precision_4",
        "cumulative BLEU": "bleu_4",
        "the same, novel part": "novel.bleu_4",
    },
}
_STRATEGY_HEADINGS = {"sharc": ("B-4", "pairs behind BLEU"), "dd": ("B-4", "cumulative BLEU")}
_ATTENTION_COLUMNS = {
    "source": "source",
    "past": "past",
    "future": "future",
    "past, renormalised": "past_renormalised",
    "future, renormalised": "future_renormalised",
}
_SWEEP_COLUMNS = {
    "dev B-4": "dev.bleu_4",
    "dev pairs behind BLEU": "dev.bleu_pairs",
    "test B-4": "test.bleu_4",
    "test pairs behind BLEU": "test.bleu_pairs",
}
_LABEL_BY_VARIANT = {
    "rnn": "RNN",
    "encoder_decoder": "E&D",
    "bert_decoder": "E&D+B",
    "gpt2": "GPT-2",
    "bison": "BiSon",
    "random": "BiSon from random weights",
}
_COMPARED_VARIANTS = ("rnn", "encoder_decoder", "bert_decoder", "gpt2", "bison")
_SINGLE_SEED_VARIANTS = ("rnn", "encoder_decoder", "bert_decoder")

# These are the paper's figures, for the first columns of each table.
_QUOTED_SCORES: dict[str, dict[str, QuotedFigures]] = {
    "sharc": {
        "encoder_decoder": (31.9, 38.9, 17.1, 1.9),
        "bert_decoder": (54.7, 60.4, 24.3, 4.3),
        "gpt2": (60.4, 65.1, 53.7, 33.9),
        "bison": (64.9, 68.8, 61.8, 46.2),
        "no_look_ahead": (64.3, 67.4, 35.0, 21.3),
        "random": (52.9, 57.4, 21.9, 2.3),
        "lookup": (),
    },
    "dd": {
        "encoder_decoder": (22.3, 6.8, 5.7, 5.2),
        "bert_decoder": (26.1, 7.3, 6.0, 5.5),
        "gpt2": (42.3, 23.6, 20.7, 19.4),
        "bison": (54.9, 32.6, 28.0, 25.6),
        "no_look_ahead": (48.0, 24.6, 18.5, 14.8),
        "random": (46.3, 27.0, 23.6, 22.4),
        "lookup": ("-", 25.8, 20.4, 19.4),  # the paper's IR, which is another retrieval method
    },
}
_QUOTED_B4_BY_STRATEGY = {
    "one_step_greedy": {"sharc": 22.9, "dd": 9.3},
    "lowest_entropy": {"sharc": 40.3, "dd": 16.8},
    "highest_probability": {"sharc": 50.9, "dd": 16.4},
    "left_to_right": {"sharc": 46.2, "dd": 23.8},
}
_QUOTED_ATTENTION = {
    "sharc": ("92.6 ± 3.1", "5.2 ± 2.4", "2.2 ± 1.8", "71.7 ± 13.7", "28.3 ± 13.7"),
    "dd": ("97.0 ± 2.5", "2.3 ± 2.3", "0.7 ± 0.4", "70.2 ± 14.5", "29.8 ± 14.5"),
}
_QUOTED_OFFICIAL_TEST = (66.9, 71.6, 58.8, 44.3)


def all_tables(scale: Scale) -> list[Table]:
    """Returns the tables in the paper's order. Tables 4 to 7 come once for each data set."""
    tables = [
        _comparison_table("1", "sharc", scale),
        _official_test_table(scale),
        _comparison_table("3", "dd", scale),
    ]
    tables += [_look_ahead_table(data, scale) for data in DATA_SETS]
    tables += [_pretraining_table(data, scale) for data in DATA_SETS]
    tables += [_strategies_table(data, scale) for data in DATA_SETS]
    tables += [_attention_table(data) for data in DATA_SETS]
    tables.append(_sweep_table(scale))
    return tables


def _runs_of(data: str, variant: str, scale: Scale) -> tuple[Run, ...]:
    seeds = 1 if variant in _SINGLE_SEED_VARIANTS else scale.seeds
    return tuple(Run(data, variant, seed) for seed in range(seeds))


def _variant_row(data: str, variant: str, scale: Scale) -> Row:
    quoted = _QUOTED_SCORES[data].get(variant, ())
    return Row(_LABEL_BY_VARIANT[variant], _runs_of(data, variant, scale), quoted)


def _comparison_table(number: str, data: str, scale: Scale) -> Table:
    # The lookup needs no run of its own, as every run scores it beside the model.
    rows = [Row("lookup", (Run(data),), _QUOTED_SCORES[data]["lookup"], key_prefix=("lookup",))]
    rows += [_variant_row(data, variant, scale) for variant in _COMPARED_VARIANTS]
    return Table(number, DATA_SETS[data], _COLUMNS[data], rows)


def _official_test_table(scale: Scale) -> Table:
    runs = _runs_of("sharc", "bison", scale)
    row = Row("BiSon, the best seed on dev", runs, _QUOTED_OFFICIAL_TEST, measure=OFFICIAL_TEST)
    return Table("2", "ShARC's official test file", _COLUMNS["sharc"], [row])


def _look_ahead_table(data: str, scale: Scale) -> Table:
    bison = _variant_row(data, "bison", scale)
    quoted = _QUOTED_SCORES[data]["no_look_ahead"]
    past_only = Row("past only", bison.runs, quoted, measure="no_look_ahead")
    return Table("4", f"looking ahead, {DATA_SETS[data]}", _COLUMNS[data], [bison, past_only])


def _pretraining_table(data: str, scale: Scale) -> Table:
    rows = [_variant_row(data, variant, scale) for variant in ("encoder_decoder", "random")]
    return Table("5", f"without pretraining, {DATA_SETS[data]}", _COLUMNS[data], rows)


def _strategies_table(data: str, scale: Scale) -> Table:
    runs = _runs_of(data, "bison", scale)
    rows = []
    for strategy, quoted_by_data in _QUOTED_B4_BY_STRATEGY.items():
        # Training has already scored the test set from left to right.
        measure = TEST_SCORES if strategy == "left_to_right" else strategy
        rows.append(Row(f"`{strategy}`", runs, (quoted_by_data[data],), measure))
    columns = {heading: _COLUMNS[data][heading] for heading in _STRATEGY_HEADINGS[data]}
    return Table("6", f"generation strategies, {DATA_SETS[data]}", columns, rows)


def _attention_table(data: str) -> Table:
    row = Row("BiSon", (Run(data),), _QUOTED_ATTENTION[data], measure=ATTENTION)
    title = f"attention in %, ± over the heads, {DATA_SETS[data]}"
    return Table("7", title, _ATTENTION_COLUMNS, [row])


def _sweep_table(scale: Scale) -> Table:
    rows = []
    for point in scale.sweep:
        label = f"{point.strategy}, mean {point.mean}"
        if point.strategy == "gaussian":
            label += f", deviation {point.std}"
        rows.append(Row(label, (Run("sharc", point=point),), measure=ALL_SCORES))
    return Table("sweep", "placeholder strategies, ShARC", _SWEEP_COLUMNS, rows)
