"""The nodes of a traced computation, and their serialization as an ONNX model."""

from __future__ import annotations

import hashlib
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from errbar.errors import ErrbarError

try:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper
except ImportError as error:
    message = 'ONNX export needs onnx; in a clone of errbar, run: pip install ".[onnx]"'
    raise ErrbarError(message) from error

ROWS = 1_000_003
"""Stands for the row count in traced shapes. It is prime, so its multiples are dynamic too."""
OPSETS = {"": 18, "ai.onnx.ml": 2}
IR_VERSION = 8
MAX_MODEL_BYTES = 2**31 - 2**24
"""A protocol buffer is limited to 2 GiB."""

_serial_numbers = count()


@dataclass(frozen=True, eq=False)
class Node:
    """One value of the graph.

    Attributes:
        operator: An ONNX operator, with any domain as a prefix; or "Constant", "Parameter", or
            "Result" for an output of a node that has subgraphs.
        inputs: The operands.
        attributes: The operator's attributes, which may be a `Subgraph`.
        shape: The shape, in which `ROWS` is the row count.
        dtype: The element type.
        serial_number: Increases in the order of creation.
    """

    operator: str
    inputs: tuple[Node, ...]
    attributes: dict[str, Any]
    shape: tuple[int, ...]
    dtype: np.dtype
    serial_number: int = field(default_factory=_serial_numbers.__next__)

    @classmethod
    def create_constant(cls, values: Any) -> Node:
        array = np.asarray(values)
        return cls("Constant", (), {"value": array}, array.shape, array.dtype)

    @classmethod
    def create_parameter(cls, shape: tuple[int, ...], dtype: Any) -> Node:
        return cls("Parameter", (), {}, shape, np.dtype(dtype))


class Subgraph(NamedTuple):
    """A branch or a loop body. Nodes older than `start` are computed outside of it."""

    start: Node
    parameters: Sequence[Node]
    results: Sequence[Node]

    def find_captured_nodes(self) -> list[Node]:
        """Return the nodes of enclosing graphs that the results read."""
        captured, visited, pending = [], set(), list(self.results)
        while pending:
            if (node := pending.pop()) not in visited:
                visited.add(node)
                if node.serial_number < self.start.serial_number:
                    captured.append(node)
                else:
                    pending += _list_dependencies(node)
        return captured


def get_element_type(dtype: Any) -> int:
    """Return ONNX's code for the numpy `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def build_model(
    inputs: Mapping[str, Node],
    outputs: Mapping[str, Node],
    defaults: Mapping[str, np.ndarray],
    metadata: Mapping[str, str],
) -> ModelProto:
    """Return the model from `inputs` to `outputs`. An input with one of `defaults` is optional."""
    prefix = "v"
    while any(name.startswith(prefix) for name in (*inputs, *outputs)):
        prefix = f"_{prefix}"
    serializer = _Serializer(prefix)
    graph = serializer.build_graph(inputs, outputs, ChainMap())
    graph.initializer.extend(serializer.initializers.values())
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in defaults.items())
    model = helper.make_model(
        graph,
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid(*opset) for opset in OPSETS.items()],
        producer_name="errbar",
        producer_version=version("errbar"),
    )
    helper.set_model_props(model, dict(metadata))
    return model


class _Serializer:
    """Writes the nodes that outputs depend on, and each distinct computation only once."""

    def __init__(self, prefix: str) -> None:
        self.names = (f"{prefix}{number}" for number in count())
        self.initializers: dict[tuple, TensorProto] = {}
        self.byte_count = 0

    def build_graph(
        self, inputs: Mapping[str, Node], outputs: Mapping[str, Node], outer_scope: ChainMap
    ) -> GraphProto:
        """`outer_scope` maps the nodes and computations of enclosing graphs to their names."""
        scope = outer_scope.new_child({node: name for name, node in inputs.items()})
        protos: list[NodeProto] = []
        pending = list(outputs.values())
        while pending:  # Recursion would exceed Python's limit on a long chain of operations.
            node = pending[-1]
            missing = (
                [] if node in scope else [n for n in _list_dependencies(node) if n not in scope]
            )
            pending += missing
            if not missing and pending.pop() not in scope:
                scope[node] = self._add_node(node, scope, protos)
        protos += [helper.make_node("Identity", [scope[n]], [name]) for name, n in outputs.items()]
        signature = (
            [_describe_value(*item) for item in each.items()] for each in (inputs, outputs)
        )
        return helper.make_graph(protos, next(self.names), next(signature), next(signature))

    def _add_node(self, node: Node, scope: ChainMap, protos: list[NodeProto]) -> str:
        if node.operator == "Constant":
            return self._add_initializer(node.attributes["value"])
        operands, attributes = [scope[each] for each in node.inputs], dict(node.attributes)
        if node.operator == "Result":
            return f"{operands[0]}_{attributes['index']}"
        name = next(self.names)
        output_names = [name]
        for key, value in attributes.items():
            if isinstance(value, Subgraph):
                inputs, outputs = ({next(self.names): n for n in each} for each in value[1:])
                attributes[key] = self.build_graph(inputs, outputs, scope)
                result_count = len(outputs) - (node.operator == "Loop")  # Less its condition.
                output_names = [f"{name}_{index}" for index in range(result_count)]
        if output_names == [name]:
            computation = (node.operator, *operands, repr(attributes))
            if computation in scope:
                return scope[computation]
            scope[computation] = name
        domain, _, operator = node.operator.rpartition(".")
        protos.append(
            helper.make_node(operator, operands, output_names, domain=domain, **attributes)
        )
        return name

    def _add_initializer(self, array: np.ndarray) -> str:
        key = (array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest())
        if key not in self.initializers:
            self.byte_count += array.nbytes
            if self.byte_count > MAX_MODEL_BYTES:
                raise ErrbarError("Cannot export the model: its weights exceed ONNX's 2 GiB.")
            self.initializers[key] = numpy_helper.from_array(array, next(self.names))
        return self.initializers[key].name


def _list_dependencies(node: Node) -> list[Node]:
    subgraphs = [value for value in node.attributes.values() if isinstance(value, Subgraph)]
    return [*node.inputs, *(each for graph in subgraphs for each in graph.find_captured_nodes())]


def _describe_value(name: str, node: Node) -> Any:
    shape = ["rows" if n == ROWS else None if n > ROWS and n % ROWS == 0 else n for n in node.shape]
    return helper.make_tensor_value_info(name, get_element_type(node.dtype), shape)
