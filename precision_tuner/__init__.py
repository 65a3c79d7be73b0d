"""Find the per-layer precision policy that makes a TensorRT engine both fast and right."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from precision_tuner.system.version import __version__ as __version__

# ONNX Runtime reads this once, on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "InputError",
    "MachineError",
    "TunerError",
    "batch",
    "build",
    "diagnose",
    "doctor",
    "export",
    "record",
    "tune",
    "verify",
]

if TYPE_CHECKING:
    from precision_tuner.batches.command import batch
    from precision_tuner.commands.build import build
    from precision_tuner.commands.diagnose import diagnose
    from precision_tuner.commands.doctor import doctor
    from precision_tuner.commands.export import export
    from precision_tuner.commands.record import record
    from precision_tuner.commands.tune import tune
    from precision_tuner.commands.verify import verify
    from precision_tuner.system.errors import InputError, MachineError, TunerError

_MODULES = {name: f"commands.{name}" for name in ("build", "diagnose", "doctor", "export", "record", "tune", "verify")}
_MODULES["batch"] = "batches.command"


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tune --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'system.errors')}"), name)
