"""The operators of `ai.onnx.ml`: classical models, as scikit-learn, XGBoost and LightGBM are exported."""

from plait.formats.onnx.operators.ml import encoders, features, linear, support_vectors, trees
