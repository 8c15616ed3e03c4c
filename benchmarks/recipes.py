"""Makes ONNX files with other people's exporters: python -m benchmarks.recipes TARGET RECIPE [ARGUMENT...]

`sources.Recipe` runs this. Each recipe imports what it needs, so that none needs all the packages.
"""

import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tables
from benchmarks.inputs import pages


def torch_text(target: str, repository: str, architecture: str, exporter: str) -> None:
    """A transformers model of tokens, with a free batch and length."""
    import torch
    import transformers

    class Hidden(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = getattr(transformers, architecture).from_pretrained(repository)
            self.model.config.use_cache = False

        def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    names, free = ["input_ids", "attention_mask"], {0: "batch", 1: "length"}
    example = (torch.ones(2, 9, dtype=torch.int64), torch.ones(2, 9, dtype=torch.int64).tril(5))
    options = {"dynamo": True, "dynamic_shapes": dict.fromkeys(names, free), "external_data": False}
    if exporter == "torchscript":
        options = {"dynamo": False, "dynamic_axes": dict.fromkeys(names, free), "opset_version": 17}
    torch.onnx.export(Hidden().eval(), example, target, input_names=names, **options)


def optimized(target: str, source: str) -> None:
    """With Attention, EmbedLayerNormalization, SkipLayerNormalization and BiasGelu."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(source, "bert", opt_level=0).save_model_to_file(target)


def four_bits(target: str, source: str) -> None:
    """With MatMulNBits."""
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    (quantizer := MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=False)).process()
    onnx.save(quantizer.model.model, target)


def qlinear(target: str, source: str) -> None:
    """With the QLinear family, calibrated on pictures of text."""
    from onnxruntime import quantization

    class Pages(quantization.CalibrationDataReader):
        batches = iter([pages(6, 48, 192)])

        def get_next(self) -> Any:
            return next(self.batches, None)

    quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
    unsigned = dict.fromkeys(("activation_type", "weight_type"), quantization.QuantType.QUInt8)
    quantization.quantize_static(target, target, Pages(), quantization.QuantFormat.QOperator, **unsigned)


def _write(target: str, model: Any) -> None:
    Path(target).write_bytes(model.SerializeToString())


def scikit_learn(target: str, kind: str) -> None:
    from skl2onnx import to_onnx
    from sklearn import decomposition, ensemble, neighbors, neural_network, pipeline, preprocessing, svm

    x, digits = tables.digits()
    scaled = preprocessing.StandardScaler()
    model, y = {
        "forest": (ensemble.RandomForestClassifier(100, random_state=0), digits),
        "boosting": (ensemble.HistGradientBoostingRegressor(random_state=0), digits),
        "svm": (pipeline.make_pipeline(scaled, svm.SVC(probability=True, random_state=0)), digits),
        "mlp": (pipeline.make_pipeline(decomposition.PCA(20), neural_network.MLPClassifier(random_state=0)), digits),
        "neighbours": (neighbors.KNeighborsRegressor(weights="distance"), digits),
    }[kind]
    _write(target, to_onnx(model.fit(x, y), x[:1], target_opset={"": 18, "ai.onnx.ml": 3}))


def passengers(target: str) -> None:
    """A table with strings and gaps, through an imputer, an encoder and a linear model with named classes."""
    from skl2onnx import to_onnx
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn import compose, impute, linear_model, pipeline, preprocessing

    ports, ages = tables.passengers(500).values()
    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [0]),
        (pipeline.make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), [1]),
    )
    labels = np.where((ports == ports[0]) ^ (ages > 40), "stays", "leaves")[:, 0]
    model = pipeline.make_pipeline(columns, linear_model.LogisticRegression()).fit(np.hstack([ports, ages]), labels)
    types = [("port", StringTensorType([None, 1])), ("age", FloatTensorType([None, 1]))]
    _write(target, to_onnx(model, initial_types=types, target_opset={"": 18, "ai.onnx.ml": 3}))


def boosted(target: str, library: str, task: str) -> None:
    """On digits with gaps. LightGBM takes a few pixels as categories."""
    import onnxmltools
    from onnxmltools.convert.common.data_types import FloatTensorType

    x, y = tables.digits(missing=0.05)
    y, types = y % 2 if task == "parity" else y, [("X", FloatTensorType([None, x.shape[1]]))]
    if library == "xgboost":
        from xgboost import XGBClassifier

        model = onnxmltools.convert_xgboost(XGBClassifier(n_jobs=1).fit(x, y), initial_types=types)
    else:
        from lightgbm import LGBMClassifier

        fitted = LGBMClassifier(n_jobs=1, verbose=-1).fit(x, y, categorical_feature=[20, 28, 36])
        model = onnxmltools.convert_lightgbm(fitted, initial_types=types)
    _write(target, model)


RECIPES = {
    recipe.__name__: recipe for recipe in (torch_text, optimized, four_bits, qlinear, scikit_learn, passengers, boosted)
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    RECIPES[sys.argv[2]](sys.argv[1], *sys.argv[3:])
