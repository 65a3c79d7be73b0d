"""ONNX Runtime sessions, set up so that they compute what the graph says."""

from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any

import onnxruntime

from precision_tuner.graph.model import Tensors

Session = Any
CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
VERSION: str = onnxruntime.__version__
_FATAL_ONLY = 4  # failures are raised as well as logged


@cache
def has_cuda_provider() -> bool:
    """Whether the wheel has one. It may still fail to load."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    with redirect_stdout(StringIO()):
        onnxruntime.preload_dlls()
    return True


def open_session(
    model: Path | bytes, *, cuda: dict[str, str] | None = None, fuse: bool = False, cpu_fallback: bool = True
) -> Session:
    """A session on the CPU, or on the CUDA provider with the options `cuda` and TF32 off unless they say otherwise.

    Without `fuse`, no operator is replaced by a fused or approximate kernel.
    """
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # builds need the cores
    if not fuse:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # graph order frees probed tensors early
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not cpu_fallback)))
    providers = [CPU if cuda is None else (CUDA, {"use_tf32": "0"} | cuda)]
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if cuda is not None and CUDA not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not load its CUDA provider")
    return session


def run_session(session: Session, inputs: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, inputs), strict=True))
