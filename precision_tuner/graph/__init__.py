"""Load, name, query and edit an ONNX model whose weights stay on disk."""
