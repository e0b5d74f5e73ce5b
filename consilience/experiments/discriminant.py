"""A baseline that sees all columns at once, and so shows what is lost by treating each source separately."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from consilience.core.numerics import Floats
from consilience.experiments.failing import Corruption
from consilience.experiments.folds import Fold, Inputs, Study
from consilience.models.sources.answer import Answer
from consilience.models.sources.category import Category

ALL_COLUMNS = "LDA on all columns"
#: The baseline is left out beyond this many columns, where each value of a category counts as one.
MOST_COLUMNS = 1000
# Correlated sensors carry their signal in directions of tiny variance, which the usual shrinkage would erase. With at
# least this many rows per column, the covariance is shrunk only enough to be invertible.
_AMPLE_ROWS, _LEAST_SHRINKAGE = 5, 1e-7
# A larger number would overflow when it is squared, and counts as missing.
_LARGEST = 1e100


@dataclass(frozen=True)
class Encoding:
    """A numeric encoding of a study's columns. `values` lists each column's categories, or None if it is numeric."""

    names: list[str]
    values: list[pd.Index | None]

    @classmethod
    def of(cls, study: Study) -> Self | None:
        """Build the encoding, or return None for a single source, too many columns, or a source such as a crowd."""
        names, values = sorted(study.sources), list[pd.Index | None]()
        for name, column in _columns(study.X, names):
            source, given = study.sources[name], column.dropna().infer_objects()
            if given.dtype.kind in "fiub" and not isinstance(source, Category):
                values.append(None)
            elif isinstance(source, Category | Answer) or given.empty:
                values.append(pd.Index(given.unique(), dtype=object))
            else:
                return None
        width = sum(1 if own is None else len(own) for own in values)
        return cls(names, values) if len(names) > 1 and 0 < width <= MOST_COLUMNS else None

    def __call__(self, X: Inputs) -> Floats:
        parts = []
        for (_, column), values in zip(_columns(X, self.names), self.values, strict=True):
            if values is None:
                parts.append(column.to_numpy(float, na_value=np.nan))
            else:
                marks = values.get_indexer(column.astype(object))[:, None] == np.arange(len(values))
                parts.append(np.where(column.isna().to_numpy()[:, None], np.nan, marks))
        numbers = np.column_stack(parts)
        return np.where(np.abs(numbers) < _LARGEST, numbers, np.nan)


def _columns(X: Inputs, names: list[str]) -> Iterator[tuple[str, pd.Series]]:
    return ((name, column) for name in names for _, column in pd.DataFrame(X[name]).items())


class Discriminant:
    """Linear discriminant analysis on one fold, with mean imputation of missing values."""

    def __init__(self, fold: Fold, encode: Encoding) -> None:
        self._fold, self._encode = fold, encode
        train, labels = encode(fold.study.rows(fold.train)), fold.study.truth[fold.train]
        shrinkage = _LEAST_SHRINKAGE if len(train) >= _AMPLE_ROWS * train.shape[1] else "auto"
        discriminant = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=shrinkage)
        self._model = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler(), discriminant)
        self._prior = np.bincount(labels, minlength=len(fold.study.classes)) / len(labels)
        self._is_fitted = 1 < np.count_nonzero(self._prior) < len(labels)
        if self._is_fitted:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Only one sample available")
                self._model.fit(train, labels)

    def probability(self, corrupt: Corruption) -> Floats:
        fold = self._fold
        probability = np.tile(self._prior, (len(fold.test), 1))
        if self._is_fitted:
            test = self._encode(corrupt(fold.study.rows(fold.test)))
            probability[:, self._model.classes_] = self._model.predict_proba(test)
        return probability
