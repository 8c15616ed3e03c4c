"""Writes docs/operators.md from the table of ONNX converters: python tools/list_operators.py"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path

from plait.formats.onnx.converters import Converter, table

PAGE = Path(__file__).resolve().parent.parent / "docs" / "operators.md"
INTRODUCTION = """\
# ONNX operators

`python tools/list_operators.py` writes this page from the table of converters.

Each of these {count} operators is converted to plait's primitives. So are `Constant`, a model's own functions, and
any other operator that the standard defines by one function body made of these. [onnx.md](onnx.md) gives the limits.

| column | meaning |
|---|---|
| runs | as native code, or as Python in the middle of a run |
| differentiates | whether derivatives pass from its inputs of floats to its outputs. "No" is a derivative of zero |
| exports | "as loaded" is only as the file's own node; "yes" is as primitives too, as in a saved derivative |

An operator is accepted from the first opset listed. At each later one listed, another converter takes over. An
attribute that is not listed, or that the model's opset lacks, is refused and never ignored.
"""


# tests/manual/test_operators.py holds these two to the primitives, for each operator that ONNX has node tests of.
IN_PYTHON = dict.fromkeys(
    ("ImageDecoder", "RegexFullMatch", "StringConcat", "StringNormalizer", "StringSplit"), "Python"
) | dict.fromkeys(("Cast", "CastLike", "CastMap", "Unique"), "native; Python for strings")
WITHOUT_DERIVATIVE = frozenset(
    re.findall(
        r"\w+",
        """
        And ArgMax ArgMin Bernoulli Binarizer BitCast BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor CastMap
        CategoryMapper Ceil ConstantOfShape ConvInteger DequantizePacked DictVectorizer Equal EyeLike Floor Greater
        GreaterOrEqual Hardmax ImageDecoder IsInf IsNaN LabelEncoder Less LessOrEqual MatMulInteger MelWeightMatrix
        Multinomial NonMaxSuppression NonZero Not OneHotEncoder OptionalHasElement Or Pack QuantizeLinear RandomNormal
        RandomNormalLike RandomUniform RandomUniformLike RegexFullMatch Round SequenceEmpty SequenceLength Shape Sign
        Size StringConcat StringNormalizer StringSplit TfIdfVectorizer TreeEnsemble TreeEnsembleClassifier
        TreeEnsembleRegressor Unpack Xor ZipMap
        """,
    )
)
_LIMITED = {"Loop": "in reverse, if the turns are counted", "SVMClassifier": "in reverse, without probabilities"}


def differentiates(name: str) -> str:
    return "no" if name in WITHOUT_DERIVATIVE or name.startswith("QLinear") else _LIMITED.get(name, "yes")


def exports(name: str) -> str:
    return "as loaded" if IN_PYTHON.get(name) == "Python" or name in ("CastMap", "DictVectorizer", "ZipMap") else "yes"


def attributes(converters: Iterable[Converter]) -> list[str]:
    parameters = (p for converter in converters for p in inspect.signature(converter).parameters.values())
    return sorted({p.name for p in parameters if p.kind is p.KEYWORD_ONLY} - {"opset", "outputs"})


def page() -> str:
    lines = [INTRODUCTION.format(count=len(table()))]
    for domain in sorted({domain for domain, _ in table()}):
        lines += [f"## {domain or 'ai.onnx'}", ""]
        lines += ["| operator | opsets | runs | differentiates | exports | attributes |", "|---" * 6 + "|"]
        for name in sorted(name for own, name in table() if own == domain):
            versions = table()[domain, name]
            abilities = (IN_PYTHON.get(name, "native"), differentiates(name), exports(name))
            cells = (name, ", ".join(map(str, sorted(versions))), *abilities, ", ".join(attributes(versions.values())))
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
