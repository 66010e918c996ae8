"""Translates the primitives that compute: elementwise operators, reductions and products.

A rule is given the viewer, the result's shape and type as `out`, the operands, and the primitive's
options under JAX's names for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bison_jax.exporting.graph import stored_type
from bison_jax.exporting.views import Shaped, TensorView, Viewer, view_of

AxisPair = tuple[Sequence[int], Sequence[int]]  # some axes of the left operand, and of the right


def _elementwise(
    kind: str, viewer: Viewer, out: Shaped, *operands: TensorView, **_: Any
) -> TensorView:
    tensors, axes = viewer.aligned(operands)
    return view_of(viewer.op(kind, *tensors), axes, out)


def _add(
    viewer: Viewer, out: Shaped, first: TensorView, second: TensorView, **_: Any
) -> TensorView:
    """Adds in the node of a matrix product where it can, since a Gemm takes a third input."""
    for product, addend in ((first, second), (second, first)):
        if _can_take_addend(product, addend):
            tensor = viewer.op("Gemm", *product.tensor.inputs, addend.tensor)
            return view_of(tensor, product.axes, out)
    return _elementwise("Add", viewer, out, first, second)


def _can_take_addend(product: TensorView, addend: TensorView) -> bool:
    return (
        product.tensor.op == "Gemm"
        and len(product.tensor.inputs) == 2
        # A product outside the loop would else be moved into it.
        and product.tensor.depth >= addend.tensor.depth
        and addend.axes in (product.axes, product.axes[1:])
    )


def _not_equal(viewer: Viewer, out: Shaped, *operands: TensorView) -> TensorView:
    equal = _elementwise("Equal", viewer, out, *operands)
    return replace(equal, tensor=viewer.op("Not", equal.tensor))


def _logical_or_bitwise(
    kind: str, viewer: Viewer, out: Shaped, *operands: TensorView
) -> TensorView:
    if out.dtype != bool:
        kind = f"Bitwise{kind}"
    return _elementwise(kind, viewer, out, *operands)


def _shift(kind: str, viewer: Viewer, out: Shaped, x: TensorView, bits: TensorView) -> TensorView:
    """Shifts by a constant, as a Mul or Div by a power of two.

    Below zero a Div rounds up, where JAX's shift rounds down. No model tells the two apart.
    """
    (tensor, bit_counts), axes = viewer.aligned([x, bits])
    assert bit_counts.data is not None
    return view_of(viewer.op(kind, tensor, 2**bit_counts.data), axes, out)


def _select(
    viewer: Viewer, out: Shaped, condition: TensorView, if_false: TensorView, if_true: TensorView
) -> TensorView:
    constant = condition.tensor.data
    if constant is not None and constant.size == 1:
        return if_true if constant.item() else if_false
    return _elementwise("Where", viewer, out, condition, if_true, if_false)


def _logaddexp(viewer: Viewer, out: Shaped, *operands: TensorView, **_: Any) -> TensorView:
    tensors, axes = viewer.aligned(operands)
    larger = viewer.op("Max", *tensors)
    smaller = viewer.op("Min", *tensors)
    excess = viewer.op("Softplus", viewer.op("Sub", smaller, larger))
    return view_of(viewer.op("Add", larger, excess), axes, out)


def _convert_element_type(viewer: Viewer, out: Shaped, x: TensorView, **_: Any) -> TensorView:
    tensor = x.tensor
    if stored_type(x.dtype) != stored_type(out.dtype):
        tensor = viewer.graph.cast(tensor, out.dtype)
    return view_of(tensor, x.axes, out)


def _iota(viewer: Viewer, out: Shaped, dimension: int, **_: Any) -> TensorView:
    end = viewer.scalar_size(out.shape[dimension])
    return view_of(viewer.op("Range", 0, end, 1), [dimension], out)


def _dim_as_value(viewer: Viewer, out: Shaped, dim: Any) -> TensorView:
    return view_of(viewer.scalar_size(dim), [], out)


def _reduce(
    kind: str, viewer: Viewer, out: Shaped, x: TensorView, axes: Sequence[int], **_: Any
) -> TensorView:
    x = viewer.with_stored_axes(x, axes)
    tensor_axes = [x.axes.index(axis) for axis in axes if axis in x.axes]
    if tensor_axes:  # Else all these axes have the size 1, and nothing is computed.
        # ArgMax takes its one axis as an attribute, and the others take theirs as an input.
        if kind == "ArgMax":
            reduction = partial(viewer.op, kind, x.tensor, axis=tensor_axes[0])
        else:
            reduction = partial(viewer.op, kind, x.tensor, tensor_axes)
        if len(tensor_axes) == len(x.axes):
            return view_of(reduction(keepdims=0), [], out)
        x = replace(x, tensor=reduction())  # The tensor keeps the reduced axes, at the size 1.
    remaining_axes = [axis for axis in range(x.ndim) if axis not in axes]
    out_axis_of = {axis: out_axis for out_axis, axis in enumerate(remaining_axes)}
    return x.moved([out_axis_of.get(axis) for axis in range(x.ndim)], out)


def _reduce_or(
    viewer: Viewer, out: Shaped, x: TensorView, axes: Sequence[int], **_: Any
) -> TensorView:
    numbers = replace(x, tensor=viewer.graph.cast(x.tensor, float))
    largest = _reduce("ReduceMax", viewer, out, numbers, axes)
    return replace(largest, tensor=viewer.graph.cast(largest.tensor, bool))


def _cumsum(viewer: Viewer, out: Shaped, x: TensorView, axis: int, **_: Any) -> TensorView:
    x = viewer.with_stored_axes(x, [axis])
    return replace(x, tensor=viewer.op("CumSum", x.tensor, x.axes.index(axis)))


def _softmax(kind: str, viewer: Viewer, out: Shaped, x: TensorView, **_: Any) -> TensorView:
    axes = _axes_ending_in_last(x)
    return view_of(viewer.op(kind, viewer.expanded(x, axes)), axes, x)


def _layer_norm(
    viewer: Viewer,
    out: Shaped,
    x: TensorView,
    scale: TensorView,
    bias: TensorView,
    epsilon: TensorView,
    **_: Any,
) -> TensorView:
    assert epsilon.tensor.data is not None
    axes = _axes_ending_in_last(x)
    tensor = viewer.op(
        "LayerNormalization",
        viewer.expanded(x, axes),
        viewer.expanded(scale, [0]),
        viewer.expanded(bias, [0]),
        epsilon=float(epsilon.tensor.data),
    )
    return view_of(tensor, axes, x)


def _axes_ending_in_last(x: TensorView) -> Sequence[int | None]:
    """Returns axes for the tensor that end in the array's last: its present ones, if they do."""
    last = x.ndim - 1
    if x.axes and x.axes[-1] == last:
        return x.axes
    others = [axis for axis in x.stored_axes if axis != last]
    return [*others, last]


def _dot_general(
    viewer: Viewer,
    out: Shaped,
    left: TensorView,
    right: TensorView,
    dimension_numbers: tuple[AxisPair, AxisPair],
    **_: Any,
) -> TensorView:
    """Multiplies [batch, rows, summed] by [batch, summed, columns], without axes of the size 1.

    JAX's result has the batch axes, then the left operand's free axes, then the right one's.
    """
    (left_summed, right_summed), (left_batch, right_batch) = dimension_numbers
    left_free = [axis for axis in range(left.ndim) if axis not in (*left_summed, *left_batch)]
    right_free = [axis for axis in range(right.ndim) if axis not in (*right_summed, *right_batch)]
    first_row_axis = len(left_batch)
    first_column_axis = first_row_axis + len(left_free)

    # Each of these maps an operand's axes to the result's. A matrix needs an axis of rows and one
    # of columns, so where no free axis is left, it gets one of the size 1.
    left_batches = _long_axes_in_result(left, left_batch, 0)
    right_batches = _long_axes_in_result(right, right_batch, 0)
    rows = _long_axes_in_result(left, left_free, first_row_axis) or {None: None}
    columns = _long_axes_in_result(right, right_free, first_column_axis) or {None: None}
    # ONNX would take any further axis for one of the batch.
    if len(columns) > 1 or (len(rows) > 1 and left_batches):
        raise NotImplementedError(f"A product of {left.shape} and {right.shape} has too many axes.")

    left_tensor = viewer.expanded(left, [*left_batches, *rows, *left_summed])
    right_tensor = viewer.expanded(right, [*right_batches, *right_summed, *columns])
    axes = [*left_batches.values(), *rows.values(), *columns.values()]
    kind = "Gemm" if len(axes) == 2 else "MatMul"
    return view_of(viewer.op(kind, left_tensor, right_tensor), axes, out)


def _long_axes_in_result(
    x: TensorView, axes: Sequence[int], first_out_axis: int
) -> dict[int | None, int | None]:
    """Numbers these axes on from `first_out_axis`, and returns those whose size is not 1."""
    numbered = enumerate(axes, first_out_axis)
    return {axis: out_axis for out_axis, axis in numbered if x.shape[axis] != 1}


RULES: dict[str, Callable[..., TensorView]] = {
    "add": _add,
    "sub": partial(_elementwise, "Sub"),
    "mul": partial(_elementwise, "Mul"),
    "div": partial(_elementwise, "Div"),
    "max": partial(_elementwise, "Max"),
    "min": partial(_elementwise, "Min"),
    "neg": partial(_elementwise, "Neg"),
    "abs": partial(_elementwise, "Abs"),
    "exp": partial(_elementwise, "Exp"),
    "log": partial(_elementwise, "Log"),
    "sqrt": partial(_elementwise, "Sqrt"),
    "erf": partial(_elementwise, "Erf"),
    "sin": partial(_elementwise, "Sin"),
    "cos": partial(_elementwise, "Cos"),
    "logistic": partial(_elementwise, "Sigmoid"),
    "eq": partial(_elementwise, "Equal"),
    "ne": _not_equal,
    "lt": partial(_elementwise, "Less"),
    "le": partial(_elementwise, "LessOrEqual"),
    "gt": partial(_elementwise, "Greater"),
    "ge": partial(_elementwise, "GreaterOrEqual"),
    "not": partial(_elementwise, "Not"),
    "and": partial(_logical_or_bitwise, "And"),
    "or": partial(_logical_or_bitwise, "Or"),
    "shift_left": partial(_shift, "Mul"),
    "shift_right_arithmetic": partial(_shift, "Div"),
    "select_n": _select,
    "convert_element_type": _convert_element_type,
    "iota": _iota,
    "dim_as_value": _dim_as_value,
    "reduce_sum": partial(_reduce, "ReduceSum"),
    "reduce_max": partial(_reduce, "ReduceMax"),
    "reduce_min": partial(_reduce, "ReduceMin"),
    "reduce_or": _reduce_or,
    "argmax": partial(_reduce, "ArgMax"),
    "cumsum": _cumsum,
    "dot_general": _dot_general,
}

# These jitted functions are known by their names and translated whole, since their bodies would be
# many nodes. All but JAX's own `logaddexp` are in models/layers.py.
FUNCTION_RULES: dict[str, Callable[..., TensorView]] = {
    "gelu": partial(_elementwise, "Gelu"),
    "row_softmax": partial(_softmax, "Softmax"),
    "row_log_softmax": partial(_softmax, "LogSoftmax"),
    "normalised": _layer_norm,
    "logaddexp": _logaddexp,
}
