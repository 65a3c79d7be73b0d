"""Arguments of `tune doctor`."""

import typer

import precision_tuner
from precision_tuner.cli.options import print_lines


def doctor(context: typer.Context) -> None:
    """Check this machine's driver, TensorRT and ONNX Runtime. Exit 1 on a fault, and 3 without a GPU."""
    from precision_tuner.health.result import doctor_lines

    result = precision_tuner.doctor(backend=context.obj)
    print_lines(doctor_lines(result))
    raise typer.Exit(0 if result.passed else 1 if result.has_faults else 3)
