"""Arguments of `tune export`."""

from typing import Annotated

import typer

import precision_tuner
from precision_tuner.errors import InputError

export_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@export_app.command(context_settings={"help_option_names": ["-h", "--help"]})
def export(
    policy: Annotated[str, typer.Argument(metavar="POLICY.yaml")],
    kind: Annotated[str, typer.Option("--format", metavar="onnx", help="The typed ONNX model.")] = "onnx",
    output: Annotated[
        str | None, typer.Option("--output", "-o", metavar="OUT", help="Default: NAME.typed.onnx.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace a file that is not an earlier export.")] = False,
) -> None:
    """Write the policy's model with its types in the graph, for a strongly typed TensorRT build or ONNX Runtime."""
    if kind != "onnx":
        raise InputError(f"--format: this release exports onnx, not {kind!r}. Drop the option.")
    result = precision_tuner.export(policy, output, force=force)
    print(f"Wrote {result.path} ({result.standing}).")
    tf32 = "on" if result.uses_tf32 else "off (trtexec --noTF32; use_tf32=0 in ONNX Runtime)"
    print(f"Build it strongly typed (TensorRT 11, or --stronglyTyped on 10), with TF32 {tf32}.")
