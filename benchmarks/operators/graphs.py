"""Small ONNX models, written as expressions: `op.Relu(x(8, 64))`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import helper, numpy_helper

_OPSET, _IR_VERSION = 23, 11
Fill = Callable[[np.random.Generator, tuple[int, ...]], NDArray[Any]]


@dataclass(frozen=True, eq=False)
class Leaf:
    """An input or an initializer. Its elements are made only when its case runs."""

    shape: tuple[int, ...]
    dtype: str
    fill: Fill
    is_constant: bool = False

    def __str__(self) -> str:
        return f"{'' if self.dtype == 'float32' else self.dtype}[{','.join(map(str, self.shape))}]"


def x(*shape: int, low: float = -1, high: float = 1, dtype: str = "float32") -> Leaf:
    """An input, spread evenly from `low` up to `high`."""
    if dtype.startswith("float"):
        return Leaf(shape, dtype, lambda random, shape: random.random(shape, np.float32) * (high - low) + low)
    return Leaf(shape, dtype, lambda random, shape: random.integers(low, high, shape))


def w(*shape: int, **options: Any) -> Leaf:
    """The same as an initializer."""
    return Leaf(shape, (given := x(*shape, **options)).dtype, given.fill, is_constant=True)


def ints(*shape: int, high: int, dtype: str = "int64") -> Leaf:
    return x(*shape, low=0, high=high, dtype=dtype)


def flags(*shape: int) -> Leaf:
    return ints(*shape, high=2, dtype="bool")


@dataclass(frozen=True, eq=False)
class Node:
    operator: str
    #: Each is a Node, a Leaf, None, or what `constant` takes.
    operands: tuple[Any, ...]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: int = 1
    opset: int = _OPSET

    def __str__(self) -> str:
        shown = [str(operand) for operand in self.operands if operand is not None]
        shown += (f"{name}={value}" for name, value in self.attributes.items() if np.ndim(value) or _is_plain(value))
        return f"{self.operator}({' '.join(part.replace(', ', ',') for part in shown)})"

    def walk(self) -> Iterator["Node"]:
        for operand in self.operands:
            if isinstance(operand, Node):
                yield from operand.walk()
        yield self

    def leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(x for node in self.walk() for x in node.operands if isinstance(x, Leaf)))


def _is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)


class _Operators:
    def __getattr__(self, name: str) -> Callable[..., Node]:
        def node(*operands: Any, outputs: int = 1, opset: int = _OPSET, **attributes: Any) -> Node:
            return Node(name, operands, attributes, outputs, opset)

        return node


op = _Operators()


def constant(value: Any) -> NDArray[Any]:
    """Python's floats stand for float32."""
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def build(root: Node, other_size: Node | None = None) -> tuple[bytes, dict[str, NDArray[Any]]]:
    """The model and its inputs. Axes on which those differ from `other_size`'s are left free."""
    random, names, nodes, initializers, inputs, declared = np.random.default_rng(0), {}, [], [], {}, []
    for leaf, twin in zip(root.leaves(), (other_size or root).leaves(), strict=True):
        name = names[leaf] = f"v{len(names)}"
        array = np.asarray(leaf.fill(random, leaf.shape)).astype(leaf.dtype)
        if leaf.is_constant:
            initializers.append(numpy_helper.from_array(array, name))
            continue
        inputs[name] = array
        shape = [n if n == m else f"n{n}" for n, m in zip(leaf.shape, twin.shape, strict=True)]
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape))

    def named(operand: Any) -> str:
        if operand is None or isinstance(operand, Leaf | Node):
            return names.get(operand, "")
        initializers.append(numpy_helper.from_array(constant(operand), f"c{len(initializers)}"))
        return initializers[-1].name

    for node in dict.fromkeys(root.walk()):
        names[node] = f"v{len(names)}"
        results = [names[node], *(f"{names[node]}_{i}" for i in range(1, node.outputs))]
        nodes.append(helper.make_node(node.operator, list(map(named, node.operands)), results, **node.attributes))
    outputs = [onnx.ValueInfoProto(name=name) for name in nodes[-1].output]
    graph = helper.make_graph(nodes, "case", declared, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", root.opset)], ir_version=_IR_VERSION)
    return model.SerializeToString(), inputs
