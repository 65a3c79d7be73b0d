"""Notice an engine that is much slower than its pins explain, and say why."""

from precision_tuner.formats.plan import Plan
from precision_tuner.search.choice import REBUILD_NOISE, Goal
from precision_tuner.search.configuration import Configuration, Results
from precision_tuner.search.forecast import Forecast
from precision_tuner.search.space import Space
from precision_tuner.trials.trial import Trial

_CLIFF = 1.2
_SAME_ENGINE = 1.1
_TOO_EXACT = 0.75  # of the error that is emulated with fp16 sums. A transformer in TF32 has about a third.
_TOO_SLOW = "it is much slower than its pins explain"


def may_lose_fusions(space: Space, plan: Plan) -> bool:
    """Whether it has pins that a builder cannot fold away. Only a wide engine can show what they cost."""
    return plan.is_half and bool(plan.pinned - space.findings.regions.invariant)


def needs_a_wide_rival(space: Space, config: Configuration | None, trial: Trial) -> bool:
    """Whether it may be no faster than fp32 or TF32, since its pins cost fusions or the builder fell back."""
    if trial.layers and trial.layers.is_held_to_half:
        return bool(trial.candidate.pinned_products or trial.plan.pinned & space.findings.regions.attention_nodes)
    if may_lose_fusions(space, trial.plan):
        return True
    if not (config and trial.plan.is_half and trial.shows_no_half and space.habits.is_weakly_typed):
        return False
    emulated = space.sensitivity(config)
    return trial.ratio() < emulated.ratio * (_TOO_EXACT if emulated.drifts else 1)


def fell_back(trial: Trial, results: Results, goal: Goal) -> bool:
    """Whether a weakly typed builder left a half-precision engine in fp32."""
    full = results.get(Configuration("tf32" if trial.plan.uses_tf32 else "fp32"))
    if not trial.plan.is_half or trial.latency is None or (trial.layers and trial.layers.is_held_to_half):
        return False
    if full is None or full.failure:
        plain = results.get(Configuration(trial.plan.default))
        return trial.shows_no_half and bool(plain and plain.layers and plain.layers.reduced)
    should_be_faster = trial.candidate.work * _SAME_ENGINE < full.candidate.work
    is_as_slow = goal.cost(trial) * _SAME_ENGINE >= goal.cost(full)
    # One fused layer with fp32 ends shows no half precision either, so the error must agree.
    is_as_exact = trial.ratio() <= full.ratio() * (REBUILD_NOISE if trial.shows_no_half else _SAME_ENGINE)
    return should_be_faster and is_as_slow and is_as_exact


def cliff(config: Configuration, results: Results, goal: Goal, forecast: Forecast) -> str | None:
    """What the pins of a tried configuration cost beyond their own work, if much."""
    trial, plain = results[config], results.get(Configuration(config.base))
    if not config.guarded or config.byte_type or config.taps or trial.latency is None or not trial.plan.pinned:
        return None
    if fell_back(trial, results, goal):
        return "its pins sent a whole fused region back to fp32"
    tf32 = [full for other, full in results.items() if other == Configuration("tf32") and full.latency]
    if plain is None or plain.latency is None:
        is_behind = any(trial.candidate.work < one.candidate.work and goal.cost(trial) > goal.cost(one) for one in tf32)
        return _TOO_SLOW if is_behind else None
    if goal.cost(trial) <= _CLIFF * forecast.interpolated(trial.candidate.work, [plain, *tf32]):
        return None
    if trial.layers and plain.layers and trial.layers.total > plain.layers.total:
        return f"its pins cost a fusion ({trial.layers.total} engine layers against {plain.layers.total})"
    return _TOO_SLOW
