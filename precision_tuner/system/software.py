"""The software that a result depends on, found without loading any of it."""

from functools import cache
from importlib.metadata import distributions
from pathlib import Path

from precision_tuner.system.files import sha256
from precision_tuner.system.version import __version__

_LIBRARIES = ("tensorrt", "onnx", "numpy", "ml-dtypes", "ml_dtypes")


@cache
def software() -> dict[str, str]:
    """With a hash of our own code, which changes between versions in an install from git."""
    found = [(str(one.name).lower(), one) for one in distributions()]
    libraries = {name: one.version for name, one in reversed(found) if name.startswith(_LIBRARIES)}
    code = sha256(*sorted(Path(__file__).parents[1].rglob("*.py")))
    return {"precision-tuner": f"{__version__}+{code[:12]}"} | libraries
