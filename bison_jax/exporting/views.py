"""JAX's arrays as views of ONNX's tensors, so that broadcasts and transposes need no node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bison_jax.exporting.graph import Graph, Tensor

Axes = tuple[int | None, ...]
Size = Any  # a number, or an expression in JAX's symbolic sizes


class View(NamedTuple):
    tensor: Tensor
    # The array's axis that each of the tensor's stands for. None is one of size 1.
    # Along the array's other axes, the tensor is repeated.
    axes: Axes
    shape: tuple[Size, ...]
    dtype: np.dtype

    @property
    def held(self) -> list[int]:
        return [axis for axis in self.axes if axis is not None]

    def moved(self, places: Sequence[int | None], like: Any) -> "View":
        """As an array of that shape and type, in which its axis i is places[i]."""
        axes = tuple(None if axis is None else places[axis] for axis in self.axes)
        return view_of(self.tensor, axes, like)


def view_of(tensor: Tensor, axes: Sequence[int | None], like: Any) -> View:
    own = tuple(None if axis is None or like.shape[axis] == 1 else axis for axis in axes)
    return View(tensor, own, tuple(like.shape), np.dtype(like.dtype))


def long_axes(shape: Sequence[Size]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


class Viewer:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.op = graph, graph.op
        self.symbols: dict[str, Tensor] = {}  # the value [1] of each symbolic size

    def constant(self, value: Any) -> View:
        array = np.asarray(value)
        return view_of(self.graph.constant(array.squeeze()), long_axes(array.shape), array)

    def array_of(self, view: View) -> np.ndarray:
        """Of a constant, with the size 1 along the axes that it is repeated on."""
        axes = [axis if axis in view.axes else None for axis in range(len(view.shape))]
        return np.asarray(self.arranged(view, axes).data, view.dtype)

    def arranged(self, view: View, axes: Sequence[int | None]) -> Tensor:
        """Its tensor with these axes. One that it does not hold has the size 1."""
        tensor, own = view.tensor, list(view.axes)
        wanted = [axis if axis in own else None for axis in axes]
        if (order := [axis for axis in wanted if axis is not None]) != view.held:
            perm = [*map(own.index, order), *(i for i, axis in enumerate(own) if axis is None)]
            tensor, own = self.op("Transpose", tensor, perm=perm), [own[i] for i in perm]
        if wanted == own:
            return tensor
        return self.reshaped(tensor, [1 if axis is None else view.shape[axis] for axis in wanted])

    def whole(self, view: View, axes: Sequence[int | None]) -> Tensor:
        """Likewise, but repeated along those of them that it does not hold."""
        sizes = [1 if axis is None or axis in view.axes else view.shape[axis] for axis in axes]
        tensor = self.arranged(view, axes)
        return self.op("Expand", tensor, self.sizes(sizes)) if long_axes(sizes) else tensor

    def holding(self, view: View, axes: Sequence[int]) -> View:
        """With a tensor that has all of these axes, but those of size 1."""
        lacking = [axis for axis in axes if axis not in view.axes and view.shape[axis] != 1]
        own = (*lacking, *view.axes)
        return view._replace(tensor=self.whole(view, own), axes=own)

    def aligned(self, views: Sequence[View]) -> tuple[list[Tensor], Axes]:
        """Tensors that broadcast against each other, and the axes of what that gives."""
        held = sorted({axis for view in views for axis in view.held})
        leader = max(views, key=lambda x: (len(x.held), x.tensor.depth, len(x.axes)))
        axes = leader.axes if len(leader.held) == len(held) else tuple(held)
        axes = (None,) * (max(len(view.axes) for view in views) - len(axes)) + axes
        tensors, rank = [], 0
        for view in views:
            own = view.axes
            if any(a not in (None, b) for a, b in zip(own[::-1], axes[::-1], strict=False)):
                own = axes[min(map(axes.index, view.held)) :]
            tensors.append(self.arranged(view, own))
            rank = max(rank, len(own))
        return tensors, axes[len(axes) - rank :]

    def reshaped(self, tensor: Tensor, shape: Sequence[Size]) -> Tensor:
        known = [size if isinstance(size, int) else -1 for size in shape]
        return self.op("Reshape", tensor, self.sizes(known if known.count(-1) <= 1 else shape))

    def sizes(self, sizes: Sequence[Size]) -> Tensor:
        if all(isinstance(size, (int, np.integer)) for size in sizes):
            return self.graph.constant(np.array(sizes, np.int64))
        parts = list(map(self._size, sizes))
        return self.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]

    def _size(self, size: Size) -> Tensor:
        """Each is a number, or one symbol and a number, as in "S + 402"."""
        if isinstance(size, (int, np.integer)):
            return self.sizes([size])
        symbol, _, offset = str(size).partition(" ")
        number = int(offset.replace(" ", "") or 0)
        return self.op("Add", self.symbols[symbol], [number]) if number else self.symbols[symbol]
