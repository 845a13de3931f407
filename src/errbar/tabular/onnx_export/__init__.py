"""Export of a table model as one ONNX graph, by tracing the code that `predict_dist` runs."""
