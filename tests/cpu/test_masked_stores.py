"""The last vector of a row writes only its own lanes."""

import numpy as np
import pytest
from compiling import check

import plait
from plait import ops
from plait.kernel.target import runnable


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("shape", [(17,), (33,), (8, 17), (5, 65)])
def test_a_single_narrowed_element_is_left_over(dtype, shape):
    x = np.random.default_rng(0).uniform(0, 100, shape).astype(np.float32)
    check(lambda x: ops.quantize(x, ops.asarray(0.5), ops.asarray(3, dtype), np.dtype(dtype)), x)
    check(lambda x: (x + 1).astype(dtype), x.astype(np.int32))
    check(lambda x: (x + 1).astype("int32"), x.astype(np.int64))


@pytest.mark.parametrize("target", runnable())
def test_a_mask_that_leaves_out_half_of_a_wide_load(target):
    def function(x):
        return plait.grad(lambda x: ops.sum(ops.average_pool(x, dict.fromkeys((1, 2), ops.Window(2, 1, 2))) ** 3))(x)

    check(function, np.random.default_rng(0).standard_normal((2, 5, 5)), target=runnable()[target])
