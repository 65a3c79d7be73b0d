"""What the commands share."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from precision_tuner.errors import printable

HELP = {"help_option_names": ["-h", "--help"]}


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def print_lines(lines: Iterable[str]) -> None:
    print(*map(printable, lines), sep="\n")


Source = Annotated[
    str | None,
    typer.Argument(metavar="[MODEL.onnx | JOB.yaml]", help="Default: tune.yaml, or the only .onnx file here."),
]
PolicyFile = Annotated[str, typer.Argument(metavar="POLICY.yaml")]
Data = Annotated[str | None, option("PATH", "A folder of .npz samples. Without it, inputs are made up.")]
OtherData = Annotated[str | None, option("PATH", "The samples. Default: the job's, or else the policy's.")]
JobFile = Annotated[str | None, option("JOB.yaml", "Take the data, limits, shapes and target from this job.")]
Atol = Annotated[list[str] | None, option("[OUTPUT:]X", "Absolute tolerance, as in Polygraphy.", "--atol", "--abs-tol")]
Rtol = Annotated[list[str] | None, option("[OUTPUT:]X", "Relative tolerance, as in Polygraphy.", "--rtol", "--rel-tol")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
