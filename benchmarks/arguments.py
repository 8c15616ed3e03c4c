"""The command line that the benchmark and the agreement check share."""

import argparse
from collections.abc import Collection


def make_parser(command: str, description: str, names: Collection[str]) -> argparse.ArgumentParser:
    # Before Python 3.12, argparse's own `choices` refuses an empty list of names.
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(prog=f"python -m {command}", description=description)
    parser.add_argument(
        "names", nargs="*", type=known, default=list(names), help=f"of {', '.join(names)}; by default all"
    )
    parser.add_argument("--threads", type=positive, default=2, metavar="N", help="default: %(default)s")
    return parser


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"needs a whole number above zero, but got {text!r}")
    return int(text)
