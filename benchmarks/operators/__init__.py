"""The sweep that times single ONNX operators against onnxruntime, to find the cliffs that whole models hide."""
