"""What every fusion shares: its sources, its input, and scikit-learn's conventions."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import check_random_state

from consilience.core.batch import Batch
from consilience.core.numerics import Array, Floats
from consilience.core.wording import listing, show
from consilience.models.classes import agreed_labels, find_classes, scored_counts
from consilience.models.inputs import all_readings, read_sources
from consilience.models.result import labels_variable
from consilience.models.sources.base import Source
from consilience.models.sources.kinds import infer_kind
from consilience.models.training import (
    Training,
    encode_labels,
    given_classes,
    mix_of,
    read_classes,
    read_groups,
    read_labels,
    read_weights,
)

# The dimensions of results, which a variable named after a source would clash with.
_RESERVED = ("label", "sample")


class Fusion(ClassifierMixin, BaseEstimator, ABC):
    """A classifier over named sources. An engine adds how their reports are combined."""

    sources: Mapping[str, Source] | None
    random_state: Any

    @abstractmethod
    def _probabilities(self, batch: Batch) -> Floats:
        """Return the fused (rows, classes) probabilities."""

    def predict_proba(self, X: Any) -> Floats:
        """Return the probability of each of `classes_` in each row."""
        return self._probabilities(self._read(X))

    def predict(self, X: Any) -> Array:
        """Return the most probable class of each row."""
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled rows. As in `fit`, a labelled `y` is aligned by index."""
        batch = self._read(X)
        labels = read_labels(y, batch)
        known = labels.present()
        right = self.classes_[self._probabilities(batch).argmax(axis=1)[known]].astype(object) == labels.values[known]
        return float(np.average(right, weights=read_weights(sample_weight, batch)[known]))

    def top(self, X: Any, n: int = 5) -> xr.Dataset:
        """Return the `n` most probable classes: `label` and `probability`, over `sample` and `rank` (from 1)."""
        if not (isinstance(n, Integral) and n >= 1):
            raise ValueError(f"n is {show(n)}. Give the number of classes to list, at least 1.")
        batch = self._read(X)
        probability = self._probabilities(batch)
        order = np.argsort(-probability, axis=1, kind="stable")[:, :n]
        variables = {
            "label": labels_variable(("sample", "rank"), self.classes_[order]),
            "probability": (("sample", "rank"), np.take_along_axis(probability, order, axis=1)),
        }
        return xr.Dataset(variables, {"rank": 1 + np.arange(order.shape[1])}).assign_coords(batch.coordinate())

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """As in a Pipeline, a source is a parameter under its name, and its settings are `name__setting`."""
        params = super().get_params(deep=deep)
        if deep and isinstance(self.sources, Mapping):
            for name, source in self.sources.items():
                if isinstance(source, Source) and name not in params:
                    params[name] = source
                    params.update({f"{name}__{key}": value for key, value in source.get_params().items()})
        return params

    def set_params(self, **params: Any) -> Self:
        self.sources = params.pop("sources", self.sources)
        if isinstance(self.sources, Mapping):
            own = super().get_params(deep=False)
            if replaced := {name: params.pop(name) for name in self.sources if name in params and name not in own}:
                self.sources = {**self.sources, **replaced}
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _require_fitted(self) -> None:
        if "sources_" not in vars(self):
            raise NotFittedError(f"This {type(self).__name__} is not fitted yet. Call fit(X, y) first.")

    def _read(self, X: Any) -> Batch:
        self._require_fitted()
        return read_sources(X, list(self.sources_), type(self).__name__)

    def _fit_sources(
        self, X: Any, y: Any, groups: Any, sample_weight: Any, *, classes: Any = None, steady: bool
    ) -> tuple[Batch, Training, dict[str, Source], dict[str, Array]]:
        """Fit copies of the sources, and return them with their held-out reports on the training rows."""
        declared = self._declared()
        batch = read_sources(X, None if declared is None else list(declared), type(self).__name__)
        names = list(map(str, batch.columns) if declared is None else declared)
        for name in set(names).intersection(_RESERVED):
            raise ValueError(
                f"No source can be called {show(name)}. If it is the target, drop it from X; else rename it."
            )
        labels, readings = read_labels(y, batch), all_readings(batch, names)
        shown = read_classes(labels) if classes is None else read_classes(given_classes(classes))
        sources = {name: clone(declared[name]) if declared else infer_kind(readings[name], shown) for name in names}
        classes = find_classes(shown, labels, sources, readings, complete=classes is not None)
        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        codes, weights = encode_labels(labels, classes), read_weights(sample_weight, batch)
        counts = np.bincount(codes[codes >= 0], weights[codes >= 0], len(classes)).astype(float)
        if (codes < 0).any():
            counts += scored_counts(sources, readings, classes, weights * (codes < 0))
        training = Training(classes, codes, weights, read_groups(groups, batch), seed, mix_of(counts, steady=steady))
        taught = [name for name in names if sources[name].needs_labels and not training.labelled.any()]
        reports = {name: sources[name].fit_report(readings[name], training) for name in names if name not in taught}
        if taught:
            guessed = replace(training, labels=agreed_labels(sources, reports, training))
            reports |= {name: sources[name].fit_report(readings[name], guessed) for name in taught}
        batch.ledger.warn()
        if unheard := [name for name in names if not readings[name].present().any()]:
            warnings.warn(f"Nothing can be learned of {listing(unheard)}: missing in every training row.", stacklevel=4)
        return batch, training, sources, {name: reports[name] for name in names}

    def _adopt(self, X: Any, batch: Batch, training: Training, sources: dict[str, Source]) -> None:
        """Become fitted. This comes last in `fit`, so that a fit that fails leaves the earlier model whole."""
        self.sources_, self.classes_ = sources, training.classes
        self.n_features_in_ = np.shape(X)[1] if isinstance(X, pd.DataFrame) else len(batch.columns)
        self.__dict__.pop("feature_names_in_", None)
        if isinstance(X, pd.DataFrame) and all(isinstance(header, str) for header in X.columns):
            self.feature_names_in_ = X.columns.to_numpy(dtype=object)

    def _declared(self) -> Mapping[str, Source] | None:
        if self.sources is not None and not (isinstance(self.sources, Mapping) and self.sources):
            raise ValueError(f"sources is {self.sources!r}. Give a mapping such as {{'camera': Scores()}}, or None.")
        for name, source in (self.sources or {}).items():
            if not isinstance(name, str) or not isinstance(source, Source):
                raise ValueError(
                    f"Source {show(name)} is declared as {source!r}. Map a string to Scores(), Category(), "
                    "Measurement() or Features(classifier)."
                )
            if not (0 <= source.smoothing < 1 and 0 <= (source.pseudo_count or 0) < np.inf):
                raise ValueError(f"Source {show(name)} is {source!r}. Give 0 <= smoothing < 1, and pseudo_count >= 0.")
        return self.sources
