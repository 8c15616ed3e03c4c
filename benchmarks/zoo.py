"""Checks that real models from many exporters, and saved gradients, agree with onnxruntime."""

import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx

import plait
from benchmarks import BenchmarkError, cases, tables
from benchmarks.accuracy import COSINE_TOLERANCE, TOLERANCE, cosine_error, relative_error
from benchmarks.arguments import make_parser
from benchmarks.engines import Outputs, load_onnxruntime, load_plait, load_reference
from benchmarks.inputs import Inputs, noise, pages, phonemes, tokens, voice
from benchmarks.report import table
from benchmarks.sources import HubFile, Source, WheelFile, run_module


@dataclass(frozen=True)
class Recipe(Source):
    """A file that a function of `recipes` makes. An argument that is a Source is passed as its path."""

    arguments: tuple[str | Source, ...]

    def write(self, target: Path) -> None:
        arguments = (str(item.path()) if isinstance(item, Source) else item for item in self.arguments)
        run_module(f"make {self.name}", "benchmarks.recipes", str(target), *arguments)


def _words(batch: int, length: int) -> Inputs:
    return {name: array for name, array in tokens(batch, length).items() if name != "token_type_ids"}


def _file_bytes() -> Inputs:
    return {"bytes": np.frombuffer(Path(__file__).read_bytes()[:4096], np.uint8).astype(np.int32).reshape(2, -1)}


def _hum() -> Inputs:
    return {"serving_default_input_2:0": voice(2, 43844, 22050)["input"][..., None]}


def _speech() -> Inputs:
    generator = np.random.default_rng(0)
    ids, style = np.pad(generator.integers(43, 69, 12), 1)[None], generator.normal(0, 0.1, (1, 256))
    return {"input_ids": ids, "style": style.astype(np.float32), "speed": np.ones(1, np.float32)}


def _as_arrays(outputs: Outputs) -> Outputs:
    """Strings as their bytes, and ZipMap's dicts as their keys and their values."""

    def arrays(output: Any) -> Outputs:
        if isinstance(output, list):
            return [*arrays(np.array(list(output[0]))), np.array([list(row.values()) for row in output])]
        return [output.astype("U").view(np.uint32) if output.dtype.kind in "OU" else output]

    return [array for output in outputs for array in arrays(output)]


#: From a file's graph, the names of the inner tensors that plait is given, and of those that are compared.
Cut = Callable[[onnx.GraphProto], tuple[list[str], list[str]]]


def _each_node(op_type: str, graph: onnx.GraphProto) -> tuple[list[str], list[str]]:
    stored, nodes = {item.name for item in graph.initializer}, [node for node in graph.node if node.op_type == op_type]
    starts = dict.fromkeys(name for node in nodes for name in node.input if name and name not in stored)
    return list(starts), [name for node in nodes for name in node.output if name]


def _around_the_phases(graph: onnx.GraphProto) -> tuple[list[str], list[str]]:
    """Kokoro takes the phases of a spectrum that is nearly zero in places, where rounding decides them."""
    spectrum = next(node.input[0] for node in graph.node if node.name.endswith("noise_convs.0/Conv"))
    return [spectrum], ["/encoder/F0_proj/Conv_output_0", graph.output[0].name]


class Measure(NamedTuple):
    name: str
    error: Callable[[Outputs, Outputs], float]
    tolerance: float


CLOSE, EXACT = Measure("relative", relative_error, TOLERANCE), Measure("exact", relative_error, 0)
#: Rounding to bytes magnifies last-bit differences.
ANGLE = Measure("1 - cosine", cosine_error, COSINE_TOLERANCE)
#: A ReLU whose input rounds to the other side of zero changes a patch of a gradient, in any engine.
SLOPES = Measure("1 - cosine", cosine_error, TOLERANCE)


class Case(NamedTuple):
    exporter: str
    source: Source
    make_inputs: Callable[[], Inputs]
    measure: Measure = CLOSE
    cut: Cut | None = None
    reference: str = "onnxruntime"

    def outputs(self, threads: int) -> tuple[Outputs, Outputs]:
        """plait's and onnxruntime's. The inner tensors where a cut starts have onnxruntime's values in both."""
        path, inputs = self.source.path(), self.make_inputs()
        if self.cut is None:
            return load_plait(path, threads)(inputs), load_reference(self.reference, path)(inputs)
        starts, ends = self.cut((proto := onnx.load(path)).graph)
        proto.graph.ClearField("output")
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in (*starts, *ends))
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(proto, opened := Path(folder, "opened.onnx"))
            values = load_onnxruntime(opened, 1, exact=True)(inputs)
        part, known = plait.load(path, inputs=starts, outputs=ends), inputs | dict(zip(starts, values, strict=False))
        results = part.compile(threads=threads).run({name: known[name] for name in part.inputs})
        return list(results.values()), values[len(starts) :]


class Gradient(NamedTuple):
    """That of the first output's first column, summed, by the first input: saved, and run by onnxruntime."""

    exporter: str
    source: Source
    make_inputs: Callable[[], Inputs]
    measure: Measure = CLOSE

    def outputs(self, threads: int) -> tuple[Outputs, Outputs]:
        model, inputs = plait.load(self.source.path()), self.make_inputs()

        def objective(*given: plait.Tensor) -> plait.Tensor:
            outputs = model(*given)
            return plait.sum((outputs[0] if isinstance(outputs, tuple) else outputs)[:, 0])

        gradient = plait.trace(plait.grad(objective), **model.inputs)
        with tempfile.TemporaryDirectory() as folder:
            gradient.save(path := Path(folder, "gradient.onnx"))
            expected = load_onnxruntime(path, 1)(inputs)
        return list(gradient.compile(threads=threads).run(inputs).values()), expected


def _made(
    exporter: str, name: str, make_inputs: Callable[[], Inputs], *recipe: str | Source, measure: Measure = CLOSE
) -> Case:
    return Case(exporter, Recipe(name, recipe), make_inputs, measure)


_WORDS, _TOKENS, _LINES = partial(_words, 3, 21), partial(tokens, 3, 21), partial(pages, 6, 48, 192)
_ROWS, _GAPS = partial(tables.blends, 500), partial(tables.blends, 500, 0.05)
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_DISTILBERT = ("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "DistilBertForSequenceClassification")
_CASES = [
    Case("PyTorch, TorchScript", cases.PIPER, partial(phonemes, 60), reference=cases.RACES["piper"].reference),
    Case("PyTorch, TorchScript", HubFile("kokoro", _KOKORO, "onnx/model.onnx"), _speech, cut=_around_the_phases),
    _made("PyTorch, TorchScript", "distilbert", _WORDS, "torch_text", *_DISTILBERT, "torchscript"),
    _made("PyTorch, dynamo", "distilgpt2", _WORDS, "torch_text", "distilbert/distilgpt2", "GPT2Model", "dynamo"),
    _made("PyTorch, dynamo", "e5-small", _WORDS, "torch_text", "intfloat/e5-small-v2", "BertModel", "dynamo"),
    Case("tf2onnx", WheelFile("magika", "magika==1.0.3", "magika/models/standard_v3_3/model.onnx"), _file_bytes),
    Case(
        "tf2onnx", WheelFile("basic-pitch", "basic-pitch==0.4.0", "basic_pitch/saved_models/icassp_2022/nmp.onnx"), _hum
    ),
    Case("paddle2onnx", cases.OCR_READER, partial(pages, 2, 48, 320)),
    Case("paddle2onnx", cases.OCR_TURNER, _LINES),
    Case("onnxruntime", cases.MINILM_INT8, _TOKENS, measure=ANGLE),
    Case(
        "onnxruntime",
        HubFile("kokoro-int8", _KOKORO, "onnx/model_quantized.onnx"),
        _speech,
        ANGLE,
        partial(_each_node, "DynamicQuantizeLSTM"),
    ),
    _made("onnxruntime", "minilm-fused", _TOKENS, "optimized", cases.MINILM),
    _made("onnxruntime", "minilm-4bit", _TOKENS, "four_bits", cases.MINILM),
    _made("onnxruntime", "ocr-cls-qlinear", _LINES, "qlinear", cases.OCR_TURNER, measure=ANGLE),
    *(
        _made("skl2onnx", kind, _ROWS, "scikit_learn", kind)
        for kind in ("forest", "boosting", "svm", "mlp", "neighbours")
    ),
    _made("skl2onnx", "passengers", partial(tables.passengers, 200), "passengers"),
    *(
        _made("onnxmltools", f"{library}-{task}", _GAPS, "boosted", library, task)
        for library in ("xgboost", "lightgbm")
        for task in ("digits", "parity")
    ),
]
ZOO: dict[str, Case | Gradient] = {case.source.name: case for case in _CASES} | {
    "minilm-int8-products": Case(
        "onnxruntime", cases.MINILM_INT8, _TOKENS, EXACT, partial(_each_node, "MatMulInteger")
    ),
    "minilm-int8-codes": Case(
        "onnxruntime", cases.MINILM_INT8, _TOKENS, EXACT, partial(_each_node, "DynamicQuantizeLinear")
    ),
    "resnet50-gradient": Gradient("plait", cases.RESNET50, partial(noise, *cases.RESNET50.input_shape), SLOPES),
    "silero-gradient": Gradient("plait", cases.SILERO, partial(voice, 2, 576, 16000)),
}


def main() -> None:
    options, rows = make_parser("benchmarks.zoo", __doc__, ZOO).parse_args(), []
    for name in options.names:
        print(f"Checking {name}", file=sys.stderr)
        case = ZOO[name]
        error = case.measure.error(*map(_as_arrays, case.outputs(options.threads)))
        verdict = "ok" if error <= case.measure.tolerance else "wrong"
        rows.append([name, case.exporter, verdict, case.measure.name, f"{error:.1e}"])
    print(table(["model", "exporter", "result", "measure", "error"], rows, text_columns=4))
    if failures := sum(row[2] != "ok" for row in rows):
        raise BenchmarkError(f"{failures} of {len(rows)} checks failed.")


if __name__ == "__main__":
    try:
        main()
    except BenchmarkError as error:
        sys.exit(str(error))
