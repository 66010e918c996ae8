"""Builds an ONNX graph with one loop. A node that does not depend on the loop stands before it."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 20, 9
_FEWEST_FOR_INT8 = 4096  # numbers in a matrix

Declared = tuple["Tensor", Any]  # with its type


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str
    depth: int = 0  # 1 if it is computed in the loop
    data: np.ndarray | None = None  # of a constant
    op: str = ""
    inputs: tuple["Tensor", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()  # all of its node's
    captured: tuple["Tensor", ...] = ()  # what a loop's body reads from outside


def stored_type(dtype: Any) -> np.dtype:
    """All whole numbers have 64 bits, as ONNX's indices do."""
    return np.dtype({"b": np.bool_, "f": np.float32}.get(np.dtype(dtype).kind, np.int64))


def type_number(dtype: Any) -> int:
    return helper.np_dtype_to_tensor_dtype(stored_type(dtype))


class Graph:
    def __init__(self, is_int8: bool = False) -> None:
        self._is_int8, self._numbers = is_int8, itertools.count()
        self._known: dict[object, Tensor] = {}  # Nothing is computed or stored twice.

    def input(self, depth: int, name: str | None = None) -> Tensor:
        return Tensor(name or f"t{next(self._numbers)}", depth)

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        if isinstance(value, Tensor):
            return value
        data = np.asarray(value)
        data = np.array(data, dtype or stored_type(data.dtype), order="C", copy=None)
        key = (data.shape, data.dtype.str, hashlib.sha256(data.data).digest())
        return self._known.setdefault(key, Tensor(f"c{next(self._numbers)}", data=data))

    def op(self, kind: str, *given: Any, **attributes: Any) -> Tensor:
        inputs = tuple(map(self.constant, given))
        if (simpler := self._simplified(kind, inputs, attributes)) is not None:
            return simpler
        depth = max(x.depth for x in inputs)
        key = (kind, *(x.name for x in inputs), repr(attributes))
        name = f"t{next(self._numbers)}"
        return self._known.setdefault(key, Tensor(name, depth, None, kind, inputs, attributes))

    def loop(
        self, given: Sequence[Any], arguments: Sequence[Declared], results: Sequence[Declared]
    ) -> list[Tensor]:
        """From the inputs of a Loop, and those and the outputs of its body."""
        inputs, (body, outside) = (
            tuple(map(self.constant, given)),
            self._body(arguments, results, 1),
        )
        names = tuple(f"t{next(self._numbers)}" for _ in results[1:])
        return [
            Tensor(x, 0, None, "Loop", inputs, {"body": body}, names, (*outside,)) for x in names
        ]

    def model(self, inputs: Sequence[Declared], outputs: dict[str, Declared]) -> onnx.ModelProto:
        graph, _ = self._body(inputs, list(outputs.values()), 0, list(outputs))
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _body(
        self,
        arguments: Sequence[Declared],
        results: Sequence[Declared],
        depth: int,
        names: Sequence[str] = (),
    ) -> tuple[onnx.GraphProto, list[Tensor]]:
        """With only the nodes that its results need. And the tensors that it reads from outside."""
        nodes, stored, outside = [], [], []
        seen, pending = set[str](), [(tensor, False) for tensor, _ in results]
        while pending:
            tensor, is_ready = pending.pop()
            outputs = tensor.outputs or (tensor.name,)
            if is_ready:
                inputs = [x.name for x in tensor.inputs]
                nodes.append(helper.make_node(tensor.op, inputs, outputs, **tensor.attributes))
            elif tensor.name not in seen:
                seen.update(outputs)
                if tensor.depth < depth:
                    outside.append(tensor)
                elif tensor.data is not None:
                    stored.append(numpy_helper.from_array(tensor.data, tensor.name))
                elif tensor.op:
                    pending += [
                        (tensor, True),
                        *((x, False) for x in tensor.inputs + tensor.captured),
                    ]
        outputs_described, unused = [], {name for node in nodes for name in node.output}
        for number, (tensor, kind) in enumerate(results):
            name = names[number] if names else tensor.name
            if name not in unused:  # Each output needs a node of its own.
                name = name if names else f"t{next(self._numbers)}"
                nodes.append(helper.make_node("Identity", [tensor.name], [name]))
            unused.discard(name)
            outputs_described.append(helper.make_value_info(name, kind))
        described = [helper.make_value_info(tensor.name, kind) for tensor, kind in arguments]
        return helper.make_graph(nodes, "bison", described, outputs_described, stored), outside

    def _simplified(
        self, kind: str, inputs: tuple[Tensor, ...], attributes: dict[str, Any]
    ) -> Tensor | None:
        """A step of a small model takes as long as it has nodes, whatever they compute."""
        first, last = inputs[0], inputs[-1]
        if kind == "Reshape" and last.data is not None:
            if first.data is not None:
                return self.constant(first.data.reshape(last.data))
            if first.op == "Reshape":
                return self.op("Reshape", first.inputs[0], last)
        is_number = last.data is not None and (last.data.dtype, last.data.ndim) == (np.float32, 0)
        is_scaled = kind == "Div" and is_number
        if is_scaled and first.op == "Reshape":
            return self.op("Reshape", self.op(kind, first.inputs[0], last), first.inputs[1])
        if is_scaled and first.op == "Gemm" and all(x.data is not None for x in first.inputs[1:]):
            return self.op("Gemm", first.inputs[0], *(x.data / last.data for x in first.inputs[1:]))  # type: ignore[operator]
        if kind == "Transpose" and first.data is not None:
            return self.constant(first.data.transpose(attributes["perm"]))
        if self._is_int8 and kind == "Gather" and _is_large(first) and attributes["axis"] == 0:
            codes, scales = (self.op(kind, x, last, axis=0) for x in self._quantized(first, axis=1))
            return self.op("Mul", self.op("Cast", codes, to=type_number(float)), scales)
        if self._is_int8 and kind in ("Gemm", "MatMul") and _is_large(inputs[1]):
            # The runtime multiplies these out as it loads them, so only the file is smaller.
            codes, scales = self._quantized(inputs[1], axis=0)
            weight = self.op("Mul", self.op("Cast", codes, to=type_number(float)), scales)
            return self.op(kind, first, weight, *inputs[2:])
        return None

    def _quantized(self, matrix: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        assert matrix.data is not None
        scales = np.abs(matrix.data).max(axis=axis, keepdims=True).clip(1e-12) / 127
        return self.constant(np.round(matrix.data / scales), np.int8), self.constant(scales)


def declared(tensor: Tensor, dtype: Any, shape: Sequence[int | str | None]) -> Declared:
    return tensor, helper.make_tensor_type_proto(type_number(dtype), shape)


def _is_large(tensor: Tensor) -> bool:
    data = tensor.data
    return (
        data is not None
        and data.dtype == np.float32
        and data.ndim == 2
        and min(data.shape) > 1
        and data.size >= _FEWEST_FOR_INT8
    )
