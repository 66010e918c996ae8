"""The paper's tables: what each row needs, and the figures that the paper gives for it."""

from collections.abc import Iterator
from typing import NamedTuple

from bison_jax.paper.runs import DATA, PAPERS_POINT, Run, Scale

# What is measured on a run: "test" and "dev" are its own scores. The others are these two, or
# the name of another strategy on the test set.
ATTENTION, OFFICIAL_TEST = "attention", "official_test"


class Row(NamedTuple):
    label: str
    runs: tuple[Run, ...]  # one for each seed
    quoted: tuple[float | str, ...] = ()  # from the paper, for the first columns
    measure: str = "test"
    within: tuple[str, ...] = ()  # keys that lead to the scores


class Table(NamedTuple):
    number: str
    title: str
    columns: dict[str, str]  # heading to score; dots lead into it
    rows: list[Row]


_SHARC = {
    "micro accuracy": "micro_accuracy",
    "macro accuracy": "macro_accuracy",
    "B-1": "bleu_1",
    "B-4": "bleu_4",
    "pairs behind BLEU": "bleu_pairs",
}
_DD = {f"B-{n}": f"precision_{n}" for n in (1, 2, 3, 4)} | {
    "cumulative BLEU": "bleu_4",
    "the same, novel part": "novel.bleu_4",
}
_COLUMNS = {"sharc": _SHARC, "dd": _DD}
_LABELS = {"encoder_decoder": "E&D", "bert_decoder": "E&D+B", "gpt2": "GPT-2", "bison": "BiSon"}
_QUOTED: dict[str, dict[str, tuple[float | str, ...]]] = {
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
_STRATEGIES = {
    "one_step_greedy": {"sharc": 22.9, "dd": 9.3},
    "lowest_entropy": {"sharc": 40.3, "dd": 16.8},
    "highest_probability": {"sharc": 50.9, "dd": 16.4},
    "left_to_right": {"sharc": 46.2, "dd": 23.8},
}
_ATTENTION = {
    "sharc": ("92.6 ± 3.1", "5.2 ± 2.4", "2.2 ± 1.8", "71.7 ± 13.7", "28.3 ± 13.7"),
    "dd": ("97.0 ± 2.5", "2.3 ± 2.3", "0.7 ± 0.4", "70.2 ± 14.5", "29.8 ± 14.5"),
}
NUMBERS = ("1", "2", "3", "4", "5", "6", "7", "sweep")


def all_tables(scale: Scale) -> list[Table]:
    tables = [table for data in DATA for table in _tables_of(data, scale)]
    return sorted(tables, key=lambda table: NUMBERS.index(table.number))


def _tables_of(data: str, scale: Scale) -> Iterator[Table]:
    name, columns, quoted = DATA[data], _COLUMNS[data], _QUOTED[data]

    def row(variant: str, label: str | None = None) -> Row:
        seeds = 1 if variant.endswith(("_decoder", "rnn")) else scale.seeds
        runs = tuple(Run(data, variant, seed) for seed in range(seeds))
        return Row(label or _LABELS[variant], runs, quoted.get(variant, ()))

    bison = row("bison")
    lookup = Row("lookup", bison.runs[:1], quoted["lookup"], within=("lookup",))
    number = "1" if data == "sharc" else "3"
    yield Table(number, name, columns, [lookup, row("rnn", "RNN"), *map(row, _LABELS)])
    past_only = Row("past only", bison.runs, quoted["no_look_ahead"], "no_look_ahead")
    yield Table("4", f"looking ahead, {name}", columns, [bison, past_only])
    random = row("random", "BiSon from random weights")
    yield Table("5", f"without pretraining, {name}", columns, [row("encoder_decoder"), random])

    shown = {"B-4": columns["B-4"]} | dict(list(columns.items())[4:5])
    rows = [
        Row(f"`{way}`", bison.runs, (figures[data],), "test" if way == "left_to_right" else way)
        for way, figures in _STRATEGIES.items()
    ]
    yield Table("6", f"generation strategies, {name}", shown, rows)
    parts = ("source", "past", "future", "past_renormalised", "future_renormalised")
    attention = Row("BiSon", bison.runs[:1], _ATTENTION[data], ATTENTION)
    headings = {part.replace("_", ", "): part for part in parts}
    yield Table("7", f"attention in %, ± over the heads, {name}", headings, [attention])
    if data != "sharc":
        return
    best = Row("BiSon, the best seed on dev", bison.runs, (66.9, 71.6, 58.8, 44.3), OFFICIAL_TEST)
    yield Table("2", "ShARC's official test file", columns, [best])
    rows = [
        Row(
            f"{point.strategy}, mean {point.mean}"
            + (f", deviation {point.std}" if point.strategy == PAPERS_POINT.strategy else ""),
            (Run(data, point=point),),
            measure="sweep",
        )
        for point in scale.sweep
    ]
    sides = {
        f"{split} {heading}": f"{split}.{columns[heading]}"
        for split in ("dev", "test")
        for heading in ("B-4", "pairs behind BLEU")
    }
    yield Table("sweep", "placeholder strategies, ShARC", sides, rows)
