"""ONNX Runtime sessions, set up so that they compute what the graph says."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import cache
from io import StringIO
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnxruntime
import psutil

from precision_tuner.graph.model import Tensors

Session = Any
CUDA = "CUDAExecutionProvider"
CPU = "CPUExecutionProvider"
VERSION: str = onnxruntime.__version__
_FATAL_ONLY = 4  # failures are raised as well as logged
_CORES_PER_PASS = 4
_MOST_AT_ONCE = 4
Item = TypeVar("Item")
Result = TypeVar("Result")


def usable_cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1


def side_by_side(run: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """One pass of a session cannot keep many cores busy, so a large machine runs a few at once."""
    with ThreadPoolExecutor(min(_MOST_AT_ONCE, max(1, usable_cores() // _CORES_PER_PASS))) as threads:
        return list(threads.map(run, items))


@cache
def has_cuda_provider() -> bool:
    """Whether the wheel has one. It may still fail to load."""
    if CUDA not in onnxruntime.get_available_providers():
        return False
    with redirect_stdout(StringIO()):
        onnxruntime.preload_dlls()
    return True


def open_session(
    model: Path | bytes,
    *,
    cuda: dict[str, str] | None = None,
    fuse: bool = False,
    fold: bool = True,
    cpu_fallback: bool = True,
) -> Session:
    """A session on the CPU, or on the CUDA provider with the options `cuda` and TF32 off unless they say otherwise.

    Without `fuse`, no operator is replaced by a fused or approximate kernel. Without `fold`, the graph is not
    simplified at all, which keeps the time to load a large one in proportion to its size.
    """
    onnxruntime.set_default_logger_severity(_FATAL_ONLY)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # builds need the cores
    if not fuse:
        levels = onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_ENABLE_BASIC if fold else levels.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_quant_qdq", "1")
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # graph order frees probed tensors early
    options.add_session_config_entry("session.disable_cpu_ep_fallback", str(int(not cpu_fallback)))
    providers = [CPU if cuda is None else (CUDA, {"use_tf32": "0"} | cuda)]
    session = onnxruntime.InferenceSession(model, options, providers=providers, enable_fallback=False)
    if cuda is not None and CUDA not in session.get_providers():
        raise RuntimeError("ONNX Runtime could not load its CUDA provider")
    return session


def as_fed(session: Session, inputs: Tensors) -> Tensors:
    """In fp16 where the graph takes that."""
    half = [one.name for one in session.get_inputs() if one.type == "tensor(float16)" and one.name in inputs]
    with np.errstate(over="ignore"):
        return inputs | {name: inputs[name].astype(np.float16, copy=False) for name in half}


def run_session(session: Session, inputs: Tensors) -> Tensors:
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, as_fed(session, inputs)), strict=True))
