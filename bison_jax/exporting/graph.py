"""Builds an ONNX graph with one loop. A node that does not depend on the loop stands before it."""

import hashlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper, numpy_helper

_OPSET = 20
_IR_VERSION = 9
_MIN_INT8_MATRIX_SIZE = 4096  # A matrix with fewer numbers stays in float32.
# For a narrower matrix, rounding the other operand takes longer than integers save.
_MIN_WIDTH_FOR_INTEGER_PRODUCT = 384
_INT8_MAX = 127
_UINT8_ZERO = 128
_MIN_INT8_RANGE = 1e-12  # keeps a row of zeros from being divided by 0

# The depths of a tensor.
OUTSIDE_LOOP = 0
INSIDE_LOOP = 1


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor is a constant if it has `data`, a node's output if it has `op`, or else an input."""

    name: str
    depth: int = OUTSIDE_LOOP
    data: np.ndarray | None = None
    op: str = ""
    inputs: tuple["Tensor", ...] = ()
    attributes: dict[str, Any] = field(default_factory=dict)
    output_names: tuple[str, ...] = ()  # of all that the node gives, if that is more than one
    captured: tuple["Tensor", ...] = ()  # what a Loop's body reads from outside


class TypedTensor(NamedTuple):
    """ONNX needs to be told the type and shape of each input and output of a graph."""

    tensor: Tensor
    type: onnx.TypeProto


class _Contents(NamedTuple):
    nodes: list[onnx.NodeProto]  # each after those that it reads
    initializers: list[onnx.TensorProto]  # the constants
    captured: list[Tensor]  # what the nodes read from the graph around this one


def stored_type(dtype: DTypeLike) -> np.dtype:
    """Returns the type that the graph uses. All integers have 64 bits, as ONNX's indices do."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.dtype(np.bool_)
    if kind == "f":
        return np.dtype(np.float32)
    return np.dtype(np.int64)


def onnx_type(dtype: DTypeLike) -> int:
    """Returns ONNX's number for the stored type."""
    return helper.np_dtype_to_tensor_dtype(stored_type(dtype))


def typed(tensor: Tensor, dtype: DTypeLike, shape: Sequence[int | str | None]) -> TypedTensor:
    """Declares a tensor's type. A size that varies is a name, or None."""
    return TypedTensor(tensor, helper.make_tensor_type_proto(onnx_type(dtype), shape))


class Graph:
    """Makes tensors, and then a model of those that its outputs need.

    An equal constant or node is the same tensor, so nothing is stored or computed twice.
    """

    def __init__(self, is_int8: bool = False) -> None:
        self._is_int8 = is_int8
        self._name_counter = itertools.count()
        self._tensor_cache: dict[object, Tensor] = {}

    def input(self, depth: int, name: str | None = None) -> Tensor:
        """Returns a new input of the model, or of the loop's body."""
        return Tensor(name or self._new_name(), depth)

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
        data = np.asarray(value)
        data = np.array(data, dtype or stored_type(data.dtype), order="C", copy=None)
        key = (data.shape, data.dtype.str, hashlib.sha256(data.data).digest())
        return self._tensor_cache.setdefault(key, Tensor(self._new_name("c"), data=data))

    def op(self, kind: str, *operands: Tensor | ArrayLike, **attributes: Any) -> Tensor:
        """Returns the output of an ONNX operator. Operands that are no tensors become constants."""
        inputs = self._as_tensors(operands)
        rewritten = self._simplified(kind, inputs, attributes)
        if rewritten is None and self._is_int8:
            rewritten = self._with_int8_weights(kind, inputs, attributes)
        if rewritten is not None:
            return rewritten
        depth = max(tensor.depth for tensor in inputs)
        output = Tensor(self._new_name(), depth, op=kind, inputs=inputs, attributes=attributes)
        key = (kind, *(tensor.name for tensor in inputs), repr(attributes))
        return self._tensor_cache.setdefault(key, output)

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        return self.op("Cast", tensor, to=onnx_type(dtype))

    def loop(
        self,
        operands: Sequence[Tensor | ArrayLike],
        body_inputs: Sequence[TypedTensor],
        body_outputs: Sequence[TypedTensor],
    ) -> list[Tensor]:
        """Returns the outputs of a Loop. All four lists are in ONNX's order:

        operands      the most iterations, whether to start, the first state...
        body_inputs   the iteration's number, whether to go on, the state...
        body_outputs  whether to go on, the next state..., this iteration's results...
        returned      the last state..., the results of all iterations, stacked...
        """
        inputs = self._as_tensors(operands)
        body, captured = self._build(body_inputs, body_outputs, INSIDE_LOOP)
        names = tuple(self._new_name() for _ in body_outputs[1:])
        return [
            Tensor(
                name,
                op="Loop",
                inputs=inputs,
                attributes={"body": body},
                output_names=names,
                captured=tuple(captured),
            )
            for name in names
        ]

    def model(
        self, inputs: Sequence[TypedTensor], outputs: dict[str, TypedTensor]
    ) -> onnx.ModelProto:
        graph, _ = self._build(inputs, list(outputs.values()), OUTSIDE_LOOP, list(outputs))
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def _new_name(self, prefix: str = "t") -> str:
        return f"{prefix}{next(self._name_counter)}"

    def _as_tensors(self, operands: Sequence[Tensor | ArrayLike]) -> tuple[Tensor, ...]:
        return tuple(x if isinstance(x, Tensor) else self.constant(x) for x in operands)

    def _build(
        self,
        inputs: Sequence[TypedTensor],
        outputs: Sequence[TypedTensor],
        depth: int,
        output_names: Sequence[str] = (),
    ) -> tuple[onnx.GraphProto, list[Tensor]]:
        """Returns the model's graph or the loop's body, and the tensors it reads from outside."""
        nodes, initializers, captured = _collect([output.tensor for output in outputs], depth)

        # Each output needs a node of its own, with its name. An Identity gives it one.
        unclaimed_names = {name for node in nodes for name in node.output}
        output_infos = []
        for index, output in enumerate(outputs):
            name = output_names[index] if output_names else output.tensor.name
            if name in unclaimed_names:
                unclaimed_names.remove(name)
            else:
                if not output_names:
                    name = self._new_name()
                nodes.append(helper.make_node("Identity", [output.tensor.name], [name]))
            output_infos.append(helper.make_value_info(name, output.type))

        # ONNX Runtime before 1.22 names the nodes that it adds after these, and needs each unique.
        for node in nodes:
            node.name = node.output[0]

        input_infos = [helper.make_value_info(x.tensor.name, x.type) for x in inputs]
        return helper.make_graph(nodes, "bison", input_infos, output_infos, initializers), captured

    def _simplified(
        self, kind: str, inputs: tuple[Tensor, ...], attributes: dict[str, Any]
    ) -> Tensor | None:
        """Returns the same result from fewer nodes, or None if no way is known.

        A step of a small model takes as long as it has nodes, whatever they compute.
        """
        if kind == "Reshape":
            return self._simplified_reshape(*inputs)
        if kind == "Div":
            return self._simplified_division(*inputs)
        if kind == "Transpose" and inputs[0].data is not None:
            return self.constant(inputs[0].data.transpose(attributes["perm"]))
        return None

    def _simplified_reshape(self, tensor: Tensor, shape: Tensor) -> Tensor | None:
        if shape.data is None:
            return None
        if tensor.data is not None:
            return self.constant(tensor.data.reshape(shape.data))
        if tensor.op == "Reshape":  # Only the last of two in a row matters.
            return self.op("Reshape", tensor.inputs[0], shape)
        return None

    def _simplified_division(self, tensor: Tensor, divisor: Tensor) -> Tensor | None:
        """Moves a division by a constant number into the weights of the product before it."""
        number = divisor.data
        if number is None or number.dtype != np.float32 or number.ndim != 0:
            return None
        if tensor.op == "Reshape":
            unshaped, shape = tensor.inputs
            return self.op("Reshape", self.op("Div", unshaped, divisor), shape)
        if tensor.op == "Gemm":
            activations, *weights = tensor.inputs
            arrays = [weight.data for weight in weights if weight.data is not None]
            if len(arrays) == len(weights):
                return self.op("Gemm", activations, *(array / number for array in arrays))
        return None

    def _with_int8_weights(
        self, kind: str, inputs: tuple[Tensor, ...], attributes: dict[str, Any]
    ) -> Tensor | None:
        """Returns the result with its large matrix stored in 8 bits, or None if it has none."""
        if kind == "Gather" and _is_large_matrix(inputs[0]) and attributes["axis"] == 0:
            table, indices = inputs
            integers, scales = self._quantized(table, axis=1)
            integer_rows = self.op("Gather", integers, indices, axis=0)
            row_scales = self.op("Gather", scales, indices, axis=0)
            return self._dequantized(integer_rows, row_scales)
        if kind in ("Gemm", "MatMul") and _is_large_matrix(inputs[1]):
            activations, weight, *bias = inputs
            integers, scales = self._quantized(weight, axis=0)
            assert weight.data is not None
            # The source's tokens would have to share one scale, which costs accuracy.
            is_one_token = activations.depth == INSIDE_LOOP
            if is_one_token and min(weight.data.shape) >= _MIN_WIDTH_FOR_INTEGER_PRODUCT:
                product = self._integer_product(activations, integers, scales)
                return self.op("Add", product, *bias) if bias else product
            # The runtime multiplies these out as it loads them, so only the file is smaller.
            return self.op(kind, activations, self._dequantized(integers, scales), *bias)
        return None

    def _integer_product(self, activations: Tensor, integers: Tensor, scales: Tensor) -> Tensor:
        """Multiplies in 8 bits. One token's product takes as long as reading the weights does."""
        assert integers.data is not None and scales.data is not None
        # With signed weights, the sums can saturate on a CPU that lacks the VNNI instructions.
        unsigned = self.constant(integers.data.astype(int) + _UINT8_ZERO, np.uint8)
        weight_zero = self.constant(_UINT8_ZERO, np.uint8)
        names = (self._new_name(), self._new_name(), self._new_name())
        quantizing = Tensor(
            "", INSIDE_LOOP, op="DynamicQuantizeLinear", inputs=(activations,), output_names=names
        )
        rounded, scale, zero = (replace(quantizing, name=name) for name in names)
        sums = self.op("MatMulInteger", rounded, unsigned, zero, weight_zero)
        return self._dequantized(sums, self.op("Mul", scale, scales.data[0]))

    def _quantized(self, matrix: Tensor, axis: int) -> tuple[Tensor, Tensor]:
        """Returns the matrix in int8, and the scales that the numbers along this axis share."""
        assert matrix.data is not None
        largest = np.abs(matrix.data).max(axis=axis, keepdims=True)
        scales = largest.clip(_MIN_INT8_RANGE) / _INT8_MAX
        return self.constant(np.round(matrix.data / scales), np.int8), self.constant(scales)

    def _dequantized(self, integers: Tensor, scales: Tensor) -> Tensor:
        return self.op("Mul", self.cast(integers, float), scales)


def _collect(outputs: Sequence[Tensor], depth: int) -> _Contents:
    """Returns all that these outputs need in the graph of this depth.

    It searches depth first with a stack of its own, since a model is too deep for recursion.
    """
    contents = _Contents(nodes=[], initializers=[], captured=[])
    visited_names: set[str] = set()
    stack = [(tensor, False) for tensor in outputs]
    while stack:
        tensor, are_inputs_collected = stack.pop()
        output_names = tensor.output_names or (tensor.name,)
        if are_inputs_collected:
            input_names = [x.name for x in tensor.inputs]
            node = helper.make_node(tensor.op, input_names, output_names, **tensor.attributes)
            contents.nodes.append(node)
            continue
        if tensor.name in visited_names:
            continue
        visited_names.update(output_names)
        if tensor.depth < depth:
            contents.captured.append(tensor)
        elif tensor.data is not None:
            contents.initializers.append(numpy_helper.from_array(tensor.data, tensor.name))
        elif tensor.op:
            stack.append((tensor, True))
            stack.extend((needed, False) for needed in tensor.inputs + tensor.captured)
    return contents


def _is_large_matrix(tensor: Tensor) -> bool:
    data = tensor.data
    return (
        data is not None
        and data.dtype == np.float32
        and data.ndim == 2
        and min(data.shape) > 1  # A column of scales is not quantised again.
        and data.size >= _MIN_INT8_MATRIX_SIZE
    )
