"""Arguments of `tune export`."""

from typing import Annotated

import precision_tuner
from precision_tuner.cli import options
from precision_tuner.cli.options import option, print_lines


def export(
    policy: options.PolicyFile,
    kind: Annotated[str, option("NAME", "onnx (the default), trtexec or ort-tensorrt.", "--format")] = "onnx",
    trt_version: Annotated[int | None, option("8|10|11", "For trtexec. Default: the measured one, or 11.")] = None,
    output: Annotated[str | None, option("OUT", "Default: beside the policy.", "--output", "-o")] = None,
    force: options.Force = False,
) -> None:
    """Write the policy as a typed ONNX model, a trtexec command, or options for ONNX Runtime's TensorRT provider."""
    result = precision_tuner.export(policy, output, format=kind, trt_version=trt_version, force=force)
    if result.text is not None:
        print_lines([*result.text.splitlines(), f"# Wrote {result.path} and {result.graph}."])
        return
    tf32 = "on" if result.uses_tf32 else "off (trtexec --noTF32; use_tf32=0 in ONNX Runtime)"
    how = f"Build it strongly typed (TensorRT 11, or --stronglyTyped on 10), with TF32 {tf32}."
    print_lines([f"Wrote {result.path} ({result.standing}).", how])
