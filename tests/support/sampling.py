"""`make test` tries a fixed sample of the long sweeps. PLAIT_TEST_ALL=1 tries everything."""

import os
import zlib

TRIES_ALL = bool(os.environ.get("PLAIT_TEST_ALL"))


def in_turn(choices, turn, *, one_in):
    """A share of the choices, never empty. Any `one_in` turns in a row cover them all."""
    choices = list(choices)
    step = 1 if TRIES_ALL else min(one_in, len(choices))
    return choices[turn % step :: step]


def left_out(items):
    """The tests that are marked `slow`, and the cases of each `sweep` that are not in its sample."""
    if TRIES_ALL:
        return []
    sweeps = {}
    for item in items:
        if mark := item.get_closest_marker("sweep"):
            cases = sweeps.setdefault((item.function, mark.kwargs["one_in"]), [])
            if not mark.kwargs.get("always", {}).items() & _named(item):
                cases.append(item)
    found = [item for item in items if item.get_closest_marker("slow")]
    for (_, one_in), cases in sweeps.items():
        # In the order of their parameters, every nth case would have the same last one.
        cases.sort(key=lambda item: zlib.crc32(item.name.encode()))
        found += cases[-(-len(cases) // one_in) :]
    return found


def _named(item):
    return {(name, value) for name, value in item.callspec.params.items() if isinstance(value, str)}
