"""The translation of primitives that take arrays apart and put them together.

A rule is given the result's shape and type, the operands, and the primitive's options.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from bison_jax.exporting.graph import Tensor
from bison_jax.exporting.views import Size, View, Viewer, long_axes, view_of


def _window(viewer: Viewer, x: View, axis: int, start: Tensor, size: Size) -> View:
    like = jax.ShapeDtypeStruct((*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)
    if axis not in x.axes or size == x.shape[axis]:
        return view_of(x.tensor, x.axes, like)
    sizes = viewer.sizes([size])
    is_known = start.data is not None and sizes.data is not None
    end = start.data + sizes.data if is_known else viewer.op("Add", start, sizes)  # type: ignore[operator]
    return view_of(viewer.op("Slice", x.tensor, start, end, [x.axes.index(axis)]), x.axes, like)


def _slice(viewer: Viewer, out: Any, x: View, start_indices: Sequence[Size], **_: Any) -> View:
    for axis, start in enumerate(start_indices):
        x = _window(viewer, x, axis, viewer.sizes([start]), out.shape[axis])
    return x


def _dynamic_slice(viewer: Viewer, out: Any, x: View, *starts: View, **_: Any) -> View:
    for axis, start in enumerate(starts):
        if out.shape[axis] == 1 and axis in x.axes:
            index, place = _unwrapped(start.tensor), x.axes.index(axis)
            axes = (*x.axes[:place], *start.axes, *x.axes[place + 1 :])
            x = x._replace(tensor=viewer.op("Gather", x.tensor, index, axis=place), axes=axes)
        else:
            x = _window(viewer, x, axis, viewer.arranged(start, [None]), out.shape[axis])
    return view_of(x.tensor, x.axes, out)


def split(
    viewer: Viewer, outs: Sequence[Any], x: View, sizes: Sequence[Size], axis: int
) -> list[View]:
    starts = itertools.accumulate(sizes, initial=0)
    return [
        _window(viewer, x, axis, viewer.sizes([a]), n) for a, n in zip(starts, sizes, strict=False)
    ]


def _concatenate(viewer: Viewer, out: Any, *views: View, dimension: int) -> View:
    axes = sorted({dimension, *(axis for view in views for axis in view.held)})
    parts = [viewer.whole(view, axes) for view in views if view.shape[dimension] != 0]
    return view_of(viewer.op("Concat", *parts, axis=axes.index(dimension)), axes, out)


def _stack(viewer: Viewer, out: Any, *views: View, axis: int) -> View:
    like = jax.ShapeDtypeStruct((*out.shape[:axis], 1, *out.shape[axis + 1 :]), out.dtype)
    places = [place for place in range(len(out.shape)) if place != axis]
    return _concatenate(viewer, out, *(x.moved(places, like) for x in views), dimension=axis)


def _pad(viewer: Viewer, out: Any, x: View, value: View, padding_config: Sequence[Any]) -> View:
    if not (
        padded := [axis for axis, pads in enumerate(padding_config) if any(n != 0 for n in pads)]
    ):
        return x
    axes = (*(axis for axis in padded if axis not in x.axes), *x.axes)
    pads = [0 if axis is None else padding_config[axis][side] for side in (0, 1) for axis in axes]
    return view_of(
        viewer.op("Pad", viewer.whole(x, axes), viewer.sizes(pads), value.tensor), axes, out
    )


def _gather(viewer: Viewer, out: Any, x: View, indices: View, **options: Any) -> View:
    """Along one axis. Unless its mode is to clip, no index may be out of range."""
    numbers, sizes = options["dimension_numbers"], options["slice_sizes"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [axis for axis in range(len(x.shape)) if axis not in dropped]
    places = [dict(zip(kept, numbers.offset_dims, strict=True)).get(x) for x in range(len(x.shape))]
    indexed = [(i, a) for i, a in enumerate(numbers.start_index_map) if sizes[a] != x.shape[a]]
    if not indexed:
        return x.moved(places, out)
    ((column, axis),) = indexed
    index = _window(viewer, indices, len(indices.shape) - 1, viewer.sizes([column]), 1)
    if sizes[axis] != 1:
        return _window(viewer, x, axis, viewer.arranged(index, [None]), sizes[axis]).moved(
            places, out
        )
    tensor, x = _unwrapped(index.tensor), viewer.holding(x, [axis])
    if options["mode"] == jax.lax.GatherScatterMode.CLIP:
        tensor = viewer.op("Min", tensor, viewer.reshaped(viewer.sizes([x.shape[axis] - 1]), []))
    batch = [place for place in range(len(out.shape)) if place not in numbers.offset_dims]
    place, own = x.axes.index(axis), x.moved(places, out).axes
    axes = (*own[:place], *index.moved([*batch, None], out).axes, *own[place + 1 :])
    return view_of(viewer.op("Gather", x.tensor, tensor, axis=place), axes, out)


def _scatter(viewer: Viewer, out: Any, x: View, indices: View, updates: View, **_: Any) -> View:
    """Into a vector. An index one past its end drops the update."""
    (axis,), spare = long_axes(x.shape), viewer.graph.constant([0], x.dtype)
    longer = viewer.op("Concat", viewer.whole(x, [axis]), spare, axis=0)
    where, what = (viewer.whole(each, long_axes(each.shape)) for each in (indices, updates))
    written = viewer.op("ScatterElements", longer, where, what)
    return view_of(viewer.op("Slice", written, [0], [-1]), [axis], out)


def _unwrapped(index: Tensor) -> Tensor:
    """Without JAX's three nodes for an index below zero, which ONNX takes as it is."""
    if index.op == "Where" and (test := index.inputs[0]).op == "Less":
        plain, limit = test.inputs
        if plain is index.inputs[2] and limit.data is not None and not limit.data.any():
            return plain
    return index


RULES: dict[str, Callable[..., View]] = {
    "slice": _slice,
    "dynamic_slice": _dynamic_slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "gather": _gather,
    "scatter": _scatter,
}
