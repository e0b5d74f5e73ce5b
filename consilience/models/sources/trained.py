"""A fitted classifier, with the format in which it takes its rows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from array_api_compat import array_namespace
from scipy.sparse import csr_matrix, vstack

from consilience.core.arrays import like
from consilience.core.numerics import Array, Floats, Integers
from consilience.core.readings import Readings
from consilience.core.records import RECORDS, stored
from consilience.models.sources import estimators
from consilience.models.sources.classifier import KernelDiscriminant
from consilience.models.sources.columns import class_named, column_of_each, for_all_classes


@stored()
@dataclass(frozen=True, kw_only=True)
class Form:
    """The format that the columns had in `fit`, which is restored before they go to the user's estimator.

    `types` has "number", "text" or a list of categories for each column. `example` is one row of text and categories,
    with 1 for each number. `sparse` is the width of a sparse matrix, or 0.
    """

    fields: tuple[Any, ...] | None
    types: tuple[Any, ...]
    example: tuple[Any, ...]
    sparse: int

    @classmethod
    def of(cls, readings: Readings) -> Self:
        present = readings.present()
        if readings.is_sparse():
            return cls(fields=None, types=("text",), example=(), sparse=readings.values[present][0].shape[1])
        frame = pd.DataFrame(readings.values[present]).infer_objects()
        declared = (readings.dtypes() if readings.dtypes else []) or frame.dtypes
        types = tuple(map(_column_type, declared))
        example = [1.0 if kind == "number" else next(iter(frame[at].dropna()), None) for at, kind in enumerate(types)]
        return cls(fields=readings.fields, types=types, example=tuple(example), sparse=0)

    @property
    def is_numbers(self) -> bool:
        return all(kind == "number" for kind in self.types)

    def given(self, values: Array) -> Any:
        if self.sparse:
            return vstack(values[:, 0], "csr") if values.dtype == object else csr_matrix(values)
        if self.fields is None:
            return values[:, 0] if self.types == ("text",) else values
        frame = pd.DataFrame(np.where(pd.isna(values), np.nan, values), columns=list(self.fields))
        kinds = zip(self.fields, self.types, strict=True)
        return frame if self.is_numbers else frame.astype({f: _dtype(kind) for f, kind in kinds if kind != "text"})


@stored(medians="fields", classes="classes", counts="classes")
@dataclass(frozen=True)
class Trained:
    """A fitted classifier, with the weighted class `counts` of its training rows. With no `form`, it takes floats."""

    classifier: Any
    medians: Floats | None
    classes: Array
    counts: Floats
    form: Form | None = None

    def filled(self, values: Any) -> Any:
        xp = array_namespace(values)
        return values if self.medians is None else xp.where(xp.isfinite(values), values, like(values, self.medians))

    def given(self, values: Array) -> Any:
        return self.filled(values) if self.form is None else self.form.given(self.filled(values))

    @cached_property
    def known(self) -> Integers:
        """The position among the `classes` of each class that the classifier knows."""
        named = [class_named(label, self.classes) for label in np.asarray(self.classifier.classes_).tolist()]
        return pd.Index(self.classes).get_indexer(named)

    def ratios(self, values: Any) -> Any:
        """Divide the probabilities by the training class prior. An unseen class gets the neutral ratio 1."""
        if self.classifier is None:
            return np.ones((len(values), len(self.classes)))
        # The default classifier's rows have been checked already.
        if type(self.classifier) is not KernelDiscriminant:
            probabilities = estimators.probabilities(self.classifier, self.given(values))
        else:
            probabilities = self.classifier.probabilities(self.filled(values))
        inverse_shares, columns = self._conversion
        return for_all_classes(probabilities * like(values, inverse_shares), columns, len(inverse_shares))

    @cached_property
    def _conversion(self) -> tuple[Floats, Integers]:
        counts = self.counts[self.known]
        return counts.sum() / counts, column_of_each(self.known, len(self.classes))

    def probe(self) -> Floats:
        """Score a few synthetic rows. The scores are saved, to verify on loading that the classifier is unchanged."""
        form = self.form
        if form is not None and not form.is_numbers and not form.sparse:
            return self.ratios(np.array([form.example], dtype=object))
        width = self.classifier.n_features_in_ if form is None else form.sparse or len(form.types)
        centre = np.full(width, float(form is not None)) if self.medians is None else self.medians
        return self.ratios(centre * (1 + np.sin(np.arange(8)[:, None] * (1 + np.arange(width))) / 2))


def _column_type(dtype: Any) -> Any:
    if isinstance(dtype, pd.CategoricalDtype):
        return dtype.categories.tolist()
    return "number" if dtype.kind in "fiub" else "text"


def _dtype(kind: Any) -> Any:
    return float if kind == "number" else pd.CategoricalDtype(kind)


_PLAIN_RECORD = RECORDS["Trained"]


def _parts_and_probe(trained: Trained) -> dict[str, Any]:
    return _PLAIN_RECORD.parts(trained) | ({} if trained.classifier is None else {"probe": trained.probe()})


def _built_and_probed(parts: dict[str, Any]) -> Trained:
    """Rebuild and verify a classifier, since scikit-learn does not guarantee equal results across its versions."""
    probe = parts.pop("probe", None)
    trained = _PLAIN_RECORD.build(parts)
    if probe is not None and not np.allclose(trained.probe(), probe, rtol=1e-5, atol=1e-8, equal_nan=True):
        raise ValueError(f"its {type(trained.classifier).__name__} no longer gives the answers that it gave when saved")
    return trained


RECORDS["Trained"] = _PLAIN_RECORD._replace(parts=_parts_and_probe, build=_built_and_probed)
