"""From a graph to ONNX's nodes, for `save`."""
