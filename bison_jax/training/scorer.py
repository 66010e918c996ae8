"""Scoring a run's weights on its held-out splits, and showing how they do."""

import functools
import logging
import textwrap
from collections.abc import Sequence

from bison_jax.config import Config
from bison_jax.data.examples import Group, references
from bison_jax.inference.generation import with_references
from bison_jax.inference.model import Model
from bison_jax.inference.spec import ModelSpec
from bison_jax.models.layers import Params
from bison_jax.runtime import hosts
from bison_jax.runtime.log import printable
from bison_jax.scoring.tally import Scores
from bison_jax.tasks import TASKS
from bison_jax.training import memory, selection
from bison_jax.training.dev_loss import DevLoss

_log = logging.getLogger(__name__)
_SAMPLES = 3


class Scorer:
    def __init__(self, config: Config, spec: ModelSpec, held_out: dict[str, list[Group]]) -> None:
        self._config, self._spec, self._held_out = config, spec, held_out
        self._task = TASKS[config.data.task]

    @functools.cached_property
    def _dev_loss(self) -> DevLoss:
        return DevLoss(self._config, self._spec, self._held_out["dev"])

    def __call__(self, split: str, params: Params, step: int) -> tuple[Scores, str]:
        """The scores, and the predictions as JSON Lines."""
        groups, strategy = self._held_out[split], self._config.decode.strategy
        model = Model(self._spec, params)
        generate = functools.partial(model.generate, strategy=strategy, progress=True)
        with memory.explained(memory.DECODING_ADVICE):
            generations = hosts.shared_out(generate, [group[0].source for group in groups])
            loss = self._dev_loss(params) if split == "dev" else {}
        outputs = [generation.text for generation in generations]
        scores = self._task.score(outputs, groups) | loss
        scores |= selection.own_score(selection.name_of(self._config), outputs, groups)
        shown = ", ".join(f"{k} {v}" for k, v in scores.items() if not isinstance(v, str))
        _log.info("Step %d, %s %s: %s", step, self._task.title, split, shown)
        if split == "dev":
            _log.info("%s", _samples(outputs, groups))
        return scores, with_references(generations, groups)


def _samples(outputs: Sequence[str], groups: Sequence[Group]) -> str:
    """The same few each time, so that one can watch them improve."""
    lines = []
    for i in sorted({len(groups) * number // _SAMPLES for number in range(_SAMPLES)}):
        texts = {"source": groups[i][0].source, "output": outputs[i]}
        for name, text in (texts | {"wanted": references(groups[i])[0]}).items():
            line = textwrap.wrap(text[:1000], 160, max_lines=1, placeholder=" ...")
            lines.append(printable(f"{'-' if name == 'source' else ' '} {name}  {''.join(line)}"))
    return "\n".join(lines)
