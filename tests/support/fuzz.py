"""Compares the native code of random graphs with the interpreter, and prints each seed that fails."""

import argparse
import faulthandler
import gc
import math
import multiprocessing
import os
import sys
import time
import traceback

from fuzzing import check_seed, make_case

_PROCESSES = multiprocessing.get_context("fork")
_SECONDS_FOR_A_SEED = 30


def _check_from(current, stop, deadline):
    """Ends at the first failure, with `current` at its seed."""
    faulthandler.enable()
    gc.freeze()
    while current.value < stop and time.monotonic() < deadline:
        faulthandler.dump_traceback_later(_SECONDS_FOR_A_SEED, exit=True)
        try:
            check_seed(current.value)
        except Exception:
            traceback.print_exc(limit=-4)
            sys.exit(1)
        current.value += 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", default="0:1000", metavar="A:B")
    parser.add_argument("--seconds", type=float, default=math.inf, help="start no seed after this long")
    parser.add_argument("--show", type=int, metavar="SEED", help="only print the graph of one seed")
    arguments, failed = parser.parse_args(), []
    if arguments.show is not None:
        return print(make_case(arguments.show, may_call_python=True))
    os.environ["PLAIT_CACHE_DIR"] = ""
    (first, stop), deadline = map(int, arguments.seeds.split(":")), time.monotonic() + arguments.seconds
    current = _PROCESSES.RawValue("q", first)
    while current.value < stop and time.monotonic() < deadline:
        # In a process of its own, since touching a guard page ends it.
        child = _PROCESSES.Process(target=_check_from, args=(current, stop, deadline))
        child.start()
        child.join()
        if child.exitcode:
            print(f"seed {current.value} ended with status {child.exitcode}\n", flush=True)
            failed.append(current.value)
            current.value += 1
    print(f"{len(failed)} of the seeds {first}:{current.value} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
