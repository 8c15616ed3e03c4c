"""Builds random graphs, and compares their native code with the interpreter. `tests/support/fuzz.py` runs a sweep."""

from fuzzing.cases import Case, make_case
from fuzzing.checking import check_case, check_seed
from fuzzing.closeness import assert_close, tolerances

__all__ = ["Case", "assert_close", "check_case", "check_seed", "make_case", "tolerances"]
