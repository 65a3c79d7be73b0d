"""The `accuracy` section, which jobs and policies share."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, model_validator

from precision_tuner.formats.documents import AnyCase, Section
from precision_tuner.formats.plan import Guard

EVERY_OUTPUT = "*"
GENERAL_LIMITS = ("tensor_error", "row_error")
Share = Annotated[float, Field(gt=0, le=1)]
Loss = Annotated[float, Field(ge=0, lt=1)]
Scores = Annotated[dict[str, float], Field(min_length=1)]
Whole = Annotated[int, Field(ge=0)]
Column = Annotated[Whole | str, Field(union_mode="left_to_right")]  # of the boxes, or another output's name
_SETTINGS = {  # each with the metrics that it applies to
    "k": ("topk_agreement", "recall_at_k"),
    "psnr_peak": ("psnr",),
    "mask_threshold": ("mask_iou", "mean_iou"),
    "labels": ("accuracy_drop",),
    "at_least": ("function",),
    "at_most": ("function",),
    "function_sha256": ("function",),
}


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
    classes: Column | None = None  # a score for each class: another output, or this column and those after it
    transposed: bool = False  # the last axis counts the boxes
    min_score: float = 0.25
    score_error: PositiveFloat = 0.05

    @model_validator(mode="after")
    def _has_one_kind_of_score(self) -> "BoxLimits":
        if self.classes is not None and (self.scores, self.labels) != (None, None):
            raise ValueError("classes gives both the scores and the labels. Remove those, or it")
        return self

    @property
    def other_outputs(self) -> list[str]:
        return [source for source in (self.scores, self.labels, self.classes) if isinstance(source, str)]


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
    recall_at_k: Share | None = None
    k: Annotated[int, Field(ge=1)] | None = None
    rank_correlation: Share | None = None
    accuracy_drop: Loss | None = None
    labels: str | None = None
    token_agreement: Share | None = None
    kl_divergence: PositiveFloat | None = None
    psnr: PositiveFloat | None = None
    psnr_peak: PositiveFloat | None = None
    mask_iou: Share | None = None
    mean_iou: Share | None = None
    mask_threshold: float | None = None
    boxes: BoxLimits | None = None
    function: Annotated[str, AfterValidator(_names_a_function)] | None = None
    at_least: Scores | None = None
    at_most: Scores | None = None
    function_sha256: str | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> "OutputLimits":
        for setting, metrics in _SETTINGS.items():
            if getattr(self, setting) is not None and set(metrics).isdisjoint(self.metrics):
                raise ValueError(f"{setting} only applies to {' or '.join(metrics)}. Add that, or remove it")
        if self.ignore and self.metrics:
            raise ValueError(f"an ignored output cannot also have {self.metrics[0]}. Remove one")
        return self

    @property
    def metrics(self) -> list[str]:
        return [key for key, value in self if value is not None and key != "ignore" and key not in _SETTINGS]

    @property
    def names_scores(self) -> bool:
        """Then its function sees all samples at once."""
        return bool(self.at_least or self.at_most)

    @property
    def true_labels(self) -> str | None:
        """Their name among a sample's arrays."""
        return None if self.accuracy_drop is None else self.labels or "label"

    @property
    def function_file(self) -> Path:
        return Path(str(self.function).rpartition(":")[0])

    @property
    def function_name(self) -> str:
        return str(self.function).rpartition(":")[2]


class RolloutLimits(Section):
    steps: Annotated[int, Field(ge=2, le=4096)] = 16
    token_agreement: Share = 1.0


class TranscriptLimits(Section):
    word_error_rate: Loss = 0.01
    verbatim: bool = False  # whether case and punctuation count
    max_tokens: Annotated[int, Field(ge=2, le=4096)] = 128
    prompt: Annotated[list[Whole], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _leaves_a_choice(self) -> "TranscriptLimits":
        if len(self.prompt or ()) >= self.max_tokens:
            raise ValueError("the prompt leaves the decoder no token to choose. Raise max_tokens")
        return self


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
    transcripts: TranscriptLimits | None = None
    outputs: dict[str, OutputLimits] = {}  # noqa: RUF012

    @property
    def stated_errors(self) -> dict[str, float]:
        """The general limits that were stated, even if they equal the defaults."""
        return {key: getattr(self, key) for key in GENERAL_LIMITS if key in self.model_fields_set}

    @property
    def with_functions(self) -> dict[str, OutputLimits]:
        return {name: own for name, own in self.outputs.items() if own.function}

    @property
    def true_labels(self) -> set[str]:
        return {name for own in self.outputs.values() if (name := own.true_labels)}

    def of(self, output: str) -> OutputLimits:
        return self.outputs.get(output) or self.outputs.get(EVERY_OUTPUT) or OutputLimits()

    def with_outputs_changed(self, changes: dict[str, dict[str, Any]]) -> "Limits":
        changed = {name: self.of(name).model_copy(update=new) for name, new in changes.items()}
        return self.model_copy(update={"outputs": self.outputs | changed})
