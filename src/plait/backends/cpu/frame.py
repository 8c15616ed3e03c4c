"""The frame: an array of 64-bit words that holds all the state of one run. Code holds no addresses."""

from plait.ir.sizes import Symbol
from plait.kernel import memory
from plait.kernel.values import Type, Value

#: A kernel that meets bad data sets FAILED to 1, and CULPRIT to the number at fault.
FAILED, CULPRIT = 0, 1
#: The cycles that loops have spent since they read the clock, and the time at which to heed signals next.
CYCLES, DUE = 2, 3
#: The type, value and traceback of an exception that waits for native code to return.
RAISED = 4, 5, 6
#: The address of the byte by which another thread cancels the run.
CANCEL = 7
#: The time on the monotonic clock, in nanoseconds, at which the run is to end. 0 for none.
DEADLINE = 8
#: How many threads may work beside the caller's.
HELPERS = 9
#: Set to 1 when the arena has grown.
GREW = 10
#: The words before those of the plan. Compiled files depend on the numbers above.
RESERVED = 11
#: In sizes, the value of the word HELPERS.
HELPER_COUNT = Symbol("helpers")


def word(frame: Value, number: Value | int) -> Value:
    return frame.offset(number, 8)


def read(type: Type, frame: Value, number: Value | int) -> Value:
    return memory.load(type, word(frame, number))


def write(value: Value, frame: Value, number: int) -> None:
    memory.store(value, word(frame, number))
