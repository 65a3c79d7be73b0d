"""Greedy decoding on an engine's own KV cache, against the reference's tokens."""

from dataclasses import dataclass, replace

import numpy as np

from precision_tuner.accuracy.checks import NEAR_TIES, Check
from precision_tuner.accuracy.decisions import Ranking
from precision_tuner.formats.limits import Limits
from precision_tuner.graph.decoder import Decoder
from precision_tuner.graph.model import Array, Run, Tensors
from precision_tuner.samples.shapes import format_shape
from precision_tuner.system.errors import InputError, summary

ROLLOUT_TIES = f"{NEAR_TIES}_in_rollout"
WORD_ERRORS, LATER_STEPS = "word_error_rate", "finite_in_later_steps"
ROLLOUT_RULES = ("rollout_mismatch", ROLLOUT_TIES, WORD_ERRORS, LATER_STEPS)  # those that take many steps


@dataclass(frozen=True)
class Rollout:
    logits: Array  # by step, row and token
    steps: list[Tensors]  # stand-ins with the shapes of each step's inputs


def roll_out(decoder: Decoder, run: Run, inputs: Tensors, count: int, name: str) -> tuple[Rollout, Tensors]:
    """With the inputs of its last step."""
    logits, steps = [], []
    for step in range(count):
        for key, array in inputs.items():
            if not decoder.inputs[key].accepts(array.shape):
                raise InputError(
                    f"Step {step + 1} of the rollout needs {key!r} as {format_shape(array.shape)}, but the model takes"
                    f" {format_shape(decoder.inputs[key].dims)}. Export it with dynamic lengths, or remove the rollout."
                )
        try:
            results = run(inputs)
        except Exception as error:
            raise InputError(
                f"The model fails in fp32 at step {step + 1} of the rollout from {name}: {summary(error)} Use shorter"
                " samples, or lower accuracy.rollout.steps or accuracy.transcripts.max_tokens."
            ) from error
        logits.append(decoder.last_logits(results).copy())
        steps.append({key: _stand_in(array) for key, array in inputs.items()})
        if step + 1 < count:
            inputs = decoder.next_inputs(inputs, results, logits[-1].argmax(-1))
    return Rollout(np.stack(logits), steps), inputs


def _stand_in(array: Array) -> Array:
    return array if array.ndim < 2 else np.broadcast_to(np.zeros((), array.dtype), array.shape)


def check_rollout(decoder: Decoder, run: Run, inputs: Tensors, expected: Array, limits: Limits) -> list[Check]:
    """After a wrong token it goes on with the right one, so that the later steps stay comparable."""
    assert limits.rollout is not None
    tokens, picked = expected.argmax(-1), np.full(expected.shape[:-1], -1)
    for step, right in enumerate(tokens):
        if not (results := run(inputs)):
            break
        logits = decoder.last_logits(results)
        picked[step] = np.where(np.isfinite(logits.max(-1)), logits.argmax(-1), -1)
        inputs = decoder.next_inputs(inputs, results, right)
    ranking, scores = Ranking("logits", -1, True, True), {"logits": expected}
    near_ties = ranking.excused(scores, tokens, picked, limits.tensor_error)
    cap = Check.near_ties(decoder.logits, near_ties & ranking.flips(scores, tokens, picked))
    agreement = Check.share(decoder.logits, "rollout", (picked == tokens) | near_ties, limits.rollout.token_agreement)
    return [agreement, replace(cap, rule=ROLLOUT_TIES)]
