"""Races plait against onnxruntime and OpenVINO on real models, and prints the results as Markdown.

The models are kept in the user's cache folder, or in PLAIT_BENCH_DIR if that is set.
"""

import compileall
import sys
from importlib.util import find_spec
from pathlib import Path

from benchmarks import BenchmarkError
from benchmarks.accuracy import TOLERANCES
from benchmarks.arguments import make_parser, positive
from benchmarks.cases import RACES
from benchmarks.chart import chart
from benchmarks.race import run_race, was_timed
from benchmarks.report import race_report


def main() -> None:
    parser = make_parser("benchmarks", __doc__, RACES)
    parser.add_argument("--rounds", type=positive, default=3, metavar="N", help="default: %(default)s")
    parser.add_argument("--precision", choices=TOLERANCES, default="float32", help="bfloat16 races OpenVINO's default")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw the speeds")
    options = parser.parse_args()
    options.names = [name for name in options.names if options.precision == "float32" or RACES[name].suits_bfloat16]

    for name in options.names:  # A missing model should stop the run before it has taken minutes.
        RACES[name].source.path()
    # pip leaves the peers byte-compiled, but not an editable plait.
    compileall.compile_dir(Path(find_spec("plait").origin).parent, quiet=1)
    results = {}
    for name in options.names:
        print(f"Timing {name}", file=sys.stderr)
        results[name] = run_race(RACES[name], options.threads, options.rounds, options.precision)
    print(race_report(results, options.threads, options.rounds, options.precision))
    if options.chart:
        options.chart.write_text(chart(results, options.threads))
    if failed := [name for name, result in results.items() if not was_timed(result["plait"])]:
        raise BenchmarkError(f"plait failed or was wrong on {', '.join(failed)}.")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
