"""Models of one node of com.microsoft, and operands for them."""

import numpy as np
import pytest
from onnx import helper
from onnx_helpers import one_node

F32, I32, U8, I8 = np.float32, np.int32, np.uint8, np.int8


def node(op_type, *operands, unused=(), **options):
    proto, feeds = one_node(op_type, *operands, **options)
    proto.graph.node[0].domain = "com.microsoft"
    proto.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    if op_type == "MultiHeadAttention":
        # onnxruntime cannot infer the type of the scores.
        proto.graph.output[-1].type.tensor_type.elem_type = 1
    for position in sorted(unused, reverse=True):
        proto.graph.node[0].output[position] = ""
        del proto.graph.output[position]
    return proto, feeds


def case(op_type, *operands, **options):
    return pytest.param(*node(op_type, *operands, **options), id=op_type)


def other(*shape, seed=1):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(F32)


def codes(*shape, dtype=U8, seed=0):
    """Signed ones stay small, since onnxruntime's products of them saturate on some processors."""
    low, high = (0, 256) if dtype is U8 else (-60, 60)
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def whole(*values):
    return np.array(values, I32)
