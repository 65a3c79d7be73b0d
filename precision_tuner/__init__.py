"""Find the per-layer precision policy that makes a TensorRT engine both fast and right."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.5.0"
__all__ = ["InputError", "MachineError", "TunerError", "batch", "build", "diagnose", "export", "tune", "verify"]

if TYPE_CHECKING:
    from precision_tuner.batching import batch
    from precision_tuner.building import build
    from precision_tuner.diagnosing import diagnose
    from precision_tuner.errors import InputError, MachineError, TunerError
    from precision_tuner.exporting import export
    from precision_tuner.tuning import tune
    from precision_tuner.verifying import verify

_MODULES = {
    "batch": "batching",
    "build": "building",
    "diagnose": "diagnosing",
    "export": "exporting",
    "tune": "tuning",
    "verify": "verifying",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tune --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)
