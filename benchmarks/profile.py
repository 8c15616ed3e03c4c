"""`plait bench --profile` for the benchmark's models, on their own inputs."""

import plait
from benchmarks.accuracy import TOLERANCES
from benchmarks.arguments import make_parser
from benchmarks.cases import HELD_OUT, RACES


def main() -> None:
    parser = make_parser("benchmarks.profile", __doc__, [name for name in RACES if name not in HELD_OUT])
    parser.add_argument("--precision", choices=TOLERANCES, default="float32")
    options = parser.parse_args()
    for name in options.names:
        race = RACES[name]
        profile = plait.debug.profile(
            race.source.path(), race.make_inputs(*race.arguments), threads=options.threads, precision=options.precision
        )
        print(f"{name}\n\n{profile}\n")


if __name__ == "__main__":
    main()
