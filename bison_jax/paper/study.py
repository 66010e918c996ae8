"""A folder of runs that the tables share. Whatever is finished in it is never done again."""

import functools
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from bison_jax.config import Config, DataConfig
from bison_jax.data.examples import Request
from bison_jax.errors import UserError
from bison_jax.formats import predictions_file
from bison_jax.inference.generation import with_references
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import find_model
from bison_jax.paper import cost, markdown, runs
from bison_jax.paper.runs import Run
from bison_jax.paper.tables import ATTENTION, OFFICIAL_TEST, Table, all_tables
from bison_jax.runtime import storage
from bison_jax.runtime.hosts import on_first
from bison_jax.tasks import TASKS, load_splits, sharc, splits
from bison_jax.tasks.context import context
from bison_jax.training.run import train
from bison_jax.training.workdir import place_of
from bison_jax.training.workdir.identity import Identity

_log = logging.getLogger(__name__)
_OWN_SCORES = ("test", "sweep")
_TABLES = "tables.md"


class Study:
    def __init__(self, workdir: str, scale: str, overrides: Sequence[tuple[str, str]]) -> None:
        runs.check_overrides(overrides)
        self._folder, self._overrides = place_of(workdir).path, overrides
        self._scale_name, self._scale = scale, runs.SCALES[scale]
        self.tables = all_tables(self._scale)
        self._check_folder()

    def listing(self, tables: Sequence[Table]) -> Iterator[str]:
        """Each run with its cost. Refuses a finished one that was made with other settings."""
        yield f"{'run':<30}{'steps':>8}{'weights':>10}{'TFLOP':>12}  state"
        total = 0.0
        for run, measures in _needs(tables).items():
            config, folder = self._config(run), self._folder / run.name
            data = _splits(config.data)
            Identity(config, splits.fingerprint(data)).check(folder)
            steps, parameters, operations = cost.of(config, data["train"])
            is_trained = self.measured(run, "test") is not None
            total += 0 if is_trained else operations
            state = "trained" if is_trained else "begun" if folder.exists() else "to do"
            left = [m for m in measures if m not in _OWN_SCORES and not self.measured(run, m)]
            if left:
                state += f"; then {', '.join(left)}"
            size = f"{steps:>8}{parameters / 1e6:>8.0f} M{operations / 1e12:>12,.1f}"
            yield f"{run.name:<30}{size}  {state}"
        yield f"Left to train: about {total / 1e12:,.0f} TFLOP, without padding and scoring."

    def run(self, tables: Sequence[Table]) -> None:
        """All hosts train. What is measured afterwards is little, and left to the first."""
        self._save_tables()
        for run, measures in _needs(tables).items():
            if on_first(self.measured)(run, "test") is None:
                _log.info("Run %s.", run.name)
                train(self._config(run), self._folder / run.name, is_one_of_many=True)
            self._complete(run, measures)
            jax.clear_caches()
        for table in tables:
            if table.number == "2":
                self._official_test(table.rows[0].runs)
                self._save_tables()

    def render(self, tables: Sequence[Table]) -> str:
        heading = f"The paper's tables at the scale `{self._scale_name}`: {self._scale.summary}"
        text = markdown.render(heading, tables, self.measured)
        flags = " ".join(f"--{flag}={value}" for flag, value in self._overrides)
        return f"{text}\nOverrides: `{flags}`\n" if flags else text

    def measured(self, run: Run, measure: str) -> dict[str, Any] | None:
        path = self._folder / run.name / f"{'results' if measure in _OWN_SCORES else measure}.json"
        if not path.exists():
            return None
        result = storage.read_json(path)
        return result.get("test", {}) if measure == "test" else result

    def _config(self, run: Run) -> Config:
        config = runs.config_of(run, self._scale, self._overrides)
        if config.data.eval_limit == 0:
            raise UserError("The tables need scores. Raise data.eval_limit.")
        return config

    @on_first
    def _check_folder(self) -> None:
        folder = self._folder
        names = {path.name for path in folder.iterdir()} if folder.is_dir() else set()
        if folder.exists() and _TABLES not in names and (names or not folder.is_dir()):
            raise UserError(f"{folder} holds other things. Give another --workdir.")

    @on_first
    def _complete(self, run: Run, measures: list[str]) -> None:
        # Up to six times the model's size, and only for resuming.
        storage.remove(self._folder / run.name / "state")
        left = [m for m in measures if m not in (*_OWN_SCORES, OFFICIAL_TEST)]
        if left := [measure for measure in left if not self.measured(run, measure)]:
            model = find_model(self._folder / run.name).load()
            for measure in left:
                self._measure(run, measure, model)
        self._save_tables()

    @on_first
    def _save_tables(self) -> None:
        storage.make_folder(self._folder)
        storage.write_text(self._folder / _TABLES, self.render(self.tables))

    def _measure(self, run: Run, measure: str, model: Model) -> None:
        _log.info("Run %s: %s.", run.name, measure)
        data, folder = self._config(run).data, self._folder / run.name
        task = TASKS[data.task]
        groups = task.group(_splits(data)["test"])[: data.eval_limit]
        sources = [group[0].source for group in groups]
        if measure == ATTENTION:
            result = model.analyze(sources).table()
        else:
            generations = model.generate(sources, strategy=measure, progress=True)
            lines = with_references(generations, groups)
            storage.write_text(folder / predictions_file(measure), lines)
            outputs = [generation.text for generation in generations]
            known = context(task, outputs, groups, lambda: _splits(data)["train"])
            result = task.score(outputs, groups) | known
        storage.write_json(folder / f"{measure}.json", result)

    @on_first
    def _official_test(self, seeds: Sequence[Run]) -> None:
        """As in the paper, with the best of the seeds. It is scored if the file has the answers."""
        data, place = self._config(seeds[0]).data, sharc.official_test()
        if place is None or data.task != "sharc":
            _log.info("Table 2 is left out: it needs sharc_test.json, and a run on ShARC.")
            return
        on_dev = {run: (self.measured(run, "sweep") or {}).get("dev", {}) for run in seeds}
        best = max(seeds, key=lambda run: on_dev[run].get("bleu_4", 0))
        if self.measured(best, OFFICIAL_TEST) is not None:
            return
        rows = list(sharc.read(place, Request("official_test", target=None)))
        model = find_model(self._folder / best.name).load()
        outputs = [each.text for each in model.generate([r.source for r in rows], progress=True)]
        answers = [{"utterance_id": r.id, "answer": x} for r, x in zip(rows, outputs, strict=True)]
        storage.write_json(self._folder / "sharc_test_predictions.json", answers)
        _log.info("Wrote sharc_test_predictions.json, from %s.", best.name)
        try:
            gold = [[row] for row in sharc.read(place, Request("official_test"))]
            scores = TASKS["sharc"].score(outputs, gold)
        except UserError:
            _log.info("The official test file has no answers, so it is not scored.")
            scores = {}
        storage.write_json(self._folder / best.name / f"{OFFICIAL_TEST}.json", scores)


def _needs(tables: Sequence[Table]) -> dict[Run, list[str]]:
    """The runs, BiSon's first, and what is measured on each."""
    needs: dict[Run, list[str]] = {}
    for row in (row for table in tables for row in table.rows):
        for run in row.runs:
            needs[run] = list(dict.fromkeys([*needs.get(run, []), row.measure]))
    order = sorted(needs, key=lambda run: (run.seed, list(runs.VARIANTS).index(run.variant)))
    return {run: needs[run] for run in order}


def _splits(data: DataConfig) -> splits.Splits:
    return _cached_splits(json.dumps(vars(data)))


@functools.lru_cache(maxsize=2)
def _cached_splits(settings: str) -> splits.Splits:
    return load_splits(DataConfig(**json.loads(settings)))
