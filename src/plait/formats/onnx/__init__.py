"""ONNX: `reading` turns a file into plain objects, and `importer` turns those into a graph."""
