"""The ready gate of each task: the metrics that it gives a model's outputs."""

from collections.abc import Callable
from typing import Any

from precision_tuner.formats.job import Job, TaskName
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.decoder import Decoder, is_logits
from precision_tuner.graph.model import Model
from precision_tuner.graph.outputs import output_traits
from precision_tuner.graph.pair import is_attention_map
from precision_tuner.system.errors import InputError

# A few samples say little about a task, so the values must stay roughly right as well.
BACKSTOP = 0.05
_BOX = 4
_MATCHED = 0.95
_LAYOUT_KEYS = {"layout", "scores", "labels", "classes", "transposed"}

Dims = tuple[int | None, ...]
Outputs = dict[str, dict[str, Any]]  # as a job writes them


def task_limits(job: Job, model: Model) -> Limits:
    """What lies under the limits that the job states."""
    fields: dict[str, Any] = {"transcripts": {}} if job.decoder or job.encoder or job.task == "speech" else {}
    if job.task is None:
        return Limits(**fields)
    if job.task == "generation":
        fields = {"transcripts": {"verbatim": True}} if fields else {"rollout": {}}
    maps = [name for name in model.outputs if is_attention_map(name)]
    outputs = {name: model.dims.get(name, ()) for name in model.outputs if name not in maps}
    find, needs = (_decoded, "a float output") if job.decoder or job.encoder else _TASKS[job.task]
    own_boxes = [own.boxes for own in job.accuracy.outputs.values() if own.boxes]
    if job.task == "detection" and any(boxes.model_fields_set & _LAYOUT_KEYS for boxes in own_boxes):
        chosen: Outputs = {}  # the job knows better than a guess
    elif not (chosen := find(model, outputs)):
        shapes = ", ".join(
            f"{name}: {'x'.join(str(size or '?') for size in dims) or '?'}" for name, dims in outputs.items()
        )
        raise InputError(
            f"--task {job.task} needs {needs}, and the model gives {shapes}. Choose another task, or name metrics for"
            " its outputs under accuracy.outputs."
        )
    for name, metrics in chosen.items():
        if model.is_float(name) and list(metrics) != ["boxes"]:
            chosen[name] = {"tensor_error": BACKSTOP} | metrics | job.accuracy.stated_errors
    return Limits.model_validate(fields | {"outputs": chosen | {name: {"ignore": True} for name in maps}})


def _floats(model: Model, outputs: dict[str, Dims]) -> dict[str, Dims]:
    return {name: dims for name, dims in outputs.items() if model.is_float(name)}


def _classification(model: Model, outputs: dict[str, Dims]) -> Outputs:
    scores = [name for name, dims in _floats(model, outputs).items() if len(dims) in (2, 3) and dims[-1] != 1]
    traits = output_traits(model)
    return {  # independent probabilities have no KL divergence
        name: {"top1_agreement": 0.99} | ({} if traits[name].holds_scores else {"kl_divergence": 0.01})
        for name in scores
    }


def _embedding(model: Model, outputs: dict[str, Dims]) -> Outputs:
    """Callers pool the tokens by their mean or by picking one, so both must hold."""
    metrics = {2: {"cosine": 0.999}, 3: {"pooled_cosine": 0.999, "cosine": 0.99}}
    return {
        name: metrics[len(dims)]
        for name, dims in _floats(model, outputs).items()
        if len(dims) in metrics and dims[-1] != 1
    }


def _retrieval(model: Model, outputs: dict[str, Dims]) -> Outputs:
    return {name: metrics | {"recall_at_k": 0.95} for name, metrics in _embedding(model, outputs).items()}


def _reranking(model: Model, outputs: dict[str, Dims]) -> Outputs:
    scores = [name for name, dims in _floats(model, outputs).items() if dims and dims[1:] in ((), (1,))]
    return {name: {"rank_correlation": 0.99} for name in scores}


def _speech(model: Model, outputs: dict[str, Dims]) -> Outputs:
    return {name: {} for name in _floats(model, outputs) if is_logits(name)}


def _decoded(model: Model, outputs: dict[str, Dims]) -> Outputs:
    return {name: {} for name in _floats(model, outputs)}


def _generation(model: Model, outputs: dict[str, Dims]) -> Outputs:
    return _decoded(model, outputs) | {Decoder.of(model).logits: {"kl_divergence": 0.01}}


def _detection(model: Model, outputs: dict[str, Dims]) -> Outputs:
    """DETR's and YOLO's heads, and the two usual forms of the boxes that survive suppression."""
    boxes: dict[str, Any] = {"matched": _MATCHED}
    if len(outputs) == 1:
        ((name, dims),) = outputs.items()
        if len(dims) > 1 and dims[-1] == _BOX + 2:
            return {name: {"boxes": boxes | {"scores": _BOX, "labels": _BOX + 1}}}
        if len(dims) == 3 and _BOX < (dims[1] or 0) < (dims[2] or 1 << 30):
            head = {"classes": _BOX, "transposed": True, "layout": "cxcywh"}
            return {name: {"boxes": boxes | head, "tensor_error": BACKSTOP}}
        return {}

    def named(*words: str) -> str | None:
        return next((name for name in outputs if any(word in name.lower() for word in words)), None)

    if (name := named("box") or "") not in outputs or outputs[name][-1:] != (_BOX,):
        return {}
    if logits := named("logit"):
        boxes |= {"classes": logits, "layout": "cxcywh"}
        if output_traits(model)[name].is_chosen:  # so its queries may come in another order
            return {name: {"boxes": boxes}}
        return {name: {"boxes": boxes, "tensor_error": BACKSTOP}, logits: {}}
    scores, labels = named("score"), named("label", "class")
    return {name: {"boxes": boxes | {"scores": scores, "labels": labels}}} if scores else {}


def _segmentation(model: Model, outputs: dict[str, Dims]) -> Outputs:
    found: Outputs = {}
    for name, dims in outputs.items():
        if len(dims) > 2:
            found[name] = {"mean_iou": 0.98}
            if model.is_float(name) and (len(dims) == 3 or dims[1] == 1):
                found[name]["mask_threshold"] = 0.5 if output_traits(model)[name].is_scores else 0
    return found


_VECTORS = "a float output of batch x width, or batch x tokens x width"
_TASKS: dict[TaskName, tuple[Callable[[Model, dict[str, Dims]], Outputs], str]] = {
    "classification": (_classification, "a float output with several classes along its last axis"),
    "embedding": (_embedding, _VECTORS),
    "retrieval": (_retrieval, _VECTORS),
    "reranking": (_reranking, "a float output with one score for each row"),
    "speech": (_speech, "an output called logits, or --decoder for an encoder"),
    "generation": (_generation, "an output called logits"),
    "detection": (_detection, "boxes in one of the forms that docs/tasks.md lists"),
    "segmentation": (_segmentation, "an output with a class or scores for each pixel"),
}
