"""The trials of one Optuna study, asked for, told and read as plain records."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution
from optuna.exceptions import UpdateFinishedTrialError
from optuna.samplers import BaseSampler
from optuna.storages import RDBStorage
from optuna.trial import FrozenTrial, TrialState

from precision_tuner.formats.precisions import PRECISIONS
from precision_tuner.trials.trial import Tried

_WORST_RATIO = 1e6
_FIRST_REUSABLE = "first_reusable_trial"
_Fields = dict[str, Any]
_LISTS = "list_parameters"  # which no distribution can hold
_STATES = {"failed": TrialState.FAIL, "pruned": TrialState.PRUNED}
_ENQUEUED = "fixed_params"
_FINISHED = "finished_search_"


@dataclass(frozen=True)
class Entry:
    id: int
    parameters: _Fields
    attributes: _Fields


@dataclass
class _ProposalSampler(BaseSampler):
    """Gives Optuna what the search proposed. That depends on every check of each trial, and not on its value alone."""

    parameters: _Fields

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return {}

    def sample_relative(self, study: optuna.Study, trial: FrozenTrial, search_space: Any) -> _Fields:
        return {}

    def sample_independent(self, study: optuna.Study, trial: FrozenTrial, name: str, distribution: Any) -> Any:
        return self.parameters[name]


class TrialStore:
    def __init__(self, storage: RDBStorage, name: str, identity: _Fields, *, fresh: bool) -> None:
        """With `fresh`, the trials so far stay in the study but are never read again."""
        self._storage = storage
        self._study = optuna.create_study(
            storage=storage, study_name=name, load_if_exists=True, sampler=_ProposalSampler({})
        )
        self._id = storage.get_study_id_from_name(name)
        self._id_of = partial(storage.get_trial_id_from_study_id_trial_number, self._id)
        known = self._study.user_attrs
        changes = identity | ({_FIRST_REUSABLE: storage.get_n_trials(self._id)} if fresh else {})
        for key, value in changes.items():
            if known.get(key) != value:
                self._study.set_user_attr(key, value)
        self._first: int = (known | changes).get(_FIRST_REUSABLE, 0)

    def entries(self) -> list[Entry]:
        trials = self._storage.get_all_trials(self._id, states=(TrialState.RUNNING, TrialState.COMPLETE))
        return [
            Entry(self._id_of(one.number), one.params | one.user_attrs.get(_LISTS, {}), one.user_attrs)
            for one in trials
            if one.number >= self._first
        ]

    def ask(self, parameters: _Fields, attributes: _Fields) -> int:
        """Start a trial of the search's proposal."""
        lists = {name: value for name, value in parameters.items() if isinstance(value, tuple)}
        self._study.sampler = _ProposalSampler(parameters)
        while True:
            trial = self._study.ask()
            entry = self._id_of(trial.number)
            if _ENQUEUED not in self._storage.get_trial_system_attrs(entry):
                break
            self.tell(entry, {"verdict": "enqueued trials are not built; give a policy to --from instead"}, "failed")
        for name, value in parameters.items():
            if isinstance(value, bool | str):
                trial.suggest_categorical(name, [False, True] if isinstance(value, bool) else PRECISIONS)
            elif name not in lists:
                trial.suggest_int(name, 0, max(1, value))
        self._annotate(entry, attributes | ({_LISTS: lists} if lists else {}))
        return entry

    def tell_accuracy(self, entry: int, attributes: _Fields, ratio: float) -> None:
        """The attributes are written in order. The trial goes on running until `tell`."""
        with suppress(UpdateFinishedTrialError):
            optuna.Trial(self._study, entry).set_constraint("accuracy", min(ratio, _WORST_RATIO) - 1)
            self._annotate(entry, attributes)

    def tell(self, entry: int, attributes: _Fields, outcome: float | Literal["failed", "pruned"]) -> None:
        with suppress(UpdateFinishedTrialError):  # another process on the same study was first
            self._annotate(entry, attributes)
            number = self._storage.get_trial_number_from_id(entry)
            if isinstance(outcome, str):
                self._study.tell(number, state=_STATES[outcome], skip_if_finished=True)
            else:
                self._study.tell(number, min(outcome, _WORST_RATIO), skip_if_finished=True)

    def _annotate(self, entry: int, attributes: _Fields) -> None:
        for key, attribute in _plain(attributes).items():
            self._storage.set_trial_user_attr(entry, key, attribute)

    def tried_by_finished(self, search: str) -> list[Tried] | None:
        tried = self._study.user_attrs.get(f"{_FINISHED}{search}_{self._first}")
        return tried and [(parameters, plan) for parameters, plan in tried]

    def finish(self, search: str, tried: list[Tried]) -> None:
        self._study.set_user_attr(f"{_FINISHED}{search}_{self._first}", tried)


def _plain(attributes: _Fields) -> _Fields:
    """Strict JSON, in which infinity and NaN are text."""
    return json.loads(json.dumps(attributes, default=float), parse_constant=lambda word: str(float(word)))
