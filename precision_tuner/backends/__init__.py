"""Build, run and time a plan: on TensorRT, on ONNX Runtime's CUDA provider, or by emulation."""
