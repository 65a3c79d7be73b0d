"""Find the per-layer precision policy that makes a TensorRT engine both fast and right."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

# ONNX Runtime reads this once, on import.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__version__ = "0.1.0"
__all__ = ["InputError", "MachineError", "TunerError", "export", "tune"]

if TYPE_CHECKING:
    from precision_tuner.errors import InputError, MachineError, TunerError
    from precision_tuner.exporting import export
    from precision_tuner.tuning import tune

_MODULES = {"export": "exporting", "tune": "tuning"}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `tune --help` loads no numerical library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, 'errors')}"), name)
