"""The user's own function as a metric. Only a job's function is ever loaded, never a policy's."""

from collections.abc import Callable
from functools import cache
from numbers import Real
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from precision_tuner.accuracy.checks import Check
from precision_tuner.formats.limits import Limits, OutputLimits
from precision_tuner.graph.model import Array, Tensors
from precision_tuner.system.errors import InputError, summary
from precision_tuner.system.files import sha256
from precision_tuner.system.user_scripts import function_in

_CONTRACT = "It takes (reference, actual, inputs), and returns True, False, or the error as a share of its limit."
_one_at_a_time = Lock()  # passes run in threads, for which the function need not be written


def check_with_function(name: str, reference: Array, actual: Array, inputs: Tensors, own: OutputLimits) -> Check:
    with _one_at_a_time:
        function = _load(own.function_file, own.function_name, _hash(own.function_file))
        try:
            verdict = function(reference.copy(), actual.copy(), {key: array.copy() for key, array in inputs.items()})
        except Exception as error:
            raise InputError(f"{own.function} raised {type(error).__name__}: {summary(error)}. {_CONTRACT}") from error
    if isinstance(verdict, bool | np.bool_):
        return Check.absolute(name, "function", int(not verdict), f"{own.function_name} returned False")
    if not isinstance(verdict, Real) or verdict < 0:
        raise InputError(f"{own.function} returned {summary(repr(verdict), 60)}. {_CONTRACT}")
    return Check(name, "function", float(verdict), 1, f"{own.function_name} returned {float(verdict):.3g}, above 1")


def as_recorded(limits: Limits) -> Limits:
    """With each function as its name and its file's hash, which is all that a policy keeps of it."""
    changes = {}
    for name, own in limits.with_functions.items():
        file = own.function_file
        changes[name] = {"function": f"{file.name}:{own.function_name}", "function_sha256": _hash(file)}
    return limits.with_outputs_changed(changes)


def _hash(file: Path) -> str:
    if not file.is_file():
        raise InputError(f"accuracy.outputs: there is no file {file}. Give its path relative to the job file.")
    return sha256(file)


@cache
def _load(file: Path, name: str, _content: str) -> Callable[..., Any]:
    with function_in(file, name, _CONTRACT) as function:
        return function
