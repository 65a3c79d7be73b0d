"""The trials of one Optuna study, as plain records."""

import json
from dataclasses import dataclass
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.storages import RDBStorage
from optuna.trial import TrialState

from precision_tuner.formats.precisions import PRECISIONS
from precision_tuner.trials.trial import Tried

_WORST_RATIO = 1e6
_FIRST_REUSABLE = "first_reusable_trial"
_Fields = dict[str, Any]
_LISTS = "list_parameters"  # which no distribution can hold
_FINISHED = "finished_search_"


@dataclass(frozen=True)
class Entry:
    id: int
    parameters: _Fields
    attributes: _Fields


class TrialStore:
    def __init__(self, storage: RDBStorage, name: str, identity: _Fields, *, fresh: bool) -> None:
        """With `fresh`, the trials so far stay in the study but are never read again."""
        self._storage = storage
        self._study = optuna.create_study(
            storage=storage, study_name=name, load_if_exists=True, sampler=optuna.samplers.RandomSampler()
        )
        self._id = storage.get_study_id_from_name(name)
        known = self._study.user_attrs
        changes = identity | ({_FIRST_REUSABLE: storage.get_n_trials(self._id)} if fresh else {})
        for key, value in changes.items():
            if known.get(key) != value:
                self._study.set_user_attr(key, value)
        self._first: int = (known | changes).get(_FIRST_REUSABLE, 0)

    def entries(self) -> list[Entry]:
        trials = self._storage.get_all_trials(self._id, states=(TrialState.RUNNING, TrialState.COMPLETE))
        id_of = partial(self._storage.get_trial_id_from_study_id_trial_number, self._id)
        return [
            Entry(id_of(one.number), one.params | one.user_attrs.get(_LISTS, {}), one.user_attrs)
            for one in trials
            if one.number >= self._first
        ]

    def add(self, parameters: _Fields, attributes: _Fields, ratio: float | None, value: float | None) -> int:
        """In one transaction. Without a `ratio` it has failed, and without a `value` it waits for `complete`."""
        state = TrialState.FAIL if ratio is None else TrialState.RUNNING if value is None else TrialState.COMPLETE
        lists = {name: value for name, value in parameters.items() if isinstance(value, tuple)}
        parameters = {name: value for name, value in parameters.items() if name not in lists}
        trial = optuna.trial.create_trial(
            state=state,
            value=None if value is None else min(value, _WORST_RATIO),
            params=parameters,
            distributions={name: _distribution(value) for name, value in parameters.items()},
            user_attrs=_plain(attributes | {_LISTS: lists}),
            constraints=None if ratio is None else {"accuracy": min(ratio, _WORST_RATIO) - 1},
        )
        return self._storage.create_new_trial(self._id, trial)

    def complete(self, entry: int, attributes: _Fields, value: float) -> None:
        try:
            for key, attribute in _plain(attributes).items():
                self._storage.set_trial_user_attr(entry, key, attribute)
            self._storage.set_trial_state_values(entry, TrialState.COMPLETE, [value])
        except UpdateFinishedTrialError:
            return  # another process on the same study was first

    def tried_by_finished(self, search: str) -> list[Tried] | None:
        tried = self._study.user_attrs.get(f"{_FINISHED}{search}_{self._first}")
        return tried and [(parameters, plan) for parameters, plan in tried]

    def finish(self, search: str, tried: list[Tried]) -> None:
        self._study.set_user_attr(f"{_FINISHED}{search}_{self._first}", tried)


def _distribution(value: object) -> BaseDistribution:
    if isinstance(value, bool):
        return CategoricalDistribution([False, True])
    return IntDistribution(0, max(1, value)) if isinstance(value, int) else CategoricalDistribution(PRECISIONS)


def _plain(attributes: _Fields) -> _Fields:
    """Strict JSON, in which infinity and NaN are text."""
    return json.loads(json.dumps(attributes, default=float), parse_constant=lambda word: str(float(word)))
