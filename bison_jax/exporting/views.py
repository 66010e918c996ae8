"""Holds JAX's arrays as views of ONNX's tensors, so that broadcasts and transposes need no node."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike

from bison_jax.exporting.graph import Graph, Tensor, TypedTensor, typed

Axes = tuple[int | None, ...]
Size = Any  # a number, or an expression in JAX's symbolic sizes


class Shaped(Protocol):
    """This is anything with the shape and type of an array, such as JAX's abstract value."""

    @property
    def shape(self) -> tuple[Size, ...]: ...

    @property
    def dtype(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class TensorView:
    """A view says how a tensor stands for an array of this shape and type.

    `axes` has an entry for each axis of the tensor: the array's axis that it stands for, or None
    if it has the size 1. Along the array's other axes, the tensor is repeated. For example, an
    array [2, 3, 4] with the axes (2, None, 0) has a tensor [4, 1, 2], and its element [i, j, k]
    is the tensor's [k, 0, i].
    """

    tensor: Tensor
    axes: Axes
    shape: tuple[Size, ...]
    dtype: np.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def stored_axes(self) -> list[int]:
        """Returns the array's axes that the tensor has, in the tensor's order."""
        return [axis for axis in self.axes if axis is not None]

    def moved(self, new_axes: Sequence[int | None], like: Shaped) -> "TensorView":
        """Returns the tensor as an array like `like`, in which axis i has become `new_axes[i]`."""
        axes = [None if axis is None else new_axes[axis] for axis in self.axes]
        return view_of(self.tensor, axes, like)


def view_of(tensor: Tensor, axes: Sequence[int | None], like: Shaped) -> TensorView:
    """Returns a view with the shape and type of `like`. Its axes of the size 1 become None."""
    long = long_axes(like.shape)
    view_axes = tuple(axis if axis in long else None for axis in axes)
    return TensorView(tensor, view_axes, tuple(like.shape), np.dtype(like.dtype))


def long_axes(shape: Sequence[Size]) -> list[int]:
    """Returns the axes whose size is not 1."""
    return [axis for axis, size in enumerate(shape) if size != 1]


class Viewer:
    """Adds the nodes that turn views into tensors with the axes that an operator needs."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.op = graph.op
        self.symbols: dict[str, Tensor] = {}  # the value [1] of each symbolic size

    def constant(self, value: ArrayLike) -> TensorView:
        array = np.asarray(value)
        return view_of(self.graph.constant(array.squeeze()), long_axes(array.shape), array)

    def constant_value(self, view: TensorView) -> np.ndarray:
        """Returns the whole array that a view of a constant stands for."""
        axes = [axis if axis in view.axes else None for axis in range(view.ndim)]
        unrepeated = np.asarray(self.arranged(view, axes).data, view.dtype)
        return np.broadcast_to(unrepeated, view.shape)

    def arranged(self, view: TensorView, axes: Sequence[int | None]) -> Tensor:
        """Returns the view's tensor with these axes. One that it is repeated on has the size 1."""
        tensor = view.tensor
        current_axes = list(view.axes)
        wanted_axes = [axis if axis in view.axes else None for axis in axes]
        wanted_order = [axis for axis in wanted_axes if axis is not None]
        if wanted_order != view.stored_axes:
            permutation = [view.axes.index(axis) for axis in wanted_order]
            permutation += [index for index, axis in enumerate(view.axes) if axis is None]
            tensor = self.op("Transpose", tensor, perm=permutation)
            current_axes = [view.axes[index] for index in permutation]
        if current_axes == wanted_axes:
            return tensor
        shape = [1 if axis is None else view.shape[axis] for axis in wanted_axes]
        return self.reshaped(tensor, shape)

    def expanded(self, view: TensorView, axes: Sequence[int | None]) -> Tensor:
        """Returns the view's tensor with these axes, each at its full size."""
        tensor = self.arranged(view, axes)
        repeats = [1 if axis is None or axis in view.axes else view.shape[axis] for axis in axes]
        if not long_axes(repeats):
            return tensor
        return self.op("Expand", tensor, self.sizes(repeats))

    def with_stored_axes(self, view: TensorView, axes: Sequence[int]) -> TensorView:
        """Returns the same array, with a tensor that has all of these axes but those of size 1."""
        missing = [axis for axis in axes if axis not in view.axes and view.shape[axis] != 1]
        new_axes = (*missing, *view.axes)
        return replace(view, tensor=self.expanded(view, new_axes), axes=new_axes)

    def packed(self, view: TensorView) -> TypedTensor:
        """Returns the view as it enters or leaves a graph: in full, without its axes of size 1."""
        axes = long_axes(view.shape)
        sizes = [view.shape[axis] for axis in axes]
        fixed_sizes = [size if isinstance(size, int) else None for size in sizes]
        return typed(self.expanded(view, axes), view.dtype, fixed_sizes)

    def aligned(self, views: Sequence[TensorView]) -> tuple[list[Tensor], Axes]:
        """Returns tensors that broadcast against each other, and the axes of their result."""
        axes = _common_axes(views)
        tensors = []
        rank = 0
        for view in views:
            view_axes = view.axes
            if not _broadcasts_to(view_axes, axes):
                first = min(axes.index(axis) for axis in view.stored_axes)
                view_axes = axes[first:]
            tensors.append(self.arranged(view, view_axes))
            rank = max(rank, len(view_axes))
        return tensors, axes[len(axes) - rank :]

    def reshaped(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        # ONNX infers one size that is given as -1, which keeps the shape a constant.
        constant_shape = [size if isinstance(size, int) else -1 for size in shape]
        if constant_shape.count(-1) <= 1:
            shape = constant_shape
        return self.op("Reshape", tensor, self.sizes(shape))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        """Returns a vector of these sizes, which is a constant unless one of them is symbolic."""
        if all(isinstance(size, (int, np.integer)) for size in sizes):
            return self.graph.constant(np.array(sizes, np.int64))
        parts = [self._size_vector(size) for size in sizes]
        if len(parts) == 1:
            return parts[0]
        return self.op("Concat", *parts, axis=0)

    def scalar_size(self, size: Size) -> Tensor:
        return self.reshaped(self.sizes([size]), [])

    def _size_vector(self, size: Size) -> Tensor:
        """Returns a vector [1] for a number, or for one symbol and a number, as in "S + 402"."""
        if isinstance(size, (int, np.integer)):
            return self.sizes([size])
        symbol, _, rest = str(size).partition(" ")
        offset = int(rest.replace(" ", "") or 0)
        if offset == 0:
            return self.symbols[symbol]
        return self.op("Add", self.symbols[symbol], [offset])


def _common_axes(views: Sequence[TensorView]) -> Axes:
    """Returns the axes to which the operands of an elementwise operator are brought.

    If an operand has all that are needed, its order is taken, so that it needs no node. Among
    several, one in the loop is preferred, since a node outside the loop runs only once.
    """
    needed = sorted({axis for view in views for axis in view.stored_axes})
    leader = max(views, key=lambda view: (len(view.stored_axes), view.tensor.depth, len(view.axes)))
    axes = leader.axes if len(leader.stored_axes) == len(needed) else tuple(needed)
    rank = max(len(view.axes) for view in views)
    padding = (None,) * (rank - len(axes))
    return padding + axes


def _broadcasts_to(axes: Axes, target_axes: Axes) -> bool:
    """Returns whether each axis meets its like, when they are lined up from the last one."""
    pairs = zip(reversed(axes), reversed(target_axes), strict=False)
    return all(axis is None or axis == target for axis, target in pairs)
