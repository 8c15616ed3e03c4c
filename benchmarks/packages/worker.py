"""Runs one example in a process of its own: worker NAME ENGINE RESULT_FILE"""

import pickle
import sys
from pathlib import Path
from unittest import mock

from benchmarks.packages.examples import EXAMPLES


def main(name: str, engine: str, target: str) -> None:
    example = EXAMPLES[name]
    paths = [source.path() for source in example.sources]
    if engine == "onnxruntime":
        result = example.function(*paths)
    else:
        import plait.onnxruntime

        plait.onnxruntime.install()
        session = plait.onnxruntime.InferenceSession
        with mock.patch.object(session, "run", autospec=True, side_effect=session.run) as run:
            result = example.function(*paths)
        # Equal results prove nothing if the package has found another way to them.
        assert run.called, "the package ran no session of the stand-in"
    Path(target).write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(*sys.argv[1:])
