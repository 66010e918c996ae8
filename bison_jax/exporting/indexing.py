"""Translates the primitives that rearrange arrays, take them apart and put them together.

A rule is given the viewer, the result's shape and type as `out`, the operands, and the primitive's
options under JAX's names for them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from bison_jax.exporting.graph import Tensor
from bison_jax.exporting.views import Shaped, Size, TensorView, Viewer, long_axes, view_of


def _broadcast_in_dim(
    viewer: Viewer, out: Shaped, x: TensorView, *_: TensorView, **options: Any
) -> TensorView:
    return x.moved(options["broadcast_dimensions"], out)


def _transpose(
    viewer: Viewer, out: Shaped, x: TensorView, permutation: Sequence[int]
) -> TensorView:
    return x.moved(np.argsort(permutation).tolist(), out)


def _reshape(viewer: Viewer, out: Shaped, x: TensorView, **_: Any) -> TensorView:
    old_axes = long_axes(x.shape)
    new_axes = long_axes(out.shape)
    old_sizes = [x.shape[axis] for axis in old_axes]
    new_sizes = [out.shape[axis] for axis in new_axes]
    if old_sizes == new_sizes:  # Only axes of the size 1 come or go, which needs no node.
        new_axis_of = dict(zip(old_axes, new_axes, strict=True))
        return x.moved([new_axis_of.get(axis) for axis in range(x.ndim)], out)
    tensor = viewer.reshaped(viewer.expanded(x, old_axes), new_sizes)
    return view_of(tensor, new_axes, out)


def _window(viewer: Viewer, x: TensorView, axis: int, start: Tensor, size: Size) -> TensorView:
    """Returns x[start : start + size] along one axis. `start` is a vector [1]."""
    out = jax.ShapeDtypeStruct((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    if axis not in x.axes or size == x.shape[axis]:
        return view_of(x.tensor, x.axes, out)
    length = viewer.sizes([size])
    if start.data is not None and length.data is not None:
        end = viewer.graph.constant(start.data + length.data)
    else:
        end = viewer.op("Add", start, length)
    tensor = viewer.op("Slice", x.tensor, start, end, [x.axes.index(axis)])
    return view_of(tensor, x.axes, out)


def _slice(
    viewer: Viewer, out: Shaped, x: TensorView, start_indices: Sequence[Size], **_: Any
) -> TensorView:
    for axis, start in enumerate(start_indices):
        x = _window(viewer, x, axis, viewer.sizes([start]), out.shape[axis])
    return x


def _dynamic_slice(
    viewer: Viewer, out: Shaped, x: TensorView, *starts: TensorView, **_: Any
) -> TensorView:
    for axis, start in enumerate(starts):
        if out.shape[axis] == 1 and axis in x.axes:  # One Gather takes a single index.
            tensor_axis = x.axes.index(axis)
            tensor = viewer.op("Gather", x.tensor, _unwrapped(start.tensor), axis=tensor_axis)
            axes = (*x.axes[:tensor_axis], *start.axes, *x.axes[tensor_axis + 1 :])
            x = replace(x, tensor=tensor, axes=axes)
        else:
            x = _window(viewer, x, axis, viewer.arranged(start, [None]), out.shape[axis])
    return view_of(x.tensor, x.axes, out)


def split(viewer: Viewer, x: TensorView, sizes: Sequence[Size], axis: int) -> list[TensorView]:
    """Translates the only primitive with several results, which is therefore not in `RULES`."""
    parts = []
    start = 0
    for size in sizes:
        parts.append(_window(viewer, x, axis, viewer.sizes([start]), size))
        start += size
    return parts


def _concatenate(viewer: Viewer, out: Shaped, *views: TensorView, dimension: int) -> TensorView:
    stored_axes = {axis for view in views for axis in view.stored_axes}
    axes = sorted(stored_axes | {dimension})
    parts = [viewer.expanded(view, axes) for view in views if view.shape[dimension] != 0]
    tensor = viewer.op("Concat", *parts, axis=axes.index(dimension))
    return view_of(tensor, axes, out)


def _stack(viewer: Viewer, out: Shaped, *views: TensorView, axis: int) -> TensorView:
    part = jax.ShapeDtypeStruct((*out.shape[:axis], 1, *out.shape[axis + 1 :]), out.dtype)
    other_axes = [other for other in range(len(out.shape)) if other != axis]
    parts = [view.moved(other_axes, part) for view in views]
    return _concatenate(viewer, out, *parts, dimension=axis)


def _pad(
    viewer: Viewer,
    out: Shaped,
    x: TensorView,
    value: TensorView,
    padding_config: Sequence[tuple[Size, Size, Size]],  # before, after and within each axis
) -> TensorView:
    padded_axes = [
        axis for axis, widths in enumerate(padding_config) if any(width != 0 for width in widths)
    ]
    if not padded_axes:
        return x
    missing_axes = [axis for axis in padded_axes if axis not in x.axes]
    axes = (*missing_axes, *x.axes)
    before = [0 if axis is None else padding_config[axis][0] for axis in axes]
    after = [0 if axis is None else padding_config[axis][1] for axis in axes]
    tensor = viewer.op("Pad", viewer.expanded(x, axes), viewer.sizes(before + after), value.tensor)
    return view_of(tensor, axes, out)


def _gather(
    viewer: Viewer,
    out: Shaped,
    x: TensorView,
    indices: TensorView,
    dimension_numbers: jax.lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Size],
    mode: jax.lax.GatherScatterMode,
    **_: Any,
) -> TensorView:
    """Gathers along one axis. Unless the mode is to clip, no index may be out of range."""
    # 1. Find where each axis of x stands in the result, if it does.
    dropped_axes = dimension_numbers.collapsed_slice_dims + dimension_numbers.operand_batching_dims
    surviving_axes = [axis for axis in range(x.ndim) if axis not in dropped_axes]
    out_axis_of = dict(zip(surviving_axes, dimension_numbers.offset_dims, strict=True))
    out_axes_of_x = [out_axis_of.get(axis) for axis in range(x.ndim)]

    # 2. Find the one axis that is not taken whole. The last axis of `indices` has a column for it.
    indexed = [
        (column, axis)
        for column, axis in enumerate(dimension_numbers.start_index_map)
        if slice_sizes[axis] != x.shape[axis]
    ]
    if not indexed:
        return x.moved(out_axes_of_x, out)
    [(column, axis)] = indexed
    index = _window(viewer, indices, indices.ndim - 1, viewer.sizes([column]), 1)

    # 3. A longer slice has a single start, so it is a window.
    if slice_sizes[axis] != 1:
        window = _window(viewer, x, axis, viewer.arranged(index, [None]), slice_sizes[axis])
        return window.moved(out_axes_of_x, out)

    # 4. Gather single elements.
    index_tensor = _unwrapped(index.tensor)
    x = viewer.with_stored_axes(x, [axis])
    if mode == jax.lax.GatherScatterMode.CLIP:
        index_tensor = viewer.op("Min", index_tensor, viewer.scalar_size(x.shape[axis] - 1))
    tensor_axis = x.axes.index(axis)
    tensor = viewer.op("Gather", x.tensor, index_tensor, axis=tensor_axis)

    # 5. In ONNX's result, the axes of the index stand in the place of the indexed axis.
    batch_axes = [i for i in range(len(out.shape)) if i not in dimension_numbers.offset_dims]
    index_axes = index.moved([*batch_axes, None], out).axes
    x_axes = x.moved(out_axes_of_x, out).axes
    return view_of(tensor, (*x_axes[:tensor_axis], *index_axes, *x_axes[tensor_axis + 1 :]), out)


def _scatter(
    viewer: Viewer, out: Shaped, x: TensorView, indices: TensorView, updates: TensorView, **_: Any
) -> TensorView:
    """Writes into a vector. An index one past its end drops the update, into a spare element."""
    [axis] = long_axes(x.shape)
    spare = viewer.graph.constant([0], x.dtype)
    with_spare = viewer.op("Concat", viewer.expanded(x, [axis]), spare, axis=0)
    index_vector = viewer.expanded(indices, long_axes(indices.shape))
    update_vector = viewer.expanded(updates, long_axes(updates.shape))
    written = viewer.op("ScatterElements", with_spare, index_vector, update_vector)
    return view_of(viewer.op("Slice", written, [0], [-1]), [axis], out)


def _unwrapped(index: Tensor) -> Tensor:
    """Returns i for JAX's `where(i < 0, i + size, i)`, since ONNX takes a negative index as it is.

    That saves three nodes. Any other index is returned unchanged.
    """
    if index.op != "Where":
        return index
    condition, _, otherwise = index.inputs
    if condition.op != "Less":
        return index
    compared, limit = condition.inputs
    is_limit_zero = limit.data is not None and not limit.data.any()
    return compared if compared is otherwise and is_limit_zero else index


RULES: dict[str, Callable[..., TensorView]] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "transpose": _transpose,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
}
