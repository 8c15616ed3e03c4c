"""Circular and hyperbolic functions and their inverses."""

from plait.formats.onnx.converters import converts, rounding_once
from plait.ops import trigonometry

for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Cosh", "Sinh", "Tan"):
    converts(_name)(rounding_once(getattr(trigonometry, _name.lower())))
