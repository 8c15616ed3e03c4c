"""Compiles a case, runs it between guard pages, and compares with the interpreter."""

from contextlib import nullcontext

import numpy as np

import plait
from fuzzing.cases import make_case
from fuzzing.closeness import assert_close, tolerances
from fuzzing.derivatives import check_derivatives
from plait.backends.cpu import guards
from plait.backends.cpu.executable import CheckedExecutable, Executable
from plait.ops.interpreter import interpret


def check_case(case, *, rewrites=True, shared=True):
    """Asserts that native code does as the interpreter does. Returns how many runs gave values.

    It is compiled with each value between guard pages. With `shared`, it is also compiled as for a user: values
    share memory, and outputs replace inputs.
    """
    with nullcontext() if rewrites else plait.debug.limit_rewrites(0):
        kinds = [CheckedExecutable, Executable] if shared else [CheckedExecutable]
        executables = [kind(case.graph, case.constants, case.options) for kind in kinds]
    compared = 0
    for number, arrays in enumerate(case.runs):
        inputs = [x for position, x in enumerate(arrays) if position not in case.constants]
        try:
            wanted, allowed = interpret(case.graph, *arrays), None
            compared += 1
        except plait.Error as error:
            wanted, refusal = None, error
        for executable in executables:
            try:
                got = _run(executable, inputs, case.options.updates, guards.SIDES[number % 2])
            except plait.Error:
                if wanted is not None:
                    raise
                continue
            # An index need not be checked once nothing uses what it picks.
            assert wanted is not None or isinstance(refusal, IndexError), f"it ran in spite of {refusal}"
            if wanted is not None and not all(map(_is_same, got, wanted)):
                assert_close(got, wanted, allowed := allowed or tolerances(case.graph, arrays, wanted))
    return compared


def _is_same(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(a, b)


def _run(executable, inputs, updates, side):
    prepared = executable.prepare([x.shape for x in inputs])
    if isinstance(executable, CheckedExecutable):
        return executable.run(prepared, inputs)
    copies, replaced = [guards.guarded_copy(x, side) for x in inputs], {}
    try:
        got = executable.run(prepared, copies, {output: copies[input] for output, input in updates})
        replaced = {input: got[output] for output, input in updates}
    finally:
        for position, copy in enumerate(copies):
            # A run that fails must leave all its inputs as they were.
            assert copy.tobytes() == replaced.get(position, inputs[position]).tobytes(), f"input {position}"
    return got


def check_seed(seed):
    """A quarter of the seeds go without the optional rewrites. Sharing memory costs a second compilation."""
    case = make_case(seed, may_call_python=True)
    if seed % 3 == 0:
        check_derivatives(case, seed)
    return check_case(case, rewrites=seed % 4 != 3, shared=bool(case.options.updates) or seed % 5 == 0)
