"""Record the inputs that a program gives to ONNX Runtime, and turn them into jobs."""
