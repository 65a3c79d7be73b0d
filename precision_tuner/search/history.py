"""What a search has tried so far."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from precision_tuner.formats.plan import Plan
from precision_tuner.search.configuration import Configuration
from precision_tuner.trials.trial import Trial

Results = Mapping[Configuration, Trial]


@dataclass(frozen=True)
class History:
    asked: Sequence[Configuration] = ()  # in order
    trials: Mapping[Plan, Trial] = field(default_factory=dict)  # also those that no configuration stands for
    under_way: Collection[Plan] = ()  # being built, or waiting to be timed
