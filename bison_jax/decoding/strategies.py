"""Which placeholders a step uncovers (section 3.2 of the paper).

A strategy sees one example: `log_probs` [T, V], each slot's distribution, and `covered` [T], true
on the live placeholders. It returns a mask [T] of the slots to uncover. Ties go to the leftmost
slot, as `argmax` has it. In the block layout these are the k slots of the current block.

A user's own may also take the step's number, and may have a method `cover` that takes tokens back.
"""

import contextlib
import copy
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import Bool, Float

from bison_jax.errors import UserError, first_line, suggest
from bison_jax.runtime.imports import import_function

Choose = Callable[..., Bool[Array, "T"]]
Cover = Callable[[Float[Array, "T"], Bool[Array, "T"], Array], Bool[Array, "T"]]
Given = str | Choose  # a name, "module:function" or a function


def every_slot(log_probs: Array, covered: Array) -> Array:
    return covered


def highest_probability(log_probs: Array, covered: Array) -> Array:
    return _best_slot(log_probs.max(axis=-1), covered)


def lowest_entropy(log_probs: Array, covered: Array) -> Array:
    return _best_slot((jnp.exp(log_probs) * log_probs).sum(axis=-1), covered)


@dataclass(frozen=True)
class Confidence:
    """Every slot whose best token has a probability above the threshold. Not in the paper."""

    threshold: float = 0.9

    def __call__(self, log_probs: Array, covered: Array) -> Array:
        return log_probs.max(axis=-1) > math.log(self.threshold)


def leftmost(covered: Array) -> Array:
    return covered.argmax()


def rightmost(covered: Array) -> Array:
    return len(covered) - 1 - covered[::-1].argmax()


@dataclass(frozen=True)
class Strategy:
    choose: Choose = every_slot
    # Names the one slot to look at before the encoder runs, so that only it needs the head.
    only_slot: Callable[[Array], Array] | None = None
    look_ahead: bool = True  # false makes the slots after `only_slot` invisible
    # A user's function may index by token id. Ours get only the tokens that can be written.
    needs_all_tokens: bool = False

    def chosen(self, log_probs: Float[Array, "T V"], covered: Array, step: Array) -> Array:
        """A third parameter with a default is the function's own, and not the step."""
        try:
            inspect.signature(self._own).bind(log_probs, covered)
        except TypeError:
            return self._own(log_probs, covered, step)
        return self._own(log_probs, covered)

    @property
    def cover(self) -> Cover | None:
        cover = getattr(self._own, "cover", None)
        return cover if callable(cover) else None

    @property
    def _own(self) -> Choose:
        return self.choose.choose if isinstance(self.choose, _Snapshot) else self.choose


STRATEGIES = {
    "one_step_greedy": Strategy(every_slot),
    "left_to_right": Strategy(only_slot=leftmost),
    "highest_probability": Strategy(highest_probability),
    "lowest_entropy": Strategy(lowest_entropy),
    "no_look_ahead": Strategy(only_slot=leftmost, look_ahead=False),
    "right_to_left": Strategy(only_slot=rightmost),
    "confidence": Strategy(Confidence()),
}


def resolve(strategy: Given) -> Strategy:
    """A strategy from its name, from `module:function`, or from the function itself."""
    if callable(strategy):
        return Strategy(_hashable(strategy), needs_all_tokens=True)
    if strategy in STRATEGIES:
        return STRATEGIES[strategy]
    if str(strategy).startswith("confidence@"):
        return Strategy(Confidence(_threshold(strategy)))
    if ":" in str(strategy):
        return Strategy(_hashable(import_function(strategy, "the strategy")), needs_all_tokens=True)
    raise UserError(
        f"Unknown strategy {strategy!r}. {suggest(str(strategy), STRATEGIES)} "
        "Your own goes by module:function."
    )


def check(strategy: Strategy, slot_count: int, vocab_size: int) -> None:
    """Traces a user's own once, so that a faulty one is reported before any long work."""
    if not strategy.needs_all_tokens:
        return
    name = getattr(strategy.choose, "__name__", repr(strategy.choose))
    _check(strategy.chosen, name, "log_probs [T, V] and covered [T]", (slot_count, vocab_size))
    if strategy.cover:
        _check(strategy.cover, f"{name}.cover", "log_probs [T], written [T], step", (slot_count,))


def _check(function: Choose, name: str, arguments: str, shape: tuple[int, ...]) -> None:
    slot_count = shape[0]
    contract = f"It must map {arguments} to T = {slot_count} booleans"
    try:
        log_probs, step = jax.ShapeDtypeStruct(shape, jnp.float32), np.int32(0)
        chosen = jax.eval_shape(function, log_probs, np.ones(slot_count, bool), step)
    except Exception as error:
        raise UserError(
            f"The strategy {name} failed: {first_line(error)}. {contract} with jax.numpy."
        ) from error
    if getattr(chosen, "shape", None) != (slot_count,) or chosen.dtype != jnp.bool_:
        raise UserError(f"The strategy {name} returned {chosen}. {contract}.")


def _hashable(choose: Choose) -> Choose:
    try:
        hash(choose)
    except TypeError:
        return _Snapshot(copy.deepcopy(choose))
    return choose


@dataclass(frozen=True)
class _Snapshot:
    """A mutable strategy as it is now. An equal one finds the program that was compiled for it."""

    choose: Choose

    def __call__(self, *arguments: Array) -> Array:
        return self.choose(*arguments)

    def __hash__(self) -> int:
        return hash(type(self.choose))

    def __eq__(self, other: object) -> bool:
        with contextlib.suppress(ValueError):  # Fields that are arrays do not compare.
            return isinstance(other, _Snapshot) and bool(self.choose == other.choose)
        return self is other


def _best_slot(scores: Array, covered: Array) -> Array:
    return jnp.arange(len(covered)) == jnp.where(covered, scores, -jnp.inf).argmax()


def _threshold(strategy: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (threshold := float(strategy.partition("@")[2])) <= 1:
            return threshold
    raise UserError(f"{strategy} needs a threshold above 0 and up to 1, as in confidence@0.7.")
