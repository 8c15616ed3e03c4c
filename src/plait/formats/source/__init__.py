"""What every reader shares: a model as named nodes, and all that is done with one before it is a graph.

A reader turns its file into a `SourceGraph`. Cutting, pinning sizes, finding parameters, reporting unknown operators
and building the graph for given inputs then work alike for every format. Nodes without a converter of their own mean
what ONNX's operators of the same name do.
"""
