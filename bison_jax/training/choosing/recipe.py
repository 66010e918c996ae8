"""A recipe is a config in which nothing is left open, with the reason for each choice."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from bison_jax import formats
from bison_jax.config import Config, unset, values_of, with_values
from bison_jax.tasks import TASKS


class Choice(NamedTuple):
    values: Mapping[str, Any]  # by config key
    reason: str  # in whole sentences, for the user
    is_logged: bool = False  # The others are shown only by a dry run.


@dataclass(frozen=True)
class Recipe:
    config: Config
    choices: tuple[Choice, ...]
    bucket_count: int  # at most this many shapes of the train step are compiled
    shape_delay: int = 0  # the steps between one shape's first use and the next one's
    began_in_format: int = formats.VERSION

    @property
    def chosen(self) -> dict[str, Any]:
        """Returns the values that were chosen, and not given by the user."""
        return {key: value for choice in self.choices for key, value in choice.values.items()}

    @property
    def needs_timing(self) -> bool:
        """Tells whether the number of steps is still to follow from the time that one takes."""
        return bool(self.config.train.minutes) and not self.config.train.steps


def apply(choice: Choice, config: Config) -> tuple[Config, Choice]:
    """Sets those of a choice's keys that are still open, since a key that the user set wins.

    Returns the new config, and the part of the choice that changed it.
    """
    current = values_of(config)
    open_values = unset(choice.values)
    changes = {}
    for key, value in choice.values.items():
        if current[key] == open_values[key] and current[key] != value:
            changes[key] = value
    return with_values(config, changes), choice._replace(values=changes)


def score_name(config: Config) -> str:
    """Returns the name of the dev score that picks the best model."""
    return config.train.select or TASKS[config.data.task].selection
