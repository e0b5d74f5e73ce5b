"""The labelled result of a fusion, which both engines fill in a chunk at a time."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from consilience.core.batch import Batch
from consilience.core.numerics import Array, Booleans, Floats, Integers
from consilience.models.explanation import explain, rank


class Result:
    """The arrays of the Dataset that `infer` returns."""

    def __init__(self, batch: Batch, sources: Sequence[str], classes: Array) -> None:
        self._batch, self._sources, self._classes = batch, list(sources), classes
        rows = batch.rows
        self.probability = np.empty((rows, len(classes)))
        self._decision = np.empty(rows, dtype=classes.dtype)
        self._entropy, self._conflict = np.empty(rows), np.empty(rows)
        self._present = np.empty((rows, len(sources)), dtype=bool)
        self._support, self.fault = np.empty((rows, len(sources))), np.empty((rows, len(sources)))

    def explain(
        self,
        rows: slice,
        messages: Floats,
        present: Booleans,
        nu: Floats,
        fault_rate: Floats,
        allowance: Floats,
        mix: Floats,
        log_prior: Floats,
        ranked: Integers | None = None,
    ) -> None:
        """Complete some rows whose `probability` is written; `explanation.explain` describes the arguments.

        `ranked` gives the best two classes of each row, if ties are not to go by position.
        """
        best, second = np.empty((2, len(messages)), dtype=np.intp)
        rank(self.probability[rows], best, second, self._entropy[rows])
        if ranked is not None:
            best[:], second[:] = ranked[:, :2].T
        self._decision[rows], self._present[rows] = self._classes[best], present
        nu, log_prior = np.broadcast_to(nu, present.shape), np.broadcast_to(log_prior, (len(best), len(mix)))
        outputs = self._conflict[rows], self._support[rows], self.fault[rows]
        explain(messages, self._present[rows], nu, fault_rate, allowance, mix, log_prior, best, second, *outputs)

    def dataset(self) -> xr.Dataset:
        variables = {
            "probability": (("sample", "label"), self.probability),
            "decision": labels_variable("sample", self._decision),
            "entropy": ("sample", self._entropy),
            "conflict": ("sample", self._conflict),
            "present": (("sample", "source"), self._present),
            "support": (("sample", "source"), self._support),
            "fault": (("sample", "source"), self.fault),
        }
        coordinates = {"source": self._sources, "label": self._classes}
        return xr.Dataset(variables, coordinates).assign_coords(self._batch.coordinate())


def labels_variable(dimensions: str | tuple[str, ...], labels: Array) -> xr.Variable:
    """Wrap labels as they are. By default xarray would inspect every object, and turn None into NaN."""
    return xr.Variable(dimensions, labels, fastpath=True)
