"""`plait bench --profile` for the benchmark's models, on their own inputs."""

import plait
from benchmarks.arguments import make_parser
from benchmarks.cases import RACES


def main() -> None:
    options = make_parser("benchmarks.profile", __doc__, RACES).parse_args()
    for name in options.names:
        race = RACES[name]
        profile = plait.debug.profile(race.source.path(), race.make_inputs(*race.arguments), threads=options.threads)
        print(f"{name}\n\n{profile}\n")


if __name__ == "__main__":
    main()
