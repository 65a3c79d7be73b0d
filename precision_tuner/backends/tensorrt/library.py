"""The installed TensorRT, and the one place that knows how its versions differ."""

import ctypes
from collections.abc import Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from precision_tuner.lowering.habits import Lowering
from precision_tuner.system import cuda
from precision_tuner.system.errors import InputError, MachineError, summary

Value = TypeVar("Value")
_OLDEST = (8, 6)
_REMEDY = "Run `tune doctor` for the command that installs it, or pass `--backend onnxruntime` or `--backend emulate`."


def import_tensorrt() -> Any:
    """TensorRT, or TensorRT-RTX where that is the only one installed."""
    name = next(filter(_is_installed, ("tensorrt", "tensorrt_rtx")), None)
    if name is None:
        raise MachineError(f"This machine has a GPU, but TensorRT is not installed. {_REMEDY}")
    try:
        trt = import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise MachineError(f"{name} is installed but does not load: {summary(error)}. {_REMEDY}") from error
    if name == "tensorrt" and tuple(map(int, trt.__version__.split(".")[:2])) < _OLDEST:
        raise MachineError(f"TensorRT {trt.__version__} is older than 8.6. {_REMEDY}")
    return trt


def for_input(binding: str, by_onnx_name: Mapping[str, Value]) -> Value:
    """The parser puts `__` before the name of an input that is also an output."""
    return by_onnx_name[binding if binding in by_onnx_name else binding.removeprefix("__")]


def _is_installed(name: str) -> bool:
    spec = find_spec(name)
    return spec is not None and spec.origin is not None  # a bare folder of that name has no origin


class Library:
    def __init__(self, trt: Any, lowering: str | None = None) -> None:
        """`lowering` chooses where this version has both, as 10 does."""
        self.trt = trt
        self.is_rtx: bool = trt.__name__ == "tensorrt_rtx"
        self.title = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {trt.__version__}"
        self.has_bf16 = hasattr(trt.DataType, "BF16")
        can_be_strong = hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED")
        self._can_be_weak = hasattr(trt.BuilderFlag, "FP16")
        is_weak = self._can_be_weak and (lowering == "builder-constraints" or not can_be_strong)
        self.lowering: Lowering = "builder-constraints" if is_weak else "typed-graph"
        self._errors: list[str] = []
        self.logger = _collecting_logger(trt, self._errors)
        trt.init_libnvinfer_plugins(self.logger, "")

    def load_plugins(self, path: Path) -> None:
        """Most libraries register their plugins on loading. Newer ones wait to be asked."""
        try:
            loaded = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise InputError(f"--plugins: {summary(error)}. Give a library built for {self.title}.") from error
        if hasattr(loaded, "setLoggerFinder"):
            self.trt.get_plugin_registry().load_library(str(path))

    def problems(self) -> str:
        """The errors logged since the last call."""
        text = "; ".join(dict.fromkeys(self._errors))
        self._errors.clear()
        return text

    @property
    def network_flags(self) -> int:
        """Only 8.6 and 9 need explicit batch asked for. Versions without weak typing are strong unasked."""
        names = ["EXPLICIT_BATCH", *["STRONGLY_TYPED"] * (self._can_be_weak and self.lowering == "typed-graph")]
        flags = self.trt.NetworkDefinitionCreationFlag
        return sum(1 << int(getattr(flags, name)) for name in names if hasattr(flags, name))

    def activation_bytes(self, engine: Any) -> int:
        return int(getattr(engine, "device_memory_size_v2", None) or getattr(engine, "device_memory_size", 0))

    def drop_external_tactics(self, config: Any) -> None:
        """As is the default from 10.0 on, so that building needs no cuBLAS or cuDNN."""
        if not self.is_rtx and self.trt.__version__.startswith("8."):
            sources = self.trt.TacticSource
            external = sum(1 << int(source) for source in (sources.CUBLAS, sources.CUBLAS_LT, sources.CUDNN))
            config.set_tactic_sources(config.get_tactic_sources() & ~external)

    def target_this_gpu(self, config: Any) -> None:
        """RTX would otherwise build for a range of GPUs that leaves out Turing."""
        if self.is_rtx and cuda.has_gpu():
            config.num_compute_capabilities = 1
            config.set_compute_capability(self.trt.ComputeCapability.CURRENT, 0)

    def create_context(self, engine: Any) -> tuple[Any, Any]:
        """With RTX's runtime config, which must live as long, although the binding does not see to that."""
        if not self.is_rtx:
            return engine.create_execution_context(), None
        config = engine.create_runtime_config()
        # RTX would otherwise run fallback kernels while it compiles the real ones.
        config.dynamic_shapes_kernel_specialization_strategy = self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
        config.cuda_graph_strategy = self.trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        return engine.create_execution_context(config), config


def _collecting_logger(trt: Any, errors: list[str]) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)

        def log(self, severity: Any, message: str) -> None:
            if severity.name in ("INTERNAL_ERROR", "ERROR"):  # `trt` may be gone, if Python is exiting
                errors.append(message)

    return Logger()
