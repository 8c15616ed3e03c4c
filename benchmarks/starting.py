"""From a new process to its first result, against onnxruntime: from an empty cache, a warm one and a compiled file."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from operator import itemgetter
from pathlib import Path

from benchmarks.accuracy import TOLERANCES
from benchmarks.arguments import make_parser, positive
from benchmarks.cases import GROUPS, RACES, Race
from benchmarks.race import measured, prepare
from benchmarks.report import table
from benchmarks.worker import COMPILED_FILE

HEADINGS = ["onnxruntime, s", "cold", "warm", "file", "cold memory", "file's memory", "file's run against the JIT's"]


def figures(race: Race, threads: int, rounds: int) -> list[float]:
    """Seconds for onnxruntime, and then ratios in the order of the headings."""
    with tempfile.TemporaryDirectory() as scratch:
        prepare(race, folder := Path(scratch))

        def start(engine: str, *, timed: bool = False) -> tuple[float, int, float | None]:
            result = measured(engine, race, threads, folder, timed=timed)
            if result is None or result.error > TOLERANCES["float32"]:
                sys.exit(f"{engine} failed or was wrong on {race.source.name}.")
            return result.first_result_seconds, result.peak_bytes, result.median_seconds

        cold = start("plait")
        command = [Path(sys.executable).with_name("plait"), "compile", race.source.path(), "-o", folder / COMPILED_FILE]
        subprocess.run(command, env=os.environ | {"PLAIT_CACHE_DIR": ""}, stdout=subprocess.DEVNULL, check=True)
        rounds_run = [
            (start("onnxruntime"), start("plait", timed=not i), start(COMPILED_FILE, timed=not i))
            for i in range(rounds)
        ]
    peer, warm, file = (min(own, key=itemgetter(0)) for own in zip(*rounds_run, strict=True))
    _, (*_, jit_run), (*_, file_run) = rounds_run[0]
    times = [seconds / peer[0] for seconds, *_ in (cold, warm, file)]
    return [peer[0], *times, cold[1] / peer[1], file[1] / peer[1], file_run / jit_run]


def main() -> None:
    parser = make_parser("benchmarks.starting", __doc__, [*GROUPS["trained models"], *GROUPS["the wider set"]])
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="default: %(default)s")
    options = parser.parse_args()
    compileall.compile_dir(Path(find_spec("plait").origin).parent, quiet=1)
    rows = {name: figures(RACES[name], options.threads, options.rounds) for name in options.names}
    rows["geometric mean"] = list(map(statistics.geometric_mean, zip(*rows.values(), strict=True)))
    print(table(["model", *HEADINGS], [[name, *(f"{x:.2f}" for x in row)] for name, row in rows.items()]))


if __name__ == "__main__":
    main()
