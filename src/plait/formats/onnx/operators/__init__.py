"""The converters of ONNX operators, one family a file. Importing a family registers it."""
