"""Spares the tests some tracing and compiling of train steps, most of what a tiny run costs."""

import contextlib
import dataclasses
import sys
from unittest import mock

from bison_jax.runtime import devices
from bison_jax.training.running import trainer

# The modules whose code runs while a step is traced.
_TRACED_MODULES = (
    "bison_jax.method",
    "bison_jax.models",
    "bison_jax.paper.baselines",
    "bison_jax.runtime.devices",
    "bison_jax.training.running.optimizer",
    "bison_jax.training.running.step",
    "bison_jax.training.running.trainable",
)
# Runs that differ only in these keys of `train` have the same step. Any other key makes another.
_KEYS_OUTSIDE_THE_STEP = {
    "checkpoint_every",
    "epochs",
    "eval_every",
    "init_from",
    "learning_rate",
    "log_every",
    "minutes",
    "patience",
    "select",
    "steps",
    "update",
}


@contextlib.contextmanager
def shared_steps():
    """Gives equal runs the same step function, whose compiled programs JAX then finds again."""
    make_step = trainer.make_step
    made = {}

    def make_or_find_step(config, network, is_held=None):
        train = dataclasses.asdict(config.train)
        settings = {name: x for name, x in train.items() if name not in _KEYS_OUTSIDE_THE_STEP}
        held_rows = None if is_held is None else is_held.tobytes()
        code = _traced_code()
        key = (network, repr(settings), repr(config.placeholders), held_rows, devices.platform())
        key += tuple(map(id, code))
        if key not in made:
            # The code is stored too, so that no other object can get one of its ids.
            made[key] = make_step(config, network, is_held), code
        return made[key][0]

    with mock.patch.object(trainer, "make_step", make_or_find_step):
        yield


def _traced_code():
    """Lists the traced modules' functions, methods and constants.

    A test that patches one of them thus gets a step of its own, which sees the patch.
    """
    modules = [x for name, x in sys.modules.copy().items() if name.startswith(_TRACED_MODULES)]
    members = [member for module in modules for member in _members(module)]
    classes = [x for x in members if isinstance(x, type) and x.__module__.startswith("bison_jax")]
    return members + [member for each in classes for member in _members(each)]


def _members(owner):
    """Leaves out what Python itself adds as it runs, such as `__warningregistry__`."""
    return [x for name, x in vars(owner).items() if name == "__call__" or name[:2] != "__"]
