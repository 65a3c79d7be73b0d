"""Ask the engine itself where its error arises, as the search does."""

from dataclasses import replace

from precision_tuner.accuracy.cases import Case, Reference
from precision_tuner.accuracy.checks import Check
from precision_tuner.analysis.blame import assign_blame, is_like_the_untapped
from precision_tuner.analysis.segments import find_segments
from precision_tuner.analysis.sensitivity import Culprit, Sensitivity
from precision_tuner.trials.evaluator import Evaluator
from precision_tuner.trials.trial import Candidate


def measured_culprit(
    evaluator: Evaluator, reference: Reference, sensitivity: Sensitivity, case: Case, seen: Check
) -> Culprit | None:
    """The worst, for an engine of the sensitivity's plan that gave `seen`. None where taps cannot tell."""
    plan, findings = sensitivity.plan, sensitivity.findings
    segments = find_segments(findings.model, findings.regions)
    if len(segments) == 1 or reference.plugin_free or evaluator.clock.expired:
        return None
    evaluator.submit(Candidate(plan.default, plan).with_taps(segments, [case]), replace(reference, cases=[case]))
    (tapped,) = evaluator.collect(None)
    if tapped.failure or not is_like_the_untapped(tapped.ratio(), seen.ratio):
        return None
    blame = assign_blame(sensitivity, plan.pinned, segments, tapped.segment_errors, tapped.ratio())
    return max(blame.ranking, key=lambda culprit: culprit.share, default=None)
