"""The `accuracy` section, which jobs and policies share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from precision_tuner.formats.documents import AnyCase, Section
from precision_tuner.formats.plan import Guard

EVERY_OUTPUT = "*"
Share = Annotated[float, Field(gt=0, le=1)]
Column = Annotated[
    Annotated[int, Field(ge=0)] | str, Field(union_mode="left_to_right")
]  # of the boxes, or another output's name
_SETTINGS = {"k": "topk_agreement", "psnr_peak": "psnr", "mask_threshold": "mask_iou", "function_sha256": "function"}


def _names_a_function(text: str) -> str:
    file, _, name = text.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"{text!r} names no function. Write it like checks.py:word_errors")
    return text


class BoxLimits(Section):
    matched: Share
    iou: Share = 0.9
    layout: Annotated[Literal["xyxy", "cxcywh"], AnyCase] = "xyxy"
    scores: Column | None = None
    labels: Column | None = None
    min_score: float = 0.25
    score_error: PositiveFloat = 0.05

    @property
    def other_outputs(self) -> list[str]:
        return [source for source in (self.scores, self.labels) if isinstance(source, str)]


class OutputLimits(Section):
    ignore: bool | None = None
    tensor_error: PositiveFloat | None = None
    row_error: PositiveFloat | None = None
    atol: NonNegativeFloat | None = None
    rtol: NonNegativeFloat | None = None
    cosine: Share | None = None
    pooled_cosine: Share | None = None
    last_token_cosine: Share | None = None
    top1_agreement: Share | None = None
    topk_agreement: Share | None = None
    k: Annotated[int, Field(ge=2)] | None = None
    token_agreement: Share | None = None
    kl_divergence: PositiveFloat | None = None
    psnr: PositiveFloat | None = None
    psnr_peak: PositiveFloat | None = None
    mask_iou: Share | None = None
    mask_threshold: float | None = None
    boxes: BoxLimits | None = None
    function: Annotated[str, AfterValidator(_names_a_function)] | None = None
    function_sha256: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "OutputLimits":
        for setting, metric in _SETTINGS.items():
            if getattr(self, setting) is not None and getattr(self, metric) is None:
                raise ValueError(f"{setting} only applies to {metric}. Add that, or remove it")
        if self.ignore and self.metrics:
            raise ValueError(f"an ignored output cannot also have {self.metrics[0]}. Remove one")
        return self

    @property
    def metrics(self) -> list[str]:
        return [key for key, value in self if value is not None and key != "ignore" and key not in _SETTINGS]

    @property
    def function_file(self) -> Path:
        return Path(str(self.function).rpartition(":")[0])

    @property
    def function_name(self) -> str:
        return str(self.function).rpartition(":")[2]


class RolloutLimits(Section):
    steps: Annotated[int, Field(ge=2, le=4096)] = 16
    token_agreement: Share = 1.0


Waivers = Annotated[
    tuple[Annotated[Guard, AnyCase], ...],
    BeforeValidator(lambda one: [one] if isinstance(one, str) else one, Guard | list[Guard]),
    AfterValidator(lambda names: tuple(sorted(set(names)))),
]


class Limits(Section):
    tensor_error: PositiveFloat = 0.01
    row_error: PositiveFloat = 0.15
    expect_nan: bool = False
    waive: Waivers = ()
    rollout: RolloutLimits | None = None
    outputs: dict[str, OutputLimits] = {}  # noqa: RUF012

    @property
    def with_functions(self) -> dict[str, OutputLimits]:
        return {name: own for name, own in self.outputs.items() if own.function}

    def of(self, output: str) -> OutputLimits:
        return self.outputs.get(output) or self.outputs.get(EVERY_OUTPUT) or OutputLimits()

    def with_outputs_changed(self, changes: dict[str, dict[str, Any]]) -> "Limits":
        changed = {name: self.of(name).model_copy(update=new) for name, new in changes.items()}
        return self.model_copy(update={"outputs": self.outputs | changed})
