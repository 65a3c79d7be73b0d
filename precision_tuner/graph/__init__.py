"""Load, name, find regions in, rewrite and retype ONNX graphs."""
