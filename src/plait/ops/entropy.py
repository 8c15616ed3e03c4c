"""Randomness from the operating system, for operators that must differ from run to run."""

import os
from collections.abc import Sequence

import numpy as np

from plait.ir import dtypes
from plait.ir.dtypes import Array
from plait.ir.graph import TensorType
from plait.ops.elementwise import where
from plait.ops.primitive import Accuracy, Example, Primitive, example
from plait.ops.tensor import Tensor
from plait.ops.tracing import apply


class Entropy(Primitive):
    """A random int64, new in each run. It is never folded, and two of them are never merged."""

    accuracy = Accuracy.RANDOM

    def infer(self) -> TensorType:
        return TensorType(dtypes.int64, ())

    def reference(self) -> Array:
        return np.frombuffer(os.urandom(8), dtypes.int64).reshape(())

    def examples(self) -> Sequence[Example]:
        # Two draws are as good as never equal, so this has one right answer.
        return [example(lambda x: where(entropy() == entropy(), x[::-1], x), (3,))]


ENTROPY = Entropy("entropy")


def entropy() -> Tensor:
    return apply(ENTROPY)
