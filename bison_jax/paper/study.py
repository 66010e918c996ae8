"""Trains and measures the runs that the tables need. What is finished is never done again."""

import functools
import json
import logging
from collections.abc import Sequence
from typing import Any

import jax
from etils import epath

from bison_jax.config import Config, DataConfig
from bison_jax.data.examples import ReadRequest
from bison_jax.errors import UserError
from bison_jax.formats import predictions_file
from bison_jax.inference.generation import json_lines_with_references
from bison_jax.inference.model import Model
from bison_jax.inference.saved_model import find_model
from bison_jax.paper import cost, markdown, runs
from bison_jax.paper.runs import Run
from bison_jax.paper.tables import (
    ALL_SCORES,
    ATTENTION,
    OFFICIAL_TEST,
    TEST_SCORES,
    Table,
    all_tables,
)
from bison_jax.runtime import storage
from bison_jax.runtime.hosts import on_first
from bison_jax.tasks import TASKS, load_splits, sharc, splits
from bison_jax.tasks.context import context
from bison_jax.training.run import train
from bison_jax.training.workdir import place_of
from bison_jax.training.workdir.identity import Identity

_log = logging.getLogger(__name__)

_TABLES_FILE = "tables.md"
_OFFICIAL_PREDICTIONS_FILE = "sharc_test_predictions.json"
_MEASURES_OF_TRAINING = (TEST_SCORES, ALL_SCORES)  # Training saves these in results.json.
_MEGA = 1e6
_TERA = 1e12


class Study:
    """Manages a folder with a workdir for each run, and the tables that those runs fill."""

    def __init__(self, workdir: str, scale: str, overrides: Sequence[tuple[str, str]]) -> None:
        runs.check_overrides(overrides)
        self._folder = place_of(workdir).path
        self._overrides = overrides
        self._scale_name = scale
        self._scale = runs.SCALES[scale]
        self.tables = all_tables(self._scale)
        self._check_folder()

    @on_first
    def list_runs(self, tables: Sequence[Table]) -> str:
        """Lists each run with its cost and state. Raises if one was made with other settings."""
        lines = [f"{'run':<30}{'steps':>8}{'weights':>10}{'TFLOP':>12}  state"]
        operations_left = 0.0
        for run, measures in _measures_by_run(tables).items():
            config = self._config(run)
            data = _load_splits(config.data)
            Identity(config, splits.fingerprint(data)).check(self._run_folder(run))
            steps, parameters, operations = cost.of(config, data["train"])
            if not self._is_trained(run):
                operations_left += operations
            sizes = f"{steps:>8}{parameters / _MEGA:>8.0f} M{operations / _TERA:>12,.1f}"
            lines.append(f"{run.name:<30}{sizes}  {self._describe_state(run, measures)}")
        teraflops = operations_left / _TERA
        lines.append(f"Left to train: about {teraflops:,.0f} TFLOP, without padding and scoring.")
        return "\n".join(lines)

    def run(self, tables: Sequence[Table]) -> None:
        """Does all that these tables still need.

        All hosts train. What is measured afterwards is little, and is left to the first.
        """
        self._save_tables()
        for run, measures in _measures_by_run(tables).items():
            if not self._is_trained(run):
                _log.info("Run %s.", run.name)
                train(self._config(run), self._run_folder(run), is_one_of_many=True)
            self._finish_run(run, measures)
            jax.clear_caches()
        for table in tables:
            first_row = table.rows[0]
            if first_row.measure == OFFICIAL_TEST:
                self._take_official_test(first_row.runs)
                self._save_tables()

    def render(self, tables: Sequence[Table]) -> str:
        """Returns the tables as Markdown, with what has been measured so far."""
        heading = f"The paper's tables at the scale `{self._scale_name}`: {self._scale.summary}"
        text = markdown.render(heading, tables, self._read_result)
        if self._overrides:
            flags = " ".join(f"--{flag}={value}" for flag, value in self._overrides)
            text += f"\nOverrides: `{flags}`\n"
        return text

    def _run_folder(self, run: Run) -> epath.Path:
        return self._folder / run.name

    def _result_path(self, run: Run, measure: str) -> epath.Path:
        if measure in _MEASURES_OF_TRAINING:
            return self._run_folder(run) / "results.json"
        return self._run_folder(run) / f"{measure}.json"

    def _read_result(self, run: Run, measure: str) -> dict[str, Any] | None:
        """Returns None if the measure has not been taken yet."""
        path = self._result_path(run, measure)
        if not path.exists():
            return None
        result = storage.read_json(path)
        if measure == TEST_SCORES:
            return result.get("test", {})
        return result

    @on_first
    def _is_trained(self, run: Run) -> bool:
        return self._read_result(run, TEST_SCORES) is not None

    def _missing_measures(self, run: Run, measures: list[str]) -> list[str]:
        """Returns the measures that are still to be taken once the run is trained."""
        return [
            measure
            for measure in measures
            if measure not in _MEASURES_OF_TRAINING and not self._read_result(run, measure)
        ]

    def _describe_state(self, run: Run, measures: list[str]) -> str:
        if self._is_trained(run):
            state = "trained"
        elif self._run_folder(run).exists():
            state = "begun"
        else:
            state = "to do"
        missing = self._missing_measures(run, measures)
        if missing:
            state += f"; then {', '.join(missing)}"
        return state

    def _config(self, run: Run) -> Config:
        config = runs.config_of(run, self._scale, self._overrides)
        if config.data.eval_limit == 0:
            raise UserError("The tables need scores. Raise data.eval_limit.")
        return config

    @on_first
    def _check_folder(self) -> None:
        """Raises unless the folder is new, empty, or that of a study."""
        if not self._folder.exists():
            return
        if self._folder.is_dir():
            names = {path.name for path in self._folder.iterdir()}
            if not names or _TABLES_FILE in names:
                return
        raise UserError(f"{self._folder} holds other things. Give another --workdir.")

    @on_first
    def _save_tables(self) -> None:
        storage.make_folder(self._folder)
        storage.write_text(self._folder / _TABLES_FILE, self.render(self.tables))

    @on_first
    def _finish_run(self, run: Run, measures: list[str]) -> None:
        """Frees the space of a trained run's checkpoints, and takes its missing measures."""
        # The checkpoints take up to six times the model's size, and serve only for resuming.
        storage.remove(self._run_folder(run) / "state")
        # The official test waits until all seeds are trained.
        measures = [measure for measure in measures if measure != OFFICIAL_TEST]
        missing = self._missing_measures(run, measures)
        if missing:
            model = find_model(self._run_folder(run)).load()
            for measure in missing:
                self._take_measure(run, measure, model)
        self._save_tables()

    def _take_measure(self, run: Run, measure: str, model: Model) -> None:
        """Measures the attention, or scores another strategy, on the test set."""
        _log.info("Run %s: %s.", run.name, measure)
        data_config = self._config(run).data
        task = TASKS[data_config.task]
        data = _load_splits(data_config)
        groups = task.group(data["test"])[: data_config.eval_limit]
        sources = [group[0].source for group in groups]
        if measure == ATTENTION:
            result = model.analyze(sources).table()
        else:
            generations = model.generate(sources, strategy=measure, progress=True)
            lines = json_lines_with_references(generations, groups)
            storage.write_text(self._run_folder(run) / predictions_file(measure), lines)
            outputs = [generation.text for generation in generations]
            context_scores = context(task, outputs, groups, lambda: data["train"])
            result = task.score(outputs, groups) | context_scores
        storage.write_json(self._result_path(run, measure), result)

    @on_first
    def _take_official_test(self, seed_runs: Sequence[Run]) -> None:
        """Answers ShARC's official test file with the seed that is best on dev, as the paper does.

        The answers are scored if the file has the right ones.
        """
        task_name = self._config(seed_runs[0]).data.task
        test_file = sharc.official_test()
        if test_file is None or task_name != "sharc":
            _log.info("Table 2 is left out: it needs sharc_test.json, and a run on ShARC.")
            return
        best_run = max(seed_runs, key=self._dev_bleu)
        if self._read_result(best_run, OFFICIAL_TEST) is not None:
            return

        rows = list(sharc.read(test_file, ReadRequest("official_test", target=None)))
        model = find_model(self._run_folder(best_run)).load()
        generations = model.generate([row.source for row in rows], progress=True)
        outputs = [generation.text for generation in generations]
        answers = [
            {"utterance_id": row.id, "answer": output}
            for row, output in zip(rows, outputs, strict=True)
        ]
        storage.write_json(self._folder / _OFFICIAL_PREDICTIONS_FILE, answers)
        _log.info("Wrote %s, from %s.", _OFFICIAL_PREDICTIONS_FILE, best_run.name)

        try:
            groups = [[row] for row in sharc.read(test_file, ReadRequest("official_test"))]
            scores = TASKS["sharc"].score(outputs, groups)
        except UserError:
            _log.info("The official test file has no answers, so it is not scored.")
            scores = {}
        storage.write_json(self._result_path(best_run, OFFICIAL_TEST), scores)

    def _dev_bleu(self, run: Run) -> float:
        scores = self._read_result(run, ALL_SCORES) or {}
        return scores.get("dev", {}).get("bleu_4", 0)


def _measures_by_run(tables: Sequence[Table]) -> dict[Run, list[str]]:
    """Returns what is measured on each run. The runs are ordered by seed, with BiSon's first."""
    rows = [row for table in tables for row in table.rows]
    measures_by_run: dict[Run, list[str]] = {}
    for row in rows:
        for run in row.runs:
            measures = measures_by_run.setdefault(run, [])
            if row.measure not in measures:
                measures.append(row.measure)
    variants = list(runs.VARIANTS)
    ordered_runs = sorted(measures_by_run, key=lambda run: (run.seed, variants.index(run.variant)))
    return {run: measures_by_run[run] for run in ordered_runs}


def _load_splits(data_config: DataConfig) -> splits.Splits:
    # A config cannot be hashed, so its JSON is the cache's key.
    return _load_splits_cached(json.dumps(vars(data_config)))


@functools.lru_cache(maxsize=len(runs.DATA_SETS))
def _load_splits_cached(data_config_json: str) -> splits.Splits:
    return load_splits(DataConfig(**json.loads(data_config_json)))
