"""What is installed, and the command that mends each mismatch. Nothing here loads TensorRT or ONNX Runtime."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from precision_tuner.system import cuda

_FIRST_ORT_FOR_CUDA_13 = "1.27"
_OLDEST_CUDA = 12


@dataclass(frozen=True)
class Problem:
    finding: str
    remedy: str


@dataclass(frozen=True)
class Installation:
    system: str
    is_jetson: bool
    driver_cuda: str | None  # the newest CUDA that the driver supports, or None without a GPU
    packages: dict[str, str]  # the versions of those that matter
    has_tensorrt: bool  # which a system may provide without a package

    @classmethod
    def here(cls) -> "Installation":
        found = {canonicalize_name(str(one.name)): one.version for one in reversed(list(distributions()))}
        names = sorted(name for name in found if name.startswith(("tensorrt", "onnxruntime", "cuda-bindings")))
        return cls(
            f"Python {platform.python_version()} on {platform.system()} {platform.machine()}",
            Path("/etc/nv_tegra_release").exists(),
            cuda.driver_version() if cuda.has_gpu() else None,
            {name: found[name] for name in names},
            any(map(find_spec, ("tensorrt", "tensorrt_rtx"))),
        )

    def problems(self) -> Iterator[Problem]:
        major = Version(self.driver_cuda).major if self.driver_cuda else None
        if {"onnxruntime", "onnxruntime-gpu"} <= self.packages.keys():
            remedy = "pip uninstall -y onnxruntime" if self.is_jetson else self.reinstalling_onnxruntime
            yield Problem("onnxruntime and onnxruntime-gpu are both installed, and share their files", remedy)
        elif major == 12 and Version(self.packages.get("onnxruntime-gpu", "0")) >= Version(_FIRST_ORT_FOR_CUDA_13):
            yield Problem("onnxruntime-gpu is built for CUDA 13", f"pip install '{self._onnxruntime}'")
        if major is None:
            return
        if major < _OLDEST_CUDA:
            yield Problem(f"the driver supports only CUDA {self.driver_cuda}", "install NVIDIA driver 525 or later")
            return
        if Version(self.packages.get("cuda-bindings", "0")).major > major:
            yield Problem("cuda-bindings is for a newer CUDA", f"pip install 'cuda-bindings=={major}.*'")
        yield from self._tensorrt_problems(major)

    def _tensorrt_problems(self, major: int) -> Iterator[Problem]:
        builds = {int(part[2:]) for name in self._tensorrt for part in name.split("-") if part.startswith("cu1")}
        if self.is_jetson and builds:
            remedy = f"pip uninstall -y {' '.join(self._tensorrt)}"
            yield Problem("TensorRT from pip does not run on a Jetson, which has its own", remedy)
        elif not self.has_tensorrt:
            yield Problem("this environment has no TensorRT", self.reinstalling_tensorrt)
        elif max(builds, default=0) > major:
            yield Problem(f"TensorRT is built for CUDA {max(builds)}", self.reinstalling_tensorrt)

    @property
    def _tensorrt(self) -> list[str]:
        return [name for name in self.packages if name.startswith("tensorrt")]

    @property
    def _is_for_cuda_12(self) -> bool:
        return self.driver_cuda is not None and Version(self.driver_cuda).major == 12

    @property
    def reinstalling_tensorrt(self) -> str:
        if self.is_jetson:
            return "python3 -m venv --system-site-packages .venv && .venv/bin/pip install '.[cuda12]'"
        removal = f"pip uninstall -y {' '.join(self._tensorrt)} && " * bool(self._tensorrt)
        package = "tensorrt-rtx" if any(name.startswith("tensorrt-rtx") for name in self._tensorrt) else "tensorrt"
        return f"{removal}pip install {package}-cu{12 if self._is_for_cuda_12 else 13}"

    @property
    def reinstalling_onnxruntime(self) -> str:
        return f"pip uninstall -y onnxruntime onnxruntime-gpu && pip install '{self._onnxruntime}'"

    @property
    def _onnxruntime(self) -> str:
        if self.is_jetson or "onnxruntime-gpu" not in self.packages:
            return "onnxruntime"
        return f"onnxruntime-gpu<{_FIRST_ORT_FOR_CUDA_13}" if self._is_for_cuda_12 else "onnxruntime-gpu"
