"""Arguments of `tune export`."""

from typing import Annotated

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import option, print_lines


def export(
    policy: options.PolicyFile,
    kind: Annotated[
        str, option("NAME", "onnx (default), trtexec, triton, ort-engine or ort-tensorrt.", "--format")
    ] = "onnx",
    trt_version: Annotated[
        int | None, option("8|10|11", "For a trtexec script. Default: the measured one, or 11.")
    ] = None,
    output: Annotated[str | None, option("OUT", "Default: beside the policy.", "--output", "-o")] = None,
    force: options.Force = False,
) -> None:
    """Write the policy as a typed ONNX model, a trtexec command, a Triton repository, or files for ONNX Runtime."""
    result = precision_tuner.export(policy, output, format=kind, trt_version=trt_version, force=force)
    closing = [f"Wrote {', '.join(map(str, result.written))} ({result.standing}).", result.advice]
    print_lines([*result.text.splitlines(), *(f"# {line}" for line in closing)] if result.text else closing)
