"""A slice of the fuzzer's seeds, and proof that its comparison notices a fault."""

import pytest
from fuzzing import check_case, make_case

from plait import ops
from plait.lowering.scalar_code import CODE


@pytest.mark.parametrize("first", range(0, 100, 10))
def test_native_code_agrees_with_the_interpreter(first):
    compared = 0
    for seed in range(first, first + 10):
        case = make_case(seed)
        try:
            compared += check_case(case)
        except Exception as error:
            error.add_note(f"seed {seed}:\n{case}")
            raise
    assert compared >= 10


def test_a_seed_always_gives_the_same_case():
    assert str(make_case(7)) == str(make_case(7)) != str(make_case(8))


def test_a_slightly_wrong_addition_is_noticed(monkeypatch):
    monkeypatch.setitem(CODE, ops.add, lambda a, b: (a + b) * 1.00001 if a.type.kind == "f" else a + b)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        for seed in range(30):
            check_case(make_case(seed))
