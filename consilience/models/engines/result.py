"""The labelled result of a fusion, which both engines fill in a chunk at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.exponents import Exponents
from consilience.core.labelled import labels_variable
from consilience.core.numerics import Integers
from consilience.models.engines.recognition import with_recognition
from consilience.models.model import FittedModel
from consilience.models.trust.explanation import Sent, explain, rank


class Result:
    """The arrays of the Dataset that `infer` returns."""

    def __init__(self, batch: Batch, model: FittedModel) -> None:
        self._batch, self._model = batch, model
        by_source = batch.rows, len(model.sources)
        self.probability = np.empty((batch.rows, len(model.classes)))
        self._decision = np.empty(batch.rows, dtype=model.classes.dtype)
        self._entropy, self._conflict = np.empty(batch.rows), np.empty(batch.rows)
        self._present, self._support, self.fault = np.empty(by_source, bool), np.empty(by_source), np.empty(by_source)

    def explain(
        self, rows: slice, sent: Sent, ranked: Integers | None = None, answer: Any = None
    ) -> tuple[Integers, Integers]:
        """Complete rows whose `probability` is written, and return their best two classes. `ranked` breaks ties.

        Over time, the `answer` of the Markov chain for all rows replaces that probability.
        """
        if answer is not None:
            self.probability[rows] = answer[rows]
        best, second, self._entropy[rows] = rank(self.probability[rows])
        if ranked is not None:
            best[:], second[:] = ranked[:, :2].T
        self._decision[rows] = self._model.classes[best]
        self._present[rows] = sent.present
        self._conflict[rows], self._support[rows], self.fault[rows] = explain(sent, self._model.trust, best, second)
        return best, second

    def dataset(self, added: Mapping[str, Any], given: Exponents | None = None) -> xr.Dataset:
        """Label the arrays, together with those that the engine has `added`."""
        unfamiliar = np.zeros(self._present.shape, dtype=bool)
        names = list(self._model.sources)
        for name, rows in self._batch.ledger.unfamiliar:
            unfamiliar[rows, names.index(str(name))] = True
        variables = {
            "probability": (("sample", "label"), self.probability),
            "decision": labels_variable("sample", self._decision),
            "entropy": ("sample", self._entropy),
            "conflict": ("sample", self._conflict),
            "present": (("sample", "source"), self._present),
            "unfamiliar": (("sample", "source"), unfamiliar),
            "support": (("sample", "source"), self._support),
            "fault": (("sample", "source"), self.fault),
        }
        result = xr.Dataset({**variables, **added}, self._batch.coordinate(source=names, label=self._model.classes))
        return with_recognition(result, self._model, self._batch, given)
