"""Tensors, tracing, the interpreter, and every operator with its rules, one family a file."""

from plait.ops.axes import normalize_axes, normalize_axis
from plait.ops.checks import as_size, common_size, conform, require_at_most, require_equal
from plait.ops.control import cond
from plait.ops.convolution import Slide, conv, conv_transpose
from plait.ops.elementwise import (
    abs,
    add,
    astype,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    expm1,
    floor,
    floor_divide,
    fmod,
    greater,
    greater_equal,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    pow,
    remainder,
    round,
    sign,
    sin,
    sqrt,
    subtract,
    tanh,
    trunc,
    truncate_divide,
    where,
    widened,
)
from plait.ops.gathering import checked, getitem, lookup, nonzero, take, take_along_axis
from plait.ops.linear import matmul
from plait.ops.neural import gelu, log_softmax, relu, sigmoid, softmax, softplus, standardize
from plait.ops.origins import Complaint, complain
from plait.ops.reductions import argmax, argmin, logsumexp, max, mean, min, prod, sum
from plait.ops.shapes import (
    broadcast_shapes,
    broadcast_to,
    expand_dims,
    moveaxis,
    permute_dims,
    reshape,
    squeeze,
)
from plait.ops.slicing import Padding, Span, concat, cut, pad, span, split, stack
from plait.ops.sources import asarray, constant, full, iota, positions
from plait.ops.tensor import Tensor
from plait.ops.tracing import known
from plait.ops.windows import Window, average_pool, max_pool, max_pool_labels, sum_pool, unfold
