"""Translates what JAX traces into ONNX's nodes, so that the forward pass is written only once.

It knows the primitives that the models use, for one example at a time. Their rules are in
computing.py and indexing.py.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bison_jax.errors import UserError
from bison_jax.exporting import computing, indexing
from bison_jax.exporting.views import TensorView, Viewer

Equation = Any  # one step of a jaxpr: a primitive, its operands and its options

_RULES = computing.RULES | indexing.RULES
_IDENTITIES = ("stop_gradient", "optimization_barrier", "copy")
# As the second operand, such a constant leaves the first as it is.
_NEUTRAL_OPERANDS = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}


def translate(viewer: Viewer, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls a JAX function on trees of views, which adds its nodes to the graph.

    Returns the function's result, with a view in the place of each array.
    """
    shapes = jax.tree.map(lambda view: jax.ShapeDtypeStruct(view.shape, view.dtype), arguments)
    jaxpr, result_shapes = jax.make_jaxpr(function, return_shape=True)(*shapes)
    results = _translate_jaxpr(viewer, jaxpr, jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(result_shapes), results)


def _translate_jaxpr(
    viewer: Viewer, program: Any, inputs: Sequence[TensorView]
) -> list[TensorView]:
    """Returns the outputs of a jaxpr, or of a closed one, which holds its constants too."""
    jaxpr = getattr(program, "jaxpr", program)
    constants = [viewer.constant(value) for value in getattr(program, "consts", ())]
    views = dict(zip(jaxpr.constvars, constants, strict=True))
    views.update(zip(jaxpr.invars, inputs, strict=True))

    def look_up(atom: Any) -> TensorView:
        is_literal = hasattr(atom, "val")
        if is_literal:
            return viewer.constant(np.asarray(atom.val, atom.aval.dtype))
        return views[atom]

    for equation in jaxpr.eqns:
        operands = [look_up(atom) for atom in equation.invars]
        results = _translate_equation(viewer, equation, operands)
        views.update(zip(equation.outvars, results, strict=True))
    return [look_up(atom) for atom in jaxpr.outvars]


def _translate_equation(
    viewer: Viewer, equation: Equation, operands: list[TensorView]
) -> list[TensorView]:
    name = equation.primitive.name
    options = equation.params

    body = options.get("jaxpr") or options.get("call_jaxpr")
    if body:
        return _translate_call(viewer, equation, body, operands)
    if name in _IDENTITIES:
        return operands
    if name == "platform_index":  # The last branch is the one for any platform.
        return [viewer.constant(np.int32(len(options["platforms"]) - 1))]
    if name == "cond" and operands[0].tensor.data is not None:
        branch = options["branches"][int(operands[0].tensor.data)]
        return _translate_jaxpr(viewer, branch, operands[1:])
    if _can_compute_now(equation, operands):
        arrays = [viewer.constant_value(operand) for operand in operands]
        results = equation.primitive.bind(*arrays, **options)
        return [viewer.constant(result) for result in jax.tree.leaves(results)]
    if name == "split":
        return indexing.split(viewer, operands[0], options["sizes"], options["axis"])
    return [_translate_primitive(viewer, equation, operands)]


def _translate_call(
    viewer: Viewer, equation: Equation, body: Any, operands: list[TensorView]
) -> list[TensorView]:
    """Translates a called function by the rule for its name, or else by its body."""
    name = equation.params.get("name") or getattr(body, "jaxpr", body).debug_info.func_name
    if name not in computing.FUNCTION_RULES:
        return _translate_jaxpr(viewer, body, operands)
    rule = computing.FUNCTION_RULES[name]
    return [rule(viewer, equation.outvars[0].aval, *operands)]


def _translate_primitive(
    viewer: Viewer, equation: Equation, operands: list[TensorView]
) -> TensorView:
    name = equation.primitive.name
    if name not in _RULES:
        raise UserError(f"This model computes {name}, which cannot be exported to ONNX.")
    out = equation.outvars[0].aval
    if name == "add" and operands[0].tensor.data is not None:
        operands = operands[::-1]  # A constant goes second, where a neutral one is looked for.
    if name in _NEUTRAL_OPERANDS and _is_filled_with(operands[1], _NEUTRAL_OPERANDS[name]):
        return operands[0].moved(range(operands[0].ndim), out)
    return _RULES[name](viewer, out, *operands, **equation.params)


def _can_compute_now(equation: Equation, operands: Sequence[TensorView]) -> bool:
    """Returns whether the result is a constant, which is better stored than computed."""
    # A broadcast is smaller as a view, and a symbolic size is known only when the graph runs.
    if equation.primitive.name in ("broadcast_in_dim", "dim_as_value"):
        return False
    for atom in (*equation.invars, *equation.outvars):
        if not all(isinstance(size, int) for size in atom.aval.shape):
            return False
    return all(operand.tensor.data is not None for operand in operands)


def _is_filled_with(view: TensorView, value: object) -> bool:
    return view.tensor.data is not None and bool((view.tensor.data == value).all())
