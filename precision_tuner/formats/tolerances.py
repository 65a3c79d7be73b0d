"""How other tools spell their options. The command line needs this before it imports anything heavy."""

import re

TOLERANCE = re.compile(r"(.*:)?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_TOLERANCE_FLAGS = ("--atol", "--rtol", "--abs-tol", "--rel-tol")


def one_tolerance_per_flag(arguments: list[str]) -> list[str]:
    """Polygraphy takes several values after one flag, as in `--atol 1e-5 logits:1e-3`."""
    result: list[str] = []
    for argument in arguments:
        if len(result) > 1 and result[-2] in _TOLERANCE_FLAGS and TOLERANCE.fullmatch(argument):
            result.append(result[-2])
        result.append(argument)
    return result
