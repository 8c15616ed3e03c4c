"""How each primitive is written, one family a file. Importing a family registers it."""

from plait.formats.onnx.export.rules import control, elementwise, quantization, reductions, shapes, windows
