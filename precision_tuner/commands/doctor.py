"""`tune doctor`: whether this machine can tune, and what to install if it cannot."""

from contextlib import closing
from typing import TYPE_CHECKING

from precision_tuner.health.installation import Installation, Problem
from precision_tuner.health.result import DoctorResult
from precision_tuner.system.child_process import Child, ChildError
from precision_tuner.system.errors import MachineError
from precision_tuner.system.files import working_folder

if TYPE_CHECKING:
    from precision_tuner.backends.protocol import Backend

_IMPORT_SECONDS = 120


def doctor(*, backend: "Backend | None" = None) -> DoctorResult:
    """Check the installed packages against the driver and, on a GPU, build and run a few tiny graphs."""
    installation = Installation.here()
    problems = list(installation.problems()) or _onnxruntime_problems(installation)
    if problems or not (installation.driver_cuda or backend):
        return DoctorResult(installation, problems)

    from precision_tuner.backends.tensorrt import TensorRTBackend  # these import ONNX Runtime, which now is safe
    from precision_tuner.health.trial_builds import trial_builds

    try:
        with working_folder() as folder:
            environment, outcomes = trial_builds(backend or TensorRTBackend(), folder)
    except MachineError as error:
        return DoctorResult(installation, [Problem(str(error).rsplit(". ", 1)[0], installation.reinstalling_tensorrt)])
    versions = (f"{name} {version}" for name, version in environment.versions.items() if name != "cuda_driver")
    return DoctorResult(installation, [], environment.gpu, ", ".join([*versions, environment.lowering]), outcomes)


def _onnxruntime_problems(installation: Installation) -> list[Problem]:
    with closing(Child()) as child:
        try:
            child.send(_load_onnxruntime)
            child.receive(_IMPORT_SECONDS)
        except ChildError as error:
            return [Problem(f"ONNX Runtime does not load: {error}", installation.reinstalling_onnxruntime)]
    return []


def _load_onnxruntime() -> None:
    import precision_tuner.graph.sessions  # noqa: F401
