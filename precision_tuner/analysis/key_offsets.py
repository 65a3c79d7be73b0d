"""Which attention layers have large scores only because their keys share an offset."""

from collections.abc import Collection

from precision_tuner.analysis.ranges import Ranges
from precision_tuner.graph.model import Model
from precision_tuner.rewrites.centred_keys import key_paths

_LARGE_SCORE = 256  # from here, fp16 rounding changes an attention weight by up to 13%
_WORTH_CENTRING = 2  # the least factor by which the scores must shrink


def with_large_scores(model: Model, ranges: Ranges) -> list[str]:
    """The key projections. A scale makes scores smaller and a mask larger, so their smallest form counts."""
    paths = key_paths(model).items()
    return [name for name, path in paths if min(ranges.peak.get(one, 0) for one in path.scores) > _LARGE_SCORE]


def helped_by_centring(model: Model, projections: Collection[str], ranges: Ranges, centred: Ranges) -> list[str]:
    scores = {name: key_paths(model)[name].scores[0] for name in projections}
    return [name for name, one in scores.items() if _WORTH_CENTRING * centred.peak[one] <= ranges.peak[one]]


def with_centred(model: Model, projections: Collection[str], ranges: Ranges, centred: Ranges) -> Ranges:
    """`ranges`, but for the keys and scores of these projections."""
    paths = map(key_paths(model).__getitem__, projections)
    changed = centred.only({tensor for path in paths for tensor in [*path.keys, *path.scores]}.__contains__)
    return Ranges(ranges.peak | changed.peak, ranges.least, ranges.shapes, ranges.loud | changed.loud)
