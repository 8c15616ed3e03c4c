"""Writes docs/operators.md, by trying each ONNX converter on an example: python tools/list_operators.py"""

import inspect
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import onnx

import plait
from plait.formats.onnx.export.assembly import Contents, assemble
from plait.formats.onnx.schemas import NEWEST_OPSET
from plait.formats.source.converters import CONTEXT, Converter, table
from plait.formats.source.graph import Metadata
from plait.model.inputs import Container, Port, is_plain
from plait.ops.callbacks import Callback

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
EXAMPLES = Path(__file__).resolve().with_name("operator_examples.txt")
INTRODUCTION = """\
# ONNX operators

`python tools/list_operators.py` writes this page from the table of converters, and tries each on an example.

Each of these {count} operators is converted to plait's primitives. So are `Constant`, a model's own functions, and
any other operator that the standard defines by one function body made of these. [onnx.md](onnx.md) gives the limits.

| column | meaning |
|---|---|
| runs | as native code, or as Python in the middle of a run |
| differentiates | whether derivatives pass from its inputs of floats to its outputs. "Forwards" is by `jvp` only |
| exports | "as loaded" is only as the file's own node; "yes" is as primitives too, as in a saved derivative |

An operator is accepted from the first opset listed. At each later one listed, another converter takes over. An
attribute that is not listed, or that the model's opset lacks, is refused and never ignored.

A random operator with a `seed` is a function of its inputs: it gives the same numbers in every run and every process,
whereas onnxruntime's go on through a sequence from run to run. Without a seed they are new in each run. Either way,
each iteration of a loop draws afresh. `Sampling` draws from its `seed` input, but not onnxruntime's numbers.

`BeamSearch` and `WhisperBeamSearch` give each member of a batch what onnxruntime gives it alone. In a batch,
onnxruntime may stop one member by another's scores. Subgraphs that share one buffer for past and present are refused.

Where PyTorch and onnxruntime agree on a `Resize`, so does plait: scales that keep the whole shape give a copy, except
with the plain cubic filter, and a nearest neighbour is the one that both find in float32. Elsewhere it follows the
standard.
"""
#: The version whose CPU kernels `LEFT_OUT` was checked against.
ONNXRUNTIME = "1.32"
#: The operators that it runs on a CPU and plait does not: their domain, what they are for, and their names.
LEFT_OUT = [
    ("ai.onnx", "copies between devices, which onnxruntime inserts itself", "MemcpyFromHost MemcpyToHost"),
    (
        "com.microsoft",
        "fused layers of particular language models",
        "BranchwiseRMSNorm EngramGate GatedDeltaNet GatherPacked HyperConnectionPostMix HyperConnectionPreMix "
        "MoEGroupRouter NGramHashMapping VarlenCausalConvWithState VarlenNGramHashMapping",
    ),
    ("com.microsoft", "aligning tokens with a source text or with audio", "BifurcationDetector DynamicTimeWarping"),
    ("com.microsoft", "older fused layers", "AttnLSTM MatMulFpQ4 MaxpoolWithMask WordConvEmbedding"),
    ("com.microsoft", "sparse tensors", "SparseToDenseMatMul"),
    ("com.microsoft", "an example of a kernel", "SampleOp"),
    (
        "com.microsoft.nchwc",
        "one processor's layout, in a file that onnxruntime has optimised and saved. Load the original",
        "AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput Upsample",
    ),
]
LEFT_OUT_INTRODUCTION = f"""\
## Left out

onnxruntime {ONNXRUNTIME} has CPU kernels for these too. A model that holds one is refused, unless
`plait.register_operator` defines it.
"""
_TYPES = {"f": "float", "u": "uint8", "n": "int32", "i": "int64", "b": "bool", "s": "string"}
# By the kind of element: indices are 0, and conditions true.
_RANGES = {"f": (0.1, 0.9), "u": (1, 9), "i": (0, 0), "b": (1, 1)}
_OPSETS = {"": NEWEST_OPSET, "ai.onnx.ml": 5}


def model_of(domain: str, name: str, nodes: str) -> onnx.ModelProto:
    """The model that an entry among the examples describes."""
    inputs, stored = [], []

    def declared(match: re.Match[str]) -> str:
        type = "map(int64, float)" if match[1] == "m" else _TYPES[match[1]] + match[2].replace("[]", "")
        inputs.append(f"{type} x{len(inputs)}")
        return f"x{len(inputs) - 1}"

    def kept(match: re.Match[str]) -> str:
        array = np.array(json.loads(match[1]))
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        stored.append(onnx.numpy_helper.from_array(array, f"stored{len(stored)}"))
        return stored[-1].name

    nodes = f"y = _{nodes}" if nodes[0] in "(<" else nodes
    nodes = re.sub(r"\b_\b", f"{domain}.{name}".lstrip("."), nodes)
    nodes = re.sub(r"@(\[.*?\]|[\d.]+)", kept, re.sub(r"\b([funibsm])(\[[\d,]*\])", declared, nodes))
    outputs = re.findall(r"\by\w*", nodes)
    graph = onnx.parser.parse_graph(f"example ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {nodes} }}")
    graph.initializer.extend(stored)
    opsets = [onnx.helper.make_opsetid(own, _OPSETS.get(own, 1)) for own in dict.fromkeys(["", domain])]
    return onnx.helper.make_model(graph, opset_imports=opsets)


class Example:
    def __init__(self, proto: onnx.ModelProto, remark: str) -> None:
        self.proto, self.remark = proto, remark

    @cached_property
    def _model(self) -> plait.Model:
        return plait.load(self.proto)

    @property
    def _is_plain(self) -> bool:
        return all(map(is_plain, [*self._model.inputs.values(), *self._model.outputs.values()]))

    def inputs(self) -> dict[str, Any]:
        random = np.random.default_rng(0)

        def sample(port: Port) -> Any:
            if isinstance(port, Container):
                return {0: 1.0}
            if port.dtype.kind == "O":
                return np.full(port.shape, "a", object)
            return np.asarray(random.uniform(*_RANGES[port.dtype.kind], port.shape), port.dtype)

        return {name: sample(port) for name, port in self._model.inputs.items()}

    def runs(self) -> str:
        with mock.patch.object(Callback, "reference", autospec=True, side_effect=Callback.reference) as python:
            self._model.interpret(self.inputs())
        return "Python" if python.called else "native"

    def differentiates(self) -> str:
        inputs = self.inputs() if self._is_plain else {}
        floats = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
        if not floats or all(type.dtype.kind != "f" for type in self._model.outputs.values()):
            return "no"

        def outputs(varied: dict[str, plait.Tensor]) -> list[plait.Tensor]:
            results = self._model(**inputs | varied)
            return [y for y in (results if isinstance(results, tuple) else [results]) if y.dtype.kind == "f"]

        _, tangents = plait.jvp(outputs, (floats,), ({name: np.asarray(x * x) for name, x in floats.items()},))
        if not any(np.asarray(tangent).any() for tangent in tangents):
            return "no"
        try:
            plait.vjp(outputs, floats)[1](tangents)
        except plait.UnsupportedError:
            return "forwards"
        return "yes"

    def exports(self) -> str:
        if not self._is_plain:
            return "as loaded"
        model, variant = self._model, self._model._variants.for_all_inputs()
        weights = [("", x.value.compute()) for x in variant.weights]
        try:
            assemble(Contents(variant.graph, list(model.inputs), list(model.outputs), weights, Metadata(), {}))
        except plait.UnsupportedError:
            return "as loaded"
        return "yes"


def _entries() -> Iterator[tuple[str, str, Example]]:
    domain = ""
    for entry in re.sub(r"(?m)^#.*|\n +", " ", EXAMPLES.read_text(encoding="utf-8")).splitlines():
        if heading := re.fullmatch(r"\[(.*)\]", entry):
            domain = "" if heading[1] == "ai.onnx" else heading[1]
        elif parts := re.fullmatch(r"([\w ]+?)(?: \((.*?)\))?: (.*)", entry):
            for name in parts[1].split():
                yield domain, name, Example(model_of(domain, name, parts[3]), parts[2] or "")


@cache
def examples() -> dict[tuple[str, str], list[Example]]:
    found = defaultdict(list)
    for domain, name, example in _entries():
        found[domain, name].append(example)
    if odd := found.keys() ^ table().keys():
        raise LookupError(f"{EXAMPLES.name} and the table of converters differ in {sorted(odd)}.")
    return dict(found)


@cache
def ability(trial: Callable[[Example], str], domain: str, name: str) -> str:
    """What the operator's first example shows, and then each exception."""
    (usual, _), *others = ((trial(example), example.remark) for example in examples()[domain, name])
    return "; ".join([usual, *(f"{found} {remark}" for found, remark in others if found != usual)])


# The checks on ONNX's own node tests know an operator only by its name, and hold the page to these.
IN_PYTHON = {key[1]: how for key in table() if (how := ability(Example.runs, *key)) != "native"}
WITHOUT_DERIVATIVE = frozenset(key[1] for key in table() if ability(Example.differentiates, *key) == "no")


def differentiates(name: str) -> str:
    return "no" if name in WITHOUT_DERIVATIVE else "yes"


def attributes(converters: Iterable[Converter]) -> list[str]:
    parameters = (p for converter in converters for p in inspect.signature(converter).parameters.values())
    return sorted({p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {*CONTEXT})


def page() -> str:
    lines = [INTRODUCTION.format(count=len(table()))]
    for domain in sorted({domain for domain, _ in table()}):
        lines += [f"## {domain or 'ai.onnx'}", ""]
        lines += ["| operator | opsets | runs | differentiates | exports | attributes |", "|---" * 6 + "|"]
        for name in sorted(name for own, name in table() if own == domain):
            versions = table()[domain, name]
            found = (ability(trial, domain, name) for trial in (Example.runs, Example.differentiates, Example.exports))
            cells = (name, ", ".join(map(str, sorted(versions))), *found, ", ".join(attributes(versions.values())))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    lines += [LEFT_OUT_INTRODUCTION, "| domain | operators | purpose |", "|---" * 3 + "|"]
    lines += [f"| {domain} | {', '.join(names.split())} | {purpose} |" for domain, purpose, names in LEFT_OUT]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
