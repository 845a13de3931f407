"""Tracing of numpy code into an ONNX graph, so that an exported formula is written only once."""
