"""Split labelled data into folds. Within a fold, each base classifier is fitted once and shared by all models."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple, Self

import joblib
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, StratifiedGroupKFold, StratifiedKFold

from consilience import __version__
from consilience.core.aliases import RowValues
from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.core.wording import listing
from consilience.models.bayes import BayesFusion
from consilience.models.data.hierarchy import Hierarchy
from consilience.models.data.inputs import read_sources, table
from consilience.models.data.training import Training, shares_of
from consilience.models.fusion import Fusion
from consilience.models.resolution import resolve
from consilience.models.sources.base import Source
from consilience.models.sources.features import Features
from consilience.models.sources.problem import Problem
from consilience.models.sources.scores import Scores

Inputs = dict[str, Any]


class Prediction(NamedTuple):
    """A model's output on some rows. `order` ranks each row's class indices, the most probable first."""

    probability: Floats
    order: Integers
    log_likelihood: Any = np.nan

    @classmethod
    def of(cls, probability: Floats) -> Self:
        return cls(probability, np.argsort(-probability, axis=1, kind="stable"))


@dataclass(frozen=True)
class Study:
    """The labelled rows of a data set, indexed by position.

    `truth` has each row's index in `classes`, and `labelled` marks these rows among all the rows that were given.
    """

    X: Inputs
    truth: Integers
    groups: Integers | None
    classes: Array
    sources: Mapping[str, Source]
    labelled: Booleans
    hierarchy: Hierarchy | None

    @classmethod
    def of(cls, X: Any, y: Any, groups: Any, sources: Mapping[str, Source] | None, classes: Any = None) -> Self:
        problem = resolve(X, y, sources, groups=groups, classes=classes)
        training, known = problem.training, problem.training.labels >= 0
        if len(np.unique(training.labels[known])) < 2:
            raise ValueError("An experiment needs labels of at least two classes.")
        if not known.all():
            finest = " at the finest level" if training.hierarchy else ""
            warnings.warn(f"{(~known).sum()} rows have no label{finest}, and are left out.", stacklevel=3)
        inputs = take(inputs_of(problem), np.flatnonzero(known))
        groups = None if training.groups is None else training.groups[known]
        return cls(inputs, training.labels[known], groups, training.classes, problem.sources, known, training.hierarchy)

    def rows(self, rows: Integers) -> Inputs:
        return take(self.X, rows)

    def folds(self, count: int, seed: int) -> Iterator["Fold"]:
        """Split the rows, stratifying by class where the class sizes allow, and keeping each group in one fold."""
        units = len(self.truth) if self.groups is None else len(np.unique(self.groups))
        if not 2 <= count <= units:
            noun = "rows" if self.groups is None else "groups"
            raise ValueError(f"Cannot make {count} folds of {units} {noun}. Ask for 2 to {units}.")
        plain, stratified = (KFold, StratifiedKFold) if self.groups is None else (GroupKFold, StratifiedGroupKFold)
        splitter = stratified if np.bincount(self.truth).max() >= count else plain
        with warnings.catch_warnings():
            # `notes` reports the classes that have fewer rows than there are folds.
            warnings.filterwarnings("ignore", "The least populated class")
            splits = list(splitter(count, shuffle=True, random_state=seed).split(self.truth, self.truth, self.groups))
        if not all(len(test) for _, test in splits):
            splits = list(plain(count, shuffle=True, random_state=seed).split(self.truth, self.truth, self.groups))
        return (Fold(self, train, test, seed) for train, test in splits)

    def notes(self, folds: int, seed: int, **settings: Any) -> dict[str, Any]:
        """Return the attributes that record how a result was made, and warn of classes with fewer rows than folds."""
        rare = self.classes[np.bincount(self.truth, minlength=len(self.classes)) < folds].tolist()
        if rare:
            warnings.warn(f"These classes have fewer rows than the {folds} folds: {listing(rare)}.", stacklevel=3)
        versions = {name: version(name) for name in ("numpy", "numba", "pgmpy", "scikit-learn", "scipy")}
        return {
            "seed": seed,
            "folds": folds,
            "rows": len(self.truth),
            "grouped": self.groups is not None,
            "rare_classes": rare,
            "sources": {name: repr(source) for name, source in self.sources.items()},
            "versions": {"consilience": __version__, **versions},
            **settings,
        }


def inputs_of(problem: Problem) -> Inputs:
    """Return each source's readings without an index, in a form that a fusion parses to the same values."""
    return {
        name: pd.DataFrame(readings.values, columns=readings.fields) if readings.fields else readings.values
        for name, readings in problem.readings.items()
    }


def row_ids(ids: "RowValues | None", batch: Batch) -> pd.Index:
    """Return the names under which a report lists the rows: the `ids`, or else the index of the input."""
    index = batch.index if ids is None else pd.Index(ids)
    if len(index) != batch.rows:
        raise ValueError(f"ids has {len(index)} rows, but X has {batch.rows}. Give one for each row.")
    return index


def training_groups(groups: Integers | None, train: Integers, fewest: int = 2) -> Integers | None:
    """Return the groups of the training rows, or None if there are too few for the fit's own cross-validation."""
    return groups[train] if groups is not None and len(np.unique(groups[train])) >= fewest else None


def take(X: Inputs, rows: Integers) -> Inputs:
    return {n: v.iloc[rows].reset_index(drop=True) if isinstance(v, pd.DataFrame) else v[rows] for n, v in X.items()}


def replaced(X: Inputs, failed: Mapping[str, Booleans], others: Mapping[str, Any] | None) -> Inputs:
    """Return X with each source's `failed` rows replaced by the values in `others`, or by NaN if that is None."""
    corrupted = dict(X)
    for name in failed.keys() & X.keys():
        own, other = np.asarray(X[name]), np.asarray(np.nan if others is None else others[name])
        if own.dtype.kind not in "fiu" or other.dtype.kind not in "fiu":
            own, other = own.astype(object), other.astype(object)
        values = np.where(failed[name].reshape(-1, *[1] * (own.ndim - 1)), other, own)
        corrupted[name] = pd.DataFrame(values, columns=X[name].columns) if isinstance(X[name], pd.DataFrame) else values
    return corrupted


def _gives_numbers(source: Source) -> bool:
    """Tell whether a fusion's terms may read this source's raw columns. A user's own classifier hides them."""
    return isinstance(source, Features) and source.estimator is None and not source.recognises


class Fold:
    """One split of a study into training and test rows."""

    def __init__(self, study: Study, train: Integers, test: Integers, seed: int) -> None:
        self.study, self.train, self.test, self.seed, self.truth = study, train, test, seed, study.truth[test]
        self._groups = training_groups(study.groups, train)
        self._reports: dict[tuple[str, str], tuple[Array, Array]] = {}

    def fit(self, model: Any, *, share_all: bool = False) -> tuple[Any, Inputs]:
        """Fit a clone of a model, and return it with the test rows in the form that it takes.

        A source that wraps a classifier is replaced by that classifier's scores, which all models share. The exception,
        unless `share_all`, is a source whose raw columns the fusion's terms may read, as they would in an ordinary
        `fit`.
        """
        study, model = self.study, clone(model)
        train, test, y = study.rows(self.train), study.rows(self.test), study.classes[study.truth[self.train]]
        if not isinstance(model, Fusion):
            return model.fit(table(train), y), test
        sources = dict(model.sources or study.sources)
        shared = [name for name, source in sources.items() if source.needs_labels and source.states_ is None]
        if not share_all and model._settings(list(sources), self.seed).joint:
            shared = [name for name in shared if not _gives_numbers(sources[name])]
        for name in shared:
            train[name], test[name] = self._scores(name, sources[name])
        model.set_params(sources=sources | dict.fromkeys(shared, Scores("likelihood")))
        with warnings.catch_warnings():
            for name in shared:
                # These scores are out of fold, so perfect accuracy is no sign of a leak.
                warnings.filterwarnings("ignore", f"Source {re.escape(repr(name))} is right on every")
            # Passing the classes keeps a rare class that has no training row in this fold.
            classes = study.hierarchy or study.classes
            model.partial_fit({name: train[name] for name in sources}, y, classes, groups=self._groups)
        return model, {name: test[name] for name in sources}

    def answer(self, model: Any, X: Inputs) -> Prediction:
        """Predict the test rows `X` with a model that `fit` returned."""
        classes = pd.Index(self.study.classes)
        if not isinstance(model, Fusion):
            probability = np.zeros((len(self.test), len(classes)))
            probability[:, classes.get_indexer(model.classes_)] = model.predict_proba(table(X))
            return Prediction.of(probability)
        with model.model_.read(X) as batch:
            return Prediction(*model._engine.ranked(batch, len(classes)))

    def answer_without(self, model: Fusion, X: Inputs, sources: Collection[str]) -> Prediction:
        """Predict the test rows `X` with some `sources` missing in all of them."""
        return self.answer(model, replaced(X, dict.fromkeys(sources, np.ones(len(self.test), dtype=bool)), None))

    @staticmethod
    def with_likelihood(answer: Prediction, model: Any, X: Inputs) -> Prediction:
        """Add the log likelihood of each row's reports, which only a `BayesFusion` has."""
        if not isinstance(model, BayesFusion):
            return answer
        return answer._replace(log_likelihood=model.infer(model.model_.read(X))["log_likelihood"].to_numpy())

    def _scores(self, name: str, source: Source) -> tuple[Array, Array]:
        """Return a classifier's likelihoods for the training rows (out of fold) and for the test rows."""
        key, study = (name, joblib.hash(source)), self.study
        if key not in self._reports:
            labels, source = study.truth[self.train], clone(source)
            shares = shares_of(np.bincount(labels, minlength=len(study.classes)).astype(float), shrink=True)
            training = Training(
                classes=study.classes,
                labels=labels,
                weights=np.ones(len(labels)),
                groups=self._groups,
                seed=self.seed,
                class_shares=shares,
            )
            train, test = (read_sources(take({name: study.X[name]}, rows)) for rows in (self.train, self.test))
            self._reports[key] = source.fit_report(train.readings(name), training), source.report(test.readings(name))
            train.ledger.warn()
        return self._reports[key]
