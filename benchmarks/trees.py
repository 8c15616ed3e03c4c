"""Times tree ensembles against onnxruntime. Only the scores are asked for, without ZipMap's dicts."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import onnx

from benchmarks import tables
from benchmarks.arguments import make_parser
from benchmarks.engines import load_onnxruntime, load_plait
from benchmarks.report import table
from benchmarks.timing import best_medians
from benchmarks.zoo import ZOO

NAMES = ["forest", "boosting", "xgboost-digits", "xgboost-parity", "lightgbm-digits", "lightgbm-parity"]
ROWS = (1, 2000)


def only_the_trees(source: Path, target: Path) -> None:
    model = onnx.load(source)
    (trees,) = (onnx.NodeProto.FromString(n.SerializeToString()) for n in model.graph.node if "Tree" in n.op_type)
    outputs = [onnx.ValueInfoProto(name=trees.output[-1])]
    model.graph.CopyFrom(onnx.helper.make_graph([trees], "trees", model.graph.input, outputs))
    onnx.save(model, target)


def main() -> None:
    options, rows = make_parser("benchmarks.trees", __doc__, NAMES).parse_args(), []
    for name in options.names:
        with TemporaryDirectory() as folder:
            only_the_trees(ZOO[name].source.path(), path := Path(folder, "trees.onnx"))
            engines = [load(path, options.threads) for load in (load_plait, load_onnxruntime)]
        for count in ROWS:
            ours, theirs = best_medians(*(partial(run, tables.blends(count)) for run in engines), seconds=0.05)
            rows.append([name, str(count), f"{ours * 1e6:,.1f}", f"{theirs * 1e6:,.1f}", f"{theirs / ours:.2f}"])
    print(table(["model", "rows", "plait, µs", "onnxruntime, µs", "speed-up"], rows))


if __name__ == "__main__":
    main()
