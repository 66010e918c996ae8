"""Translates what JAX traces into ONNX's nodes, so that the forward pass is written only once.

It knows the primitives that the models use, for one example at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from bison_jax.errors import UserError
from bison_jax.exporting import indexing
from bison_jax.exporting.graph import Tensor, declared, stored_type, type_number
from bison_jax.exporting.views import View, Viewer, long_axes, view_of

_ELEMENTWISE = {
    **{
        name: name.capitalize() for name in ("add", "sub", "mul", "div", "max", "min", "neg", "abs")
    },
    **{name: name.capitalize() for name in ("exp", "log", "sqrt", "erf", "sin", "cos", "not")},
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "logistic": "Sigmoid",
    "gelu": "Gelu",  # It is a compiled function, which would else be many nodes.
}
_REDUCTIONS = {"reduce_sum": "ReduceSum", "reduce_max": "ReduceMax", "reduce_min": "ReduceMin"}
_ALONG_THE_LAST = {"row_softmax": "Softmax", "row_log_softmax": "LogSoftmax"}
_UNCHANGED = ("stop_gradient", "optimization_barrier", "copy")
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "and": True, "or": False}


class Translator(Viewer):
    def run(self, closed: Any, inputs: Sequence[View]) -> list[View]:
        """The outputs of a jaxpr."""
        jaxpr = getattr(closed, "jaxpr", closed)
        constants = map(self.constant, getattr(closed, "consts", ()))
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def read(atom: Any) -> View:
            if hasattr(atom, "val"):
                return self.constant(np.asarray(atom.val, atom.aval.dtype))
            return known[atom]

        for equation in jaxpr.eqns:
            found = self._equation(equation, list(map(read, equation.invars)))
            known.update(
                zip(equation.outvars, [found] if isinstance(found, View) else found, strict=True)
            )
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, views: list[View]) -> View | list[View]:
        name, options = equation.primitive.name, equation.params
        out = equation.outvars[0].aval
        if body := options.get("jaxpr") or options.get("call_jaxpr"):
            name = options.get("name") or getattr(body, "jaxpr", body).debug_info.func_name
            if name not in (*_ELEMENTWISE, *_ALONG_THE_LAST, "normalised", "logaddexp"):
                return self.run(body, views)
        elif name in _UNCHANGED:
            return views
        elif name == "platform_index":  # The last branch is the one for any platform.
            return self.constant(np.int32(len(options["platforms"]) - 1))
        elif name == "cond" and (index := views[0].tensor.data) is not None:
            return self.run(options["branches"][int(index)], views[1:])
        elif name != "broadcast_in_dim" and _is_constant(equation, views):
            arrays = (np.broadcast_to(self.array_of(x), x.shape) for x in views)
            found = equation.primitive.bind(*arrays, **options)
            return list(map(self.constant, jax.tree.leaves(found)))
        if name == "add" and views[0].tensor.data is not None:
            views = views[::-1]
        if name in _NEUTRAL and _is_all(views[1], _NEUTRAL[name]):
            return views[0].moved(range(len(views[0].shape)), out)
        if name == "add" and (fused := self._added_in_product(out, *views)):
            return fused
        if name in _ELEMENTWISE:
            return self._elementwise(functools.partial(self.op, _ELEMENTWISE[name]), out, *views)
        if name in _REDUCTIONS:
            return self._reduced(_REDUCTIONS[name], out, views[0], options["axes"])
        if name in _ALONG_THE_LAST:
            return self._along_the_last(_ALONG_THE_LAST[name], *views)
        if name == "split":
            return indexing.split(self, [x.aval for x in equation.outvars], views[0], **options)
        if rule := indexing.RULES.get(name):
            return rule(self, out, *views, **options)
        if rule := getattr(self, f"_rule_{name}", None):
            return rule(out, *views, **options)
        raise UserError(f"This model computes {name}, which cannot be exported to ONNX.")

    def _elementwise(self, function: Callable[..., Tensor], out: Any, *views: View) -> View:
        tensors, axes = self.aligned(views)
        return view_of(function(*tensors), axes, out)

    def _added_in_product(self, out: Any, first: View, second: View) -> View | None:
        """A Gemm takes what is added to it in the same node."""
        for product, other in ((first, second), (second, first)):
            tensor = product.tensor
            is_open = tensor.op == "Gemm" and len(tensor.inputs) == 2
            if (
                is_open
                and tensor.depth >= other.tensor.depth
                and other.axes in (product.axes, product.axes[1:])
            ):
                return view_of(self.op("Gemm", *tensor.inputs, other.tensor), product.axes, out)
        return None

    def _reduced(self, kind: str, out: Any, view: View, axes: Sequence[int]) -> View:
        view = self.holding(view, axes)
        if places := [view.axes.index(axis) for axis in axes if axis in view.axes]:
            how = ((), {"axis": places[0]}) if kind == "ArgMax" else ((places,), {})
            if len(places) == len(view.axes):
                return view_of(self.op(kind, view.tensor, *how[0], **how[1], keepdims=0), [], out)
            view = view._replace(tensor=self.op(kind, view.tensor, *how[0], **how[1]))
        rest = [axis for axis in range(len(view.shape)) if axis not in axes]
        return view.moved(
            [rest.index(x) if x in rest else None for x in range(len(view.shape))], out
        )

    def _along_the_last(self, kind: str, view: View, *more: Any, **attributes: Any) -> View:
        last = len(view.shape) - 1
        axes = (
            view.axes if view.axes[-1:] == (last,) else (*(x for x in view.held if x != last), last)
        )
        return view_of(self.op(kind, self.whole(view, axes), *more, **attributes), axes, view)

    def packed(self, view: View) -> Any:
        """As it is passed into a body or out of it: whole, and without its axes of size 1."""
        axes = long_axes(view.shape)
        sizes = [size if isinstance(size := view.shape[axis], int) else None for axis in axes]
        return declared(self.whole(view, axes), view.dtype, sizes)

    # A rule is given the result's shape and type, the operands, and the primitive's options.

    def _rule_broadcast_in_dim(self, out: Any, x: View, *_: View, **options: Any) -> View:
        return x.moved(options["broadcast_dimensions"], out)

    def _rule_transpose(self, out: Any, x: View, permutation: Sequence[int]) -> View:
        return x.moved(np.argsort(permutation).tolist(), out)

    def _rule_reshape(self, out: Any, x: View, **_: Any) -> View:
        before, after = long_axes(x.shape), long_axes(out.shape)
        if [x.shape[axis] for axis in before] == [out.shape[axis] for axis in after]:
            places = dict(zip(before, after, strict=True))
            return x.moved(list(map(places.get, range(len(x.shape)))), out)
        tensor = self.reshaped(self.whole(x, before), [out.shape[axis] for axis in after])
        return view_of(tensor, after, out)

    _rule_squeeze = _rule_reshape

    def _rule_iota(self, out: Any, dimension: int, **_: Any) -> View:
        end = self.reshaped(self.sizes([out.shape[dimension]]), [])
        return view_of(self.op("Range", 0, end, 1), [dimension], out)

    def _rule_dim_as_value(self, out: Any, dim: Any) -> View:
        return view_of(self.reshaped(self.sizes([dim]), []), [], out)

    def _rule_convert_element_type(self, out: Any, x: View, **_: Any) -> View:
        is_same = stored_type(x.dtype) == stored_type(out.dtype)
        tensor = x.tensor if is_same else self.op("Cast", x.tensor, to=type_number(out.dtype))
        return view_of(tensor, x.axes, out)

    def _rule_select_n(self, out: Any, which: View, no: View, yes: View) -> View:
        if which.tensor.data is not None and which.tensor.data.size == 1:
            return yes if which.tensor.data.item() else no
        return self._elementwise(functools.partial(self.op, "Where"), out, which, yes, no)

    def _rule_ne(self, out: Any, *views: View) -> View:
        return self._elementwise(lambda a, b: self.op("Not", self.op("Equal", a, b)), out, *views)

    def _rule_and(self, out: Any, *views: View) -> View:
        kind = "And" if out.dtype == bool else "BitwiseAnd"
        return self._elementwise(functools.partial(self.op, kind), out, *views)

    def _rule_or(self, out: Any, *views: View) -> View:
        kind = "Or" if out.dtype == bool else "BitwiseOr"
        return self._elementwise(functools.partial(self.op, kind), out, *views)

    def _rule_shift_left(self, out: Any, x: View, bits: View) -> View:
        return self._elementwise(lambda a, b: self.op("Mul", a, 2**b.data), out, x, bits)

    def _rule_shift_right_arithmetic(self, out: Any, x: View, bits: View) -> View:
        """Below zero it rounds up, where JAX rounds down. No model tells the two apart."""
        return self._elementwise(lambda a, b: self.op("Div", a, 2**b.data), out, x, bits)

    def _rule_logaddexp(self, out: Any, *views: View, **_: Any) -> View:
        def of(a: Tensor, b: Tensor) -> Tensor:
            high = self.op("Max", a, b)
            return self.op(
                "Add", high, self.op("Softplus", self.op("Sub", self.op("Min", a, b), high))
            )

        return self._elementwise(of, out, *views)

    def _rule_normalised(
        self, out: Any, x: View, scale: View, bias: View, epsilon: View, **_: Any
    ) -> View:
        assert epsilon.tensor.data is not None
        small = float(epsilon.tensor.data)
        return self._along_the_last(
            "LayerNormalization", x, self.whole(scale, [0]), self.whole(bias, [0]), epsilon=small
        )

    def _rule_argmax(self, out: Any, x: View, axes: Sequence[int], **_: Any) -> View:
        return self._reduced("ArgMax", out, x, axes)

    def _rule_reduce_or(self, out: Any, x: View, axes: Sequence[int], **_: Any) -> View:
        numbers = x._replace(tensor=self.op("Cast", x.tensor, to=type_number(float)))
        found = self._reduced("ReduceMax", out, numbers, axes)
        return found._replace(tensor=self.op("Cast", found.tensor, to=type_number(bool)))

    def _rule_cumsum(self, out: Any, x: View, axis: int, **_: Any) -> View:
        x = self.holding(x, [axis])
        return x._replace(tensor=self.op("CumSum", x.tensor, x.axes.index(axis)))

    def _rule_dot_general(
        self, out: Any, a: View, b: View, dimension_numbers: Any, **_: Any
    ) -> View:
        summed, batch = dimension_numbers
        free = [
            [axis for axis in range(len(x.shape)) if axis not in (*summed[i], *batch[i])]
            for i, x in enumerate((a, b))
        ]
        first, second = len(batch[0]), len(batch[0]) + len(free[0])

        def long(view: View, axes: Sequence[int], start: int) -> dict[int | None, int | None]:
            """Of these axes those that are longer than 1, with their places in the result."""
            return {x: place for place, x in enumerate(axes, start) if view.shape[x] != 1}

        shared = [long(x, own, 0) for x, own in zip((a, b), batch, strict=True)]
        rows, columns = (
            long(a, free[0], first) or {None: None},
            long(b, free[1], second) or {None: None},
        )
        left = self.whole(a, [*shared[0], *rows, *summed[0]])
        right = self.whole(b, [*shared[1], *summed[1], *columns])
        axes = [*shared[0].values(), *rows.values(), *columns.values()]
        return view_of(self.op("Gemm" if len(axes) == 2 else "MatMul", left, right), axes, out)


def _is_constant(equation: Any, views: Sequence[View]) -> bool:
    shapes = [atom.aval.shape for atom in (*equation.invars, *equation.outvars)]
    is_sized = all(isinstance(size, int) for shape in shapes for size in shape)
    is_sized &= equation.primitive.name != "dim_as_value"
    return is_sized and all(view.tensor.data is not None for view in views)


def _is_all(view: View, value: object) -> bool:
    return view.tensor.data is not None and bool((view.tensor.data == value).all())
