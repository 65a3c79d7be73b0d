"""Arguments of `tune`."""

from typing import Annotated, Any

import typer

import precision_tuner

tune_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"precision-tuner {precision_tuner.__version__}")
        raise typer.Exit


@tune_app.command(
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="`tune export POLICY.yaml` writes the typed ONNX model. Exit codes: 0 done, 1 no candidate meets the goals,"
    " 2 bad input, 3 this machine cannot do it.",
)
def tune(
    context: typer.Context,
    source: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL.onnx | JOB.yaml]", help="Default: tune.yaml, or the only .onnx file here."),
    ] = None,
    data: Annotated[str | None, _option("PATH", "A folder of .npz samples. Without it, inputs are made up.")] = None,
    target_latency: Annotated[str | None, _option("TIME", "Such as 5ms. The most accurate one within it wins.")] = None,
    objective: Annotated[str | None, _option("accurate|fastest", "Default: accurate with a target.")] = None,
    precisions: Annotated[str | None, _option("LIST", "Default: fp32,tf32,fp16,bf16. `best` adds INT8.")] = None,
    backend: Annotated[str | None, _option("NAME", "tensorrt (default with a GPU), onnxruntime or emulate.")] = None,
    min_shapes: Annotated[
        list[str] | None, _option("SHAPES", "Like ids:1x16,mask:1x16. Default: the samples'.")
    ] = None,
    opt_shapes: Annotated[list[str] | None, _option("SHAPES", "The shapes that are timed.")] = None,
    max_shapes: Annotated[list[str] | None, _option("SHAPES", "The largest shapes that the engine takes.")] = None,
    time_limit: Annotated[str | None, _option("TIME", "Such as 20m. The best one found by then wins.")] = None,
    workers: Annotated[int | None, _option("N", "Parallel builds. Default: as cores and memory allow.")] = None,
    output: Annotated[str | None, _option("POLICY.yaml", "Default: NAME.policy.yaml.", "--output", "-o")] = None,
    force: Annotated[bool, typer.Option("--force", help="Let a draft replace a verified policy.")] = False,
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Find the per-layer precision policy that makes an ONNX model fast on TensorRT and keeps its fp32 answers."""
    from precision_tuner.report.console import live_progress, print_result
    from precision_tuner.tuning import Interrupted

    options = {name: value for name, value in context.params.items() if name != "version"}
    for name in ("min_shapes", "opt_shapes", "max_shapes"):
        options[name] = ",".join(options[name] or []) or None  # the flag may be repeated
    try:
        with live_progress() as progress:
            result = precision_tuner.tune(progress=progress, **options)
    except Interrupted as interrupt:
        print_result(interrupt.result)
        raise
    print_result(result)
    raise typer.Exit(0 if result.policy else 1)
