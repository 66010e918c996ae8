"""`choose` makes every choice of a run, by the rules that docs/choices.md describes.

A rule is a function of the config so far and the facts. It yields choices, each with its reason.
It need not ask whether the user has set a key: a choice changes only those that are still open.
To add a rule, write it in the file of its topic, and name it in `RULES`.
"""

from collections.abc import Callable, Iterable

from bison_jax.config import Config
from bison_jax.settings import Settings
from bison_jax.training.choosing import basics, encoders, folds, steps, tokens
from bison_jax.training.choosing.facts import Facts, Machine
from bison_jax.training.choosing.profile import Profile
from bison_jax.training.choosing.recipe import Choice, Recipe, apply

# These need only the other keys and the parent's settings.
BASIC_RULES: list[Callable[[Config, Settings | None], Iterable[Choice]]] = [
    basics.starting_weights,
    basics.layout,
    basics.parents_code,
    basics.cutting,
    basics.privacy,
]
# Each sees the choices of those before it.
RULES: list[Callable[[Config, Facts], Iterable[Choice]]] = [
    folds.folds,
    encoders.encoder,
    encoders.revision,
    encoders.no_dropout,
    tokens.chat_parts,
    tokens.records,
    tokens.letters,
    tokens.phrases,
    tokens.varied_rows,
    tokens.pointer,
    tokens.character_pointer,
    tokens.far_slots,
    tokens.length_limits,
    steps.batch_size,
    steps.rates_for_few_rows,
    steps.learning_rate,
    steps.optimizer,
    steps.products,
    steps.selection,
    steps.scored_examples,
    steps.step_count,
    folds.step_count,
]


def choose(config: Config, profile: Profile, machine: Machine, parent: Settings | None) -> Recipe:
    """Returns the whole recipe. The same arguments always give the same one.

    With train.minutes, the number of steps stays open until the machine has a timing. A run
    therefore chooses, times some steps of that recipe, and chooses again.
    """
    facts = Facts(profile, machine, parent)
    config, choices = choose_basics(config, parent)
    for rule in RULES:
        config, made = _apply_all(rule(config, facts), config)
        choices += made
    bucket_count = steps.bucket_count(config, facts)
    return Recipe(config, tuple(choices), bucket_count, steps.shape_delay(config, facts))


def choose_basics(config: Config, parent: Settings | None) -> tuple[Config, list[Choice]]:
    """Makes the choices that need no data. They are enough to build the network."""
    choices = []
    for rule in BASIC_RULES:
        config, made = _apply_all(rule(config, parent), config)
        choices += made
    return config, choices


def _apply_all(choices: Iterable[Choice], config: Config) -> tuple[Config, list[Choice]]:
    """Returns the new config, and those choices that changed it."""
    made = []
    for choice in choices:
        config, change = apply(choice, config)
        if change.values:
            made.append(change)
    return config, made
