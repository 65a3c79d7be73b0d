"""What the commands share."""

from collections.abc import Iterable
from typing import Annotated, Any

import typer

from precision_tuner.system.errors import InputError, printable

_JOINED = ("min_shapes", "opt_shapes", "max_shapes", "precisions", "gpus")
_ONLY_ONE = {
    "data": "--data is given twice. Give one folder that holds all the samples, or links to their folders.",
    "job": "--job is given twice. Run the command once for each job.",
    "engine": "--engine is given twice. Run the command once for each engine.",
    "start_from": "--from is given twice. Choose one policy to start from.",
    "defaults": "--defaults is given twice. Put the keys in one file.",
}


def option(metavar: str, text: str, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, show_default=False)


def job_options(context: typer.Context, *others: str) -> dict[str, Any]:
    """A command's arguments for its function, without those named in `others`. No repeated flag is dropped."""
    options = {name: value for name, value in context.params.items() if name not in others}
    for name in options.keys() & _JOINED:
        options[name] = ",".join(options[name]) if options[name] else None
    for name in options.keys() & _ONLY_ONE:
        if len(set(given := options[name] or [])) > 1:
            raise InputError(_ONLY_ONE[name])
        options[name] = given[0] if given else None
    if context.obj and not options.get("backend"):
        options["backend"] = context.obj
    return options | {"plugins": options["plugins"] or None}


def print_lines(lines: Iterable[str]) -> None:
    print(*map(printable, lines), sep="\n")


Source = Annotated[
    str | None,
    typer.Argument(metavar="[MODEL.onnx | JOB.yaml]", help="Default: tune.yaml, or the only .onnx file here."),
]
PolicyFile = Annotated[str, typer.Argument(metavar="POLICY.yaml")]
Data = Annotated[list[str] | None, option("PATH", "Samples, raw data or a .py loader. Default: made up, for a draft.")]
Preprocessor = Annotated[str | None, option("FOLDER", "For raw data, or hf://OWNER/REPO. Default: the model's.")]
Column = Annotated[str | None, option("NAME", "Where the text is, in a CSV or JSON Lines file.")]
Task = Annotated[
    str | None,
    option(
        "NAME",
        "Judge by classification, embedding, retrieval, reranking, speech, generation, detection or segmentation.",
    ),
]
Decoder = Annotated[str | None, option("MODEL.onnx", "This encoder's decoder, or its job. Their words are judged.")]
Encoder = Annotated[str | None, option("POLICY.yaml", "The tuned encoder that feeds this decoder.")]
OtherData = Annotated[list[str] | None, option("PATH", "The samples. Default: the job's, or else the policy's.")]
JobFile = Annotated[list[str] | None, option("JOB.yaml", "Take the data, limits, shapes and target from this job.")]
Atol = Annotated[list[str] | None, option("[OUTPUT:]X", "Absolute tolerance, as in Polygraphy.", "--atol", "--abs-tol")]
Rtol = Annotated[list[str] | None, option("[OUTPUT:]X", "Relative tolerance, as in Polygraphy.", "--rtol", "--rel-tol")]
BackendName = Annotated[str | None, option("NAME", "tensorrt (default with a GPU), onnxruntime or emulate.")]
MinShapes = Annotated[list[str] | None, option("SHAPES", "Like ids:1x16,mask:1x16. Default: the samples'.")]
OptShapes = Annotated[list[str] | None, option("SHAPES", "The usual shapes, which are timed.")]
MaxShapes = Annotated[list[str] | None, option("SHAPES", "The largest shapes that the engine takes.")]
Plugins = Annotated[list[str] | None, option("LIBRARY", "A TensorRT plugin library to load. May be repeated.")]
Rollout = Annotated[int | None, option("STEPS", "For a decoder: also decode so many tokens on its own KV cache.")]
Storage = Annotated[str | None, option("URL", "Keep trials here, such as postgresql://host/db. Default: the cache.")]
Fresh = Annotated[bool, typer.Option("--fresh", help="Reuse nothing from earlier runs.")]
Force = Annotated[bool, typer.Option("--force", help="Replace output files that this job did not write.")]
TargetLatency = Annotated[str | None, option("TIME", "Such as 5ms. The most accurate one within it wins.")]
Objective = Annotated[str | None, option("accurate|fastest|smallest", "Default: accurate with a target.")]
MaxMemory = Annotated[str | None, option("SIZE", "Such as 800MB, for the engine and its activations together.")]
Workspace = Annotated[str | None, option("SIZE", "The most scratch memory that one TensorRT layer may use.")]
Lowering = Annotated[str | None, option("NAME", "On TensorRT 10: typed-graph (default) or builder-constraints.")]
HalfIO = Annotated[
    bool | None, typer.Option("--half-io/--no-half-io", help="Take and give fp16 in place of fp32, where safe.")
]
DropIgnored = Annotated[
    bool | None, typer.Option("--drop-ignored/--keep-ignored", help="Leave out the outputs that the job ignores.")
]
Precisions = Annotated[list[str] | None, option("LIST", "Default: fp32,tf32,fp16,bf16. Also int8, fp8 and best.")]
Baselines = Annotated[bool | None, typer.Option("--baselines", help="Also build each precision plain, to compare.")]
TimeLimit = Annotated[str | None, option("TIME", "For one job, such as 20m. The best one found by then wins.")]
Workers = Annotated[int | None, option("N", "Parallel builds of one job. Default: as cores and memory allow.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
