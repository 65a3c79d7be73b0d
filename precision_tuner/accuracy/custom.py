"""The user's own function as a metric. Only a job's function is ever loaded, never a policy's."""

import math
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cache, partial
from numbers import Real
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from precision_tuner.accuracy.checks import Check, Part
from precision_tuner.formats.limits import Limits, OutputLimits
from precision_tuner.graph.model import Array, Tensors
from precision_tuner.system.errors import InputError, summary
from precision_tuner.system.files import sha256
from precision_tuner.system.user_scripts import function_in

_CONTRACT = "It takes (reference, actual, inputs), and returns True, False, or the error as a share of its limit."
_SCORES_CONTRACT = "It takes (references, actuals, inputs), each a list of dicts, and returns a dict of named scores."
_one_at_a_time = Lock()  # passes run in threads, for which the function need not be written


def check_with_function(name: str, reference: Array, actual: Array, inputs: Tensors, own: OutputLimits) -> Check:
    verdict = _call(own, _CONTRACT, reference, actual, inputs)
    if isinstance(verdict, bool | np.bool_):
        return Check.absolute(name, "function", int(not verdict), f"{own.function_name} returned False")
    if not isinstance(verdict, Real) or verdict < 0:
        raise InputError(f"{own.function} returned {summary(repr(verdict), 60)}. {_CONTRACT}")
    return Check(name, "function", float(verdict), 1, f"{own.function_name} returned {float(verdict):.3g}, above 1")


def part_for_scores(name: str, reference: Tensors, actual: Tensors, inputs: Tensors, own: OutputLimits) -> Part:
    return Part(name, "scores", content=(reference, actual, inputs), judge=partial(_judge_scores, name, own))


def _judge_scores(name: str, own: OutputLimits, parts: list[tuple[Tensors, ...]]) -> list[Check]:
    scores, checks = _call(own, _SCORES_CONTRACT, *map(list, zip(*parts, strict=True))), []
    for sign, bound, limits in ((-1, "at least", own.at_least), (1, "at most", own.at_most)):
        for key, limit in (limits or {}).items():
            if not isinstance(scores, Mapping) or not isinstance(scores.get(key), Real):
                returned = summary(repr(scores), 60)
                raise InputError(f"{own.function} gave no number for {key!r} in {returned}. {_SCORES_CONTRACT}")
            # The room that the limit leaves: up to 1 for a share, and down to 0 otherwise.
            score, room = float(scores[key]), 1 - limit if sign < 0 < limit <= 1 else abs(limit)
            error = math.inf if math.isnan(score) else max(0, room + sign * (score - limit))
            finding = f"{key} is {score:.4g}, where {bound} {limit:g} is needed"
            checks.append(Check(name, f"{key} ({bound} {limit:g})", error, room, finding, score=score))
    return checks


def _call(own: OutputLimits, contract: str, *arguments: object) -> Any:
    with _one_at_a_time:
        function = _load(own.function_file, own.function_name, contract, _hash(own.function_file))
        try:
            return function(*map(deepcopy, arguments))
        except Exception as error:
            raise InputError(f"{own.function} raised {type(error).__name__}: {summary(error)}. {contract}") from error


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
def _load(file: Path, name: str, contract: str, _content: str) -> Callable[..., Any]:
    with function_in(file, name, contract) as function:
        return function
